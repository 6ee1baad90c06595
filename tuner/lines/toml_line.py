"""Reads a TOML space that holds a line. docs/lines.md lists the keys."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tuner.lines.elementwise import elementwise
from tuner.lines.reduce import reduce
from tuner.lines.stencil import stencil
from tuner.space.argument_types import one_of
from tuner.space.c_types import Types
from tuner.space.document import Table
from tuner.space.space import Space
from tuner.space.toml_file import declared_scalars

_KINDS: dict[str, Callable[..., Space]] = {x.__name__: x for x in (elementwise, reduce, stencil)}
# A function is code, which a file may not hold.
_ONLY_IN_PYTHON = ("reference", "fill")


def read(document: dict[str, Any], path: Path) -> Space:
    function = _KINDS[Table("", document).get("kind", one_of(*_KINDS), "elementwise")]
    keys = [x for x in inspect.signature(function).parameters if x not in _ONLY_IN_PYTHON]
    top = Table("", document, ("kind", *keys))
    stated = top.table("scalars").items
    # A scalar is a bare number, or a table as in any other TOML space.
    tables = Table("", {"scalars": {n: x for n, x in stated.items() if isinstance(x, dict)}})
    scalars = {**stated, **{scalar.name: scalar for scalar in declared_scalars(tables, Types())}}
    return function(**{"name": path.stem, **top.among(keys), "scalars": scalars})
