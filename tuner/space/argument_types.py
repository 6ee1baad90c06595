"""Checks the type of every public argument, and names a wrong one in a `RequestError`."""

import dataclasses
import functools
import inspect
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.hardware.device import Device
from tuner.space.array_protocols import is_array, numpy_view

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class ArgumentType:
    # Completes the sentence "Give ..." in the error message.
    wanted: str
    fits: Callable[[Any], object]

    def __or__(self, other: "ArgumentType") -> "ArgumentType":
        return ArgumentType(
            f"{self.wanted}, or {other.wanted}", lambda x: self.fits(x) or other.fits(x)
        )

    def called(self, wanted: str) -> "ArgumentType":
        return ArgumentType(wanted, self.fits)

    def require(self, name: str, given: Any) -> None:
        if not self.fits(given):
            raise RequestError(f"{name} cannot be {shown(given)}. Give {self.wanted}.")


def shown(given: Any) -> str:
    """A user's value for a message: shortened, and on one line."""
    return " ".join(reprlib.repr(given).split())


def instance(wanted: str, *types: type) -> ArgumentType:
    return ArgumentType(wanted, lambda given: isinstance(given, types))


def one_of(*words: str) -> ArgumentType:
    wanted = f"one of {', '.join(map(repr, words))}"
    return ArgumentType(wanted, lambda given: isinstance(given, str) and given in words)


def optional(kind: ArgumentType) -> ArgumentType:
    return ArgumentType(kind.wanted, lambda given: given is None or kind.fits(given))


def _is_list(given: object) -> bool:
    is_scalar = isinstance(given, np.ndarray) and not given.ndim
    return isinstance(given, Collection) and not (
        is_scalar or isinstance(given, str | bytes | Mapping)
    )


def list_of(wanted: str, item: ArgumentType) -> ArgumentType:
    return ArgumentType(wanted, lambda given: _is_list(given) and all(map(item.fits, given)))


def _ordered(item: ArgumentType) -> ArgumentType:
    return ArgumentType("", lambda x: not isinstance(x, Set) and list_of("", item).fits(x))


def dict_of(wanted: str, item: ArgumentType) -> ArgumentType:
    def fits(given: object) -> bool:
        return isinstance(given, Mapping) and all(
            isinstance(name, str) and item.fits(value) for name, value in given.items()
        )

    return ArgumentType(wanted, fits)


def _is_dtype(given: Any) -> bool:
    try:
        # Any string passes here. An unknown dtype name gets its own message later.
        return isinstance(given, str) or (given is not None and np.dtype(given).kind not in "OSU")
    except (TypeError, ValueError, SyntaxError, KeyError, OverflowError):
        return False


def _is_real(given: object) -> bool:
    number = given[()] if isinstance(given, np.ndarray) and not given.ndim else given
    return isinstance(number, numbers.Real) and not isinstance(number, bool)


def _is_whole(given: object) -> bool:
    number = given[()] if isinstance(given, np.ndarray) and not given.ndim else given
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)


def _is_allowance(given: Any) -> bool:
    values = np.asarray(given if isinstance(given, np.ndarray) or _is_flat(given) else None)
    return values.dtype.kind in "iuf" and values.size > 0 and bool((values >= 0).all())


def _is_flat(given: Any) -> bool:
    return all(map(_is_real, given)) if isinstance(given, list | tuple) else _is_real(given)


ANYTHING = ArgumentType("anything", lambda _: True)
TEXT = instance("a string", str)
FLAG = ArgumentType(
    "True or False", lambda x: x is None or isinstance(x, np.bool_ | numbers.Integral)
)
WHOLE = ArgumentType("a whole number", _is_whole)
REAL = ArgumentType("a number", _is_real)
AMOUNT = ArgumentType("a number from 0 up", lambda x: _is_real(x) and 0 <= x < math.inf)
SECONDS = ArgumentType("seconds, more than 0", lambda x: _is_real(x) and 0 < x < math.inf)
FUNCTION = ArgumentType("a function", lambda given: callable(given) and not isinstance(given, type))
EXPRESSION = (FUNCTION | TEXT).called("an expression as a string or a function")
CONDITION = (EXPRESSION | instance("", bool, np.bool_, int)).called(
    'a string such as "A == B", or a function such as lambda A, B: A == B'
)
PATH = ArgumentType(
    "a path",
    lambda x: (
        isinstance(x, str | os.PathLike)
        and isinstance(text := os.fspath(x), str)
        and "\0" not in text
    ),
)
PATHS = PATH | list_of("a list of paths", PATH)
NAMES = TEXT | list_of("a list of strings", TEXT)
DTYPE = ArgumentType("a dtype, such as float32", _is_dtype)
SIZE = optional(TEXT | WHOLE | _ordered(WHOLE) | dict_of("", WHOLE | TEXT)).called(
    'whole numbers, as in (1080, 1920), "1080x1920" or {"height": 1080}'
)
_SPANS = dict_of("", WHOLE | TEXT | instance("", range) | _ordered(WHOLE))
SIZE_OR_RANGE = SIZE | (PATH | _SPANS).called('a range, as in "n=1..4096" or "@sizes.csv"')
EXTENT = (WHOLE | _ordered(WHOLE | TEXT) | EXPRESSION).called(
    "1 to 3 whole numbers (divide with //), or a string or a function that gives them"
)
DEVICE = optional(instance("", str, Device) | WHOLE).called(
    'a kind such as "cpu", a name, an index, or one of tuner.devices()'
)
DEVICES = DEVICE | list_of("a list of those", DEVICE)
_NAME = ArgumentType("a name", lambda x: isinstance(x, str) and x.isidentifier())
_VALUE = instance("", str, numbers.Real, np.generic)
_ALLOWANCE = ArgumentType("numbers from 0 up", _is_allowance)
_LENGTH = ArgumentType("", lambda x: _is_whole(x) and x >= 0)
SHAPE = (_LENGTH | _ordered(_LENGTH)).called("whole numbers from 0 up, as in (1080, 1920)")
# Each frame in flight has its own queue and buffers.
MOST_DEPTH = 16
ARRAY = ArgumentType("an array, such as one of NumPy or PyTorch", is_array)
SOURCE = instance("text or a Path", str, Path)

# Other arguments are turned from NumPy's values into Python's.
_KEPT_AS_ARRAYS = ("array", "atol", "default", "depth", "dtype", "reference")
# The type of each argument name in all public functions. `checked` can override it.
_BY_NAME: dict[str, ArgumentType] = {
    **dict.fromkeys(("kernel", "name", "description", "format", "role", "axis"), TEXT),
    **dict.fromkeys(("objective", "template", "device_name", "combine"), TEXT),
    **dict.fromkeys(("exact", "fresh", "progress", "quick", "probe", "measure"), FLAG),
    **dict.fromkeys(("from_file_names", "any_size", "any_shape", "zeroed", "profiling"), FLAG),
    "optional": FLAG,
    "rewrite": FLAG | NAMES,
    **dict.fromkeys(("line", "preamble"), TEXT),
    "types": dict_of("a dict of dtypes by array, such as {'out': 'uint8'}", DTYPE),
    **dict.fromkeys(("time", "timeout", "tune"), SECONDS),
    **dict.fromkeys(("fill", "verify", "on_trial"), ArgumentType("a function", callable)),
    **dict.fromkeys(("arrange", "default_config"), FUNCTION),
    **dict.fromkeys(("global_size", "local_size"), EXTENT),
    **dict.fromkeys(("local_bytes", "nbytes", "flops", "traffic"), AMOUNT | EXPRESSION),
    **dict.fromkeys(("db", "out", "file", "record"), PATH),
    **dict.fromkeys(("files", "history", "include_dirs", "results"), PATHS),
    **dict.fromkeys(("memory", "options"), NAMES),
    # These are checked later, when pyopencl is loaded.
    **dict.fromkeys(("context", "queue"), ANYTHING),
    "device": DEVICE,
    "devices": DEVICES,
    "size": SIZE,
    "sizes": TEXT | list_of("a list of sizes", SIZE_OR_RANGE),
    "dtype": DTYPE,
    "dtypes": list_of("a list of dtypes, such as ['float32']", DTYPE),
    "dims": dict_of("a dict of whole numbers, such as {'n': 1024}", WHOLE),
    "optional_dims": dict_of(
        "a dict of whole numbers or lists of names, such as {'batch': 1}",
        WHOLE | ArgumentType("", lambda x: _ordered(_NAME).fits(x) and len(x)),
    ),
    "extended_shape": EXPRESSION,
    **dict.fromkeys(
        ("trials", "workers"),
        ArgumentType("a whole number from 1 up", lambda x: _is_whole(x) and x >= 1),
    ),
    "depth": ArgumentType(
        f"a whole number from 1 to {MOST_DEPTH}", lambda x: _is_whole(x) and 1 <= x <= MOST_DEPTH
    ),
    "seed": ArgumentType(
        f"a whole number from 0 to {2**32 - 1}", lambda x: _is_whole(x) and 0 <= x < 2**32
    ),
    "metrics": dict_of("a dict of expressions, such as {'gbs': 'bytes / time_ms'}", EXPRESSION),
    "inputs": dict_of("a dict from an input's name to an array or a file", ANYTHING),
    "set": dict_of("a dict of values, such as {'WG': [32, 64]}", _VALUE | instance("", Iterable)),
    "include": dict_of(
        "a dict of values by dimension, such as {'filter': [3, 5]}",
        TEXT | WHOLE | list_of("", WHOLE | TEXT),
    ),
    "tolerance": AMOUNT.called("a share from 0 up, such as 0.1 for 10%"),
    "sampler": ArgumentType(
        "model, tpe, random, exhaustive or an Optuna sampler object",
        lambda x: isinstance(x, str) or (hasattr(x, "sample_relative") and not isinstance(x, type)),
    ),
    "cluster": PATH.called("an address")
    | ArgumentType("a Dask client", lambda given: hasattr(given, "scheduler_info")),
    "source": SOURCE,
    "params": dict_of("a dict of values, such as {'WG': [32, 64]}", ANYTHING),
    **dict.fromkeys(("baseline", "config"), dict_of("a dict of values by parameter", _VALUE)),
    "mismatches": ArgumentType("a share from 0 to below 1", lambda x: _is_real(x) and 0 <= x < 1),
    "constraints": list_of('a list of strings or functions, such as ["A == B"]', CONDITION),
    "size_limits": dict_of("a dict from a message to a string or a function", CONDITION),
    "when": CONDITION,
    "halo": WHOLE | EXPRESSION,
    "constants": dict_of("a dict of numbers, such as {'n': 1024}", _VALUE),
    "args": list_of("a list of the kernel's arguments", ANYTHING),
    "rtol": AMOUNT | dict_of("a dict of those by output", AMOUNT),
    "atol": _ALLOWANCE | dict_of("a dict of those by output", _ALLOWANCE) | FUNCTION,
    "alignment": ArgumentType("a number of bytes", lambda x: _is_whole(x) and x >= 0),
}


class ArgumentNameError(RequestError, TypeError):
    """An unknown or a missing keyword, for which Python itself raises `TypeError`."""


def check(name: str, given: Any) -> None:
    """Checks one argument, which may also be None."""
    optional(_BY_NAME[name]).require(name, given)


def checked(**own: ArgumentType) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Checks each argument by its name, or by `own`. If its default is None, None is allowed."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
        kinds = {
            each.name: (optional if each.default is None else lambda kind: kind)(
                {"self": ANYTHING, **_BY_NAME, **own}[each.name]
            )
            for each in named
        }

        takes_any = len(named) < len(parameters)
        required = [p.name for p in named if p.kind is p.KEYWORD_ONLY and p.default is p.empty]
        title = function.__qualname__.removesuffix(".__init__")

        def accepted(name: str, given: Any) -> Any:
            if name not in kinds:
                if takes_any:
                    return given
                raise ArgumentNameError(
                    f"{title} has no argument {name!r}. {suggestion(name, kinds)}"
                )
            # A generator can be read only once.
            value = list(given) if isinstance(given, Iterator) else given
            if isinstance(value, np.ndarray | np.generic) and name not in _KEPT_AS_ARRAYS:
                value = value.tolist()
            kinds[name].require(name, value)
            return value

        @functools.wraps(function)
        def checking(*arguments: P.args, **keywords: P.kwargs) -> T:
            first = [*map(accepted, kinds, arguments), *arguments[len(kinds) :]]
            rest = {name: accepted(name, each) for name, each in keywords.items()}
            if missing := [name for name in required if name not in rest]:
                raise ArgumentNameError(f"{title} needs the argument {missing[0]}=.")
            call: Callable[..., T] = function
            return call(*first, **rest)

        return checking

    return decorate


def documented_like(*others: Any) -> Callable[[T], T]:
    """Completes a docstring's `Args` from those of `others`, which have arguments of that name."""

    def decorate(function: Any) -> Any:
        entries = {
            entry[1]: entry[0]
            for each in (*others, function)
            for entry in re.finditer(r"^    (\w+): .*\n(?:        .*\n)*", _doc(each), re.M)
        }
        lines = "".join(entries.get(name, "") for name in inspect.signature(function).parameters)
        function.__doc__ = re.sub(r"(?<=Args:\n)(?:    .*\n)*", lambda _: lines, _doc(function))
        return function

    return decorate


def _doc(thing: Any) -> str:
    return f"{inspect.getdoc(thing) or ''}\n"


def check_fields(declaration: Any, **own: ArgumentType) -> None:
    """Like `checked`, for the fields of a frozen dataclass. It also turns lists into tuples."""
    for field in dataclasses.fields(declaration):
        given, kind = getattr(declaration, field.name), own.get(field.name) or _BY_NAME[field.name]
        label = f"{field.name} of {type(declaration).__name__}"
        (optional(kind) if field.default is None else kind).require(label, given)
        if _is_list(given) and field.name not in _KEPT_AS_ARRAYS:
            object.__setattr__(declaration, field.name, tuple(given))


def as_array(name: str, given: Any) -> np.ndarray[Any, Any]:
    """Views an array of any library, or converts a list. Refuses masks, and all but numbers."""
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        raise RequestError(
            f"{name} is a masked array, and a kernel sees no mask. Pass its .filled(VALUE), "
            "or its .data to ignore the mask."
        )
    try:
        array = numpy_view(given)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        message = f"{name} cannot be read as an array: {str(error).rstrip('.')}."
        if is_array(given):
            message += (
                " It must be in host memory, with a dtype that NumPy has. In PyTorch, .cpu() "
                "fetches a tensor from a GPU, and .float() converts bfloat16."
            )
        raise RequestError(message) from None
    if array.dtype.kind not in "biufcV" or array.dtype.hasobject:
        raise RequestError(f"{name} cannot be {shown(given)}. Give an array of numbers.")
    return array


def as_output(name: str, given: Any) -> np.ndarray[Any, Any]:
    """Views an array of any library, so that what is written reaches the caller's own memory."""
    if not is_array(given):
        raise RequestError(f"{name} must be a writable array, and cannot be {shown(given)}.")
    first = as_array(name, given)
    # DLPack before 1.0 cannot say that memory is writable. PyTorch's `__array__` can.
    needs_fallback = not first.flags.writeable and hasattr(given, "__array__")
    second = np.asarray(given) if needs_fallback else as_array(name, given)
    if not second.flags.writeable:
        cause = "lends its memory only for reading"
    # A library may hand out a copy without saying so. Two copies never overlap.
    elif second.size and not np.may_share_memory(first, second):
        cause = "gives only a copy of its values, in which the result would be lost"
    else:
        return second
    raise RequestError(
        f"{name} must be a writable array, and this {type(given).__name__} {cause}. "
        "Give another, such as its copy from numpy.array."
    )
