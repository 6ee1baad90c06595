"""Users' callables, which name the values that they need."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tuner.errors import RequestError, suggestion

_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@dataclass(frozen=True)
class Formula:
    """A constant, or a function of named parameters, dimensions, `dtype` and `device`."""

    label: str
    needs: tuple[str, ...]
    function: Callable[..., Any]
    # Whether the function takes its needs in this order, and not only by name.
    positional: bool = False

    def truths(self, columns: Sequence[Iterable[Any]]) -> list[bool]:
        """For many sets of values, a column for each need. The shortest column counts."""
        if self.positional:
            # Ten times as fast. After an error, the plain way finds the values to blame.
            with suppress(Exception):
                return list(map(bool, map(self.function, *columns)))
        return [
            bool(self(dict(zip(self.needs, row, strict=True))))
            for row in zip(*columns, strict=False)
        ]

    def __call__(self, values: Mapping[str, Any]) -> Any:
        arguments = {name: values[name] for name in self.needs}
        try:
            return self.function(**arguments)
        except RequestError:
            raise
        except Exception as error:
            shown = ", ".join(f"{name}={value}" for name, value in arguments.items())
            raise RequestError(
                f"{self.label} raised {type(error).__name__}: {error}, given {shown or 'nothing'}. "
                "Mend it, or rule those values out with an earlier constraint."
            ) from error


def formula(label: str, given: Any, known: Collection[str]) -> Formula:
    if not callable(given):
        return Formula(label, (), lambda: given)
    code = getattr(given, "__code__", None)
    # The common case, without the cost of `inspect`, which a first lookup would feel.
    if (
        inspect.isfunction(given)
        and code
        and not (code.co_flags & _VARIADIC or code.co_kwonlyargcount)
    ):
        names = code.co_varnames[: code.co_argcount]
        if all(name in known for name in names):
            return Formula(label, names, given, positional=True)
    needs: list[str] = []
    try:
        signature = inspect.signature(given)
    except ValueError:
        raise RequestError(
            f"{label} is {given!r}, whose arguments have no names. Wrap it in a lambda."
        ) from None
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            return Formula(label, tuple(known), given)
        if name in known:
            needs.append(name)
        elif parameter.default is parameter.empty:
            raise RequestError(f"{label} asks for unknown name {name!r}. {suggestion(name, known)}")
    return Formula(label, tuple(needs), given)
