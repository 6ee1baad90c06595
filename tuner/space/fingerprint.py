"""Digests that tell whether a stored verification still holds. They are the same in every process.

A function's digest covers all that it can read: its code, defaults, closure and globals. It does
not cover what the function fetches while it runs, such as a file.
"""

import dataclasses
import hashlib
import pickle
import site
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tuner.space.plan import ADDED
from tuner.space.problem import Problem
from tuner.space.space import BaseSpace
from tuner.trial import Config

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
# Deeper objects are ignored, or Python's stack would overflow.
_MOST_DEPTH = 100
# Stored keys have these names for modules whose functions a string expression can call.
_STORED_NAMES = {"tuner.expr.expression": "tuner.space.expression"}
_BOOKKEEPING = ("__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__")


def fingerprint(*things: object) -> str:
    return _Walk().digest(things).hex()[:16]


@cache
def _library_folders() -> tuple[str, ...]:
    # This finds the standard library 2 ms faster than sysconfig does.
    standard = str(Path(pickle.__file__).parent)
    return ("<frozen", standard, site.getusersitepackages(), *site.getsitepackages())


class _Walk:
    def __init__(self) -> None:
        # Keep each object, so that Python cannot reuse its id for another.
        self._known: dict[int, tuple[object, bytes]] = {}
        self._depth = 0
        # The package of the outermost function. Its code counts even if it is installed.
        self._home: str | None = None

    def digest(self, thing: Any) -> bytes:
        if type(thing) in _PLAIN:
            return pickle.dumps(thing, 4)
        if id(thing) not in self._known and self._depth < _MOST_DEPTH:
            # An object that refers back to itself finds this entry, which ends the recursion.
            self._known[id(thing)] = (thing, b"")
            self._depth += 1
            hashed = hashlib.sha256(type(thing).__name__.encode())
            for part in self._parts(thing):
                hashed.update(part if isinstance(part, memoryview) else self.digest(part))
            self._depth -= 1
            self._known[id(thing)] = (thing, hashed.digest())
        return self._known.get(id(thing), (thing, b""))[1]

    def _parts(self, thing: Any) -> Iterator[Any]:
        if type(thing) in (tuple, list):
            yield from thing
        elif type(thing) is dict:
            yield from (part for item in thing.items() for part in item)
        elif isinstance(thing, set | frozenset):
            yield from sorted(map(self.digest, thing))
        elif isinstance(thing, np.dtype):
            yield str(thing) if thing.fields else thing.str
        elif type(thing) in (np.ndarray, np.memmap) and not thing.dtype.hasobject:
            yield from (thing.dtype, thing.shape, np.ravel(thing).view(np.uint8).data)
        elif type(thing).__module__.startswith("tuner.") and dataclasses.is_dataclass(thing):
            # Only the fields count, and not the properties that a plan has cached.
            for field in dataclasses.fields(thing):
                value = getattr(thing, field.name)
                if not (ADDED in field.metadata and value is field.default):
                    yield value
        elif isinstance(thing, np.generic):
            yield from (thing.dtype, thing.tobytes())
        else:
            yield from self._of_code_or_object(thing)

    def _of_code_or_object(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, CodeType):
            names = thing.co_varnames[: thing.co_argcount + thing.co_kwonlyargcount]
            yield from (thing.co_code, thing.co_consts, thing.co_names, names)
        elif isinstance(thing, FunctionType):
            yield from self._of_function(thing)
        elif isinstance(thing, ModuleType):
            yield thing.__name__
        elif isinstance(thing, type):
            yield from self._of_class(thing)
        elif isinstance(thing, property):
            yield thing.fget
        else:
            yield from _of_object(thing)

    def _of_class(self, thing: type) -> Iterator[Any]:
        yield thing.__name__
        module = sys.modules.get(thing.__module__)
        # cltune's own classes would lead to most of cltune, with state that changes.
        is_ours = thing.__module__.startswith("tuner.")
        if module is None or (self._is_followed(vars(module)) and not is_ours):
            own = {name: each for name, each in vars(thing).items() if name not in _BOOKKEEPING}
            yield from (thing.__bases__, own)

    def _is_followed(self, names: Mapping[str, Any]) -> bool:
        """Whether a module's code counts. For an installed library, only its name does."""
        module, file = str(names.get("__name__")), names.get("__file__")
        # `tuner` imports each public name on first use, which would change the digest.
        if module == "tuner":
            return False
        if module == "__main__" or module.partition(".")[0] == self._home:
            return True
        installed = module in sys.builtin_module_names or str(file).startswith(_library_folders())
        return not installed

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        outer, scope = self._home, function.__globals__
        package = str(scope.get("__name__")).partition(".")[0]
        self._home = outer or (None if package in ("numpy", "scipy") else package)
        # A library's decorator keeps the user's function in its closure.
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        yield from (function.__defaults__, function.__kwdefaults__, cells, vars(function))
        if self._is_followed(scope):
            names = dict.fromkeys(_names(function.__code__))
            yield function.__code__
            yield from self._reachable(
                {**dict(enumerate(cells)), **_among(scope, names)}, names, set()
            )
        else:
            module = scope.get("__name__")
            yield from (_STORED_NAMES.get(str(module), module), function.__qualname__)
        self._home = outer

    def _reachable(
        self, values: Mapping[Any, Any], names: Mapping[str, None], seen: set[str]
    ) -> Iterator[Any]:
        """Yields the values, and those attributes of a user's module that the function names."""
        for name, value in values.items():
            yield from (name, value)
            is_new = isinstance(value, ModuleType) and value.__name__ not in seen
            if is_new and self._is_followed(vars(value)):
                seen.add(value.__name__)
                yield from self._reachable(_among(vars(value), names), names, seen)


def _among(scope: Mapping[str, Any], names: Mapping[str, None]) -> dict[Any, Any]:
    return {name: scope[name] for name in names if name in scope}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _of_object(thing: Any) -> list[Any]:
    """Returns what pickle would save. If that fails, as for a lock, the type and attributes."""
    try:
        wrapped = getattr(thing, "__wrapped__", None)
        reduced = thing.__reduce_ex__(4) if wrapped is None else (wrapped,)
        if isinstance(reduced, str):
            return [reduced, getattr(thing, "__module__", None)]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    except Exception:
        return [type(thing), getattr(thing, "__dict__", None)]


def check_key(space: BaseSpace) -> str:
    """A digest of how outputs are judged. Stored verdicts depend on these names and their order.

    The test data does not count, because an application may pass zeros to `define`.
    """
    reference: object = space.reference
    if isinstance(reference, BaseSpace):
        reference = (reference.source.fingerprint, reference.defaults, geometry_key(reference))
    fields = {
        "reference": reference,
        "rtol": space.rtol,
        "atol": space.atol,
        "alignment": space.alignment,
        "fill": space.fill,
        "verify": space.verify,
        "mismatches": space.mismatches,
        "baseline": space.baseline,
        "scalars": space.scalars,
        "scalar_defaults": space.scalar_defaults,
        "buffers": space.buffers,
        "fingerprint": space.fingerprint,
        "valid_values": space.valid_values,
    }
    # Only without a reference do the baseline's outputs count as right.
    if reference is not None:
        del fields["baseline"]
    if space.valid_values == "usual":
        del fields["valid_values"]
    return fingerprint(fields)


def geometry_key(space: BaseSpace) -> str:
    """A digest of the rules that give the launches and buffers at every size."""
    rules = [*space.shapes.values(), *space.extended_shapes.values(), *space.buffer_dtypes.values()]
    parts: list[Any] = [*rules, space.split and vars(space.split), space.scalar_defaults]
    for launch in space.launches:
        parts += [launch.kernel, launch.when, launch.global_size, launch.local_size, *launch.args]
        parts += [launch.repeat, *((swap.source, swap.target) for swap in launch.swaps)]
        parts += [argument in launch.local_bytes for argument in launch.args]
    if group := space.group:
        parts += [group.repeat, *((swap.source, swap.target) for swap in group.swaps)]
        parts += [launch.when_in_a_call for launch in space.launches]
    return fingerprint(parts)


def verdict_key(problem: Problem, config: Config, check_key: str) -> str:
    """A digest of all that can change a config's result or its check, except the source text."""
    return fingerprint(problem.outline(config), check_key)
