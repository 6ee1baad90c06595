"""Reads a space from a TOML file. docs/spaces.md lists the keys. Nothing in it is run."""

import inspect
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.expr.expression import Expression, Scope
from tuner.frontends.document import (
    EXPRESSION_TEXT,
    MAX_PARAMETERS,
    NUMBER,
    Table,
    UnknownKeyError,
    ValueLists,
    read_document,
    with_fixed_dims,
)
from tuner.frontends.file_data import (
    ByIndex,
    Comparison,
    Comparisons,
    Uniform,
    as_type,
    materialised,
    read_npy,
    read_raw,
)
from tuner.frontends.space import Space, fixed_size
from tuner.space.argument_types import (
    AMOUNT,
    ANYTHING,
    FLAG,
    PATH,
    PATHS,
    TEXT,
    WHOLE,
    check,
    dict_of,
    instance,
    list_of,
    one_of,
)
from tuner.space.c_types import Types
from tuner.space.declarations import Buffer, Image, Launch, Local, Sampler, Split
from tuner.space.dtypes import comparable, native
from tuner.space.plan import Array, Arrays
from tuner.space.reference import Answer
from tuner.space.scalars import Scalar, typed
from tuner.space.size import default_dims
from tuner.space.space import checked_dtype

_LAUNCH = tuple(field.name for field in fields(Launch))
# Beside `launches`, these are for all of them together.
_GROUP = ("repeat", "swap")
# These go to `Space` as they are.
_PLAIN = (
    "description", "optional_dims", "constants", "constraints", "size_limits", "baseline",
    "rtol", "atol", "mismatches", "flops", "traffic", "options", "alignment",
    "any_size", "any_shape", "rewrite",
)  # fmt: skip
_KERNELS = ("source", "include_dirs", "params", "launches", *_LAUNCH)
_TOP = (
    "name", *_KERNELS, "dims", "dtypes", "structs", "buffers", "scalars",
    "default_config", "split", "reference", *_PLAIN,
)  # fmt: skip
_REFERENCE = (*_KERNELS, "baseline", "constraints", "options")
_BUFFER = ("role", "shape", "dtype", "zeroed", "extended_shape")
_BUFFER_DATA = ("fill", "data", "expected", "unordered", "length")
_DATA_OF_ROLE = {
    "in": ("fill", "data"),
    "out": ("expected", "unordered", "length"),
    "inout": _BUFFER_DATA,
    "scratch": (),
}
_ARGUMENTS = {
    "local": (),
    "image": ("access", "channel_axis", "normalized"),
    "sampler": ("filter", "normalized"),
    "value": ("dtype",),
}
# Under [params], these are surely top-level keys that were written too far down.
_ONLY_AT_THE_TOP = (
    "constraints",
    "global_size",
    "local_size",
    "args",
    "kernel",
    "options",
    "any_size",
    "rewrite",
)
_ONLY_IN_PYTHON = {
    "template": "A Mako template is code. Use source, with macros",
    "verify": "A function is code. Use a buffer's unordered and length",
    "arrange": "A function is code. Declare this space in Python",
    "fill": "A function is code. Give each buffer its own fill or data",
}
# Each may hold the one before it, and their fields are walked by recursion.
_MAX_STRUCTS = 100
_FORMULA = NUMBER | EXPRESSION_TEXT
_MOVE_TO_THE_TOP = "It belongs at the top of the file, above the first line in [brackets]."


def read_toml(path: Path) -> tuple[Space, list[Path]]:
    """Returns the space, and the data files that it was made from."""
    remedy = "Fix the TOML there. A path with backslashes needs 'single quotes'."
    document = read_document(path, tomllib.loads, remedy)
    if key := next((key for key in document if key in _ONLY_IN_PYTHON), ""):
        raise RequestError(f"{key} cannot be in a TOML file. {_ONLY_IN_PYTHON[key]}.")
    if "line" in document:
        return _read_a_line(document, path), []
    try:
        reader = _TomlReader(Table("", document, _TOP), path)
        return reader.space(), reader.files
    except UnknownKeyError as error:
        if error.key.rpartition(".")[2] in _TOP:
            raise RequestError(f"{error.key} is in the wrong place. {_MOVE_TO_THE_TOP}") from None
        raise


def _read_a_line(document: dict[str, Any], path: Path) -> Space:
    """docs/lines.md lists the keys."""
    # Imported here, because they load the reader of OpenCL C.
    from tuner.frontends.lines.elementwise import elementwise
    from tuner.frontends.lines.reduce import reduce
    from tuner.frontends.lines.stencil import stencil

    kinds: dict[str, Callable[..., Space]] = {x.__name__: x for x in (elementwise, reduce, stencil)}
    function = kinds[Table("", document).get("kind", one_of(*kinds), "elementwise")]
    # These two are functions, which a file may not hold.
    keys = [x for x in inspect.signature(function).parameters if x not in ("reference", "fill")]
    top = Table("", document, ("kind", *keys))
    stated = top.table("scalars").items
    # A scalar is a bare number, or a table as in any other TOML space.
    tables = Table("", {"scalars": {n: x for n, x in stated.items() if isinstance(x, dict)}})
    scalars = {**stated, **{scalar.name: scalar for scalar in _declared_scalars(tables, Types())}}
    return function(**{"name": path.stem, **top.among(keys), "scalars": scalars})


def _typed(types: Types, table: Table, name: str) -> np.generic:
    dtype = table.require("dtype", TEXT.called("a type, such as float32"))
    given = table.require(name, ANYTHING.called("a value"))
    with table.naming():
        return typed(f"Its {name}", types.dtype(dtype), given)


def _declared_scalars(top: Table, types: Types) -> list[Scalar]:
    listed, scalars = top.table("scalars"), []
    for name in listed.items:
        table = listed.table(name, ("dtype", "default", "test_values"))
        with table.naming():
            scalars.append(
                Scalar(name, _typed(types, table, "default"), **table.among(["test_values"]))
            )
    return scalars


@dataclass(frozen=True)
class _DefaultConfig:
    values: dict[str, Expression]

    def __call__(self, **size: Any) -> dict[str, Any]:
        return {name: value(size) for name, value in self.values.items()}


class _TomlReader:
    def __init__(self, top: Table, path: Path) -> None:
        self._top, self._path, self._types = top, path, Types()
        self.files: list[Path] = []
        for name in ("params", "dims", "constants", "baseline", "size_limits", "default_config"):
            if misplaced := [*top.table(name).among(_ONLY_AT_THE_TOP)]:
                raise UnknownKeyError(f"{name}.{misplaced[0]}", "")
        for name in ("dims", "optional_dims", "constants", "rtol", "atol"):
            check(name, top.get(name))
        self._constants = top.get("constants", default={})
        self._lists = ValueLists(self._constants)
        top.limit("structs", _MAX_STRUCTS)
        structs = top.table("structs")
        for name in structs.items:
            with structs.naming(name):
                self._types.add_struct(
                    name, structs.get(name, dict_of("a type for each field", TEXT))
                )
        with top.naming("dtypes"):
            names = top.get("dtypes", list_of("a list of types", TEXT), [])
            self._dtypes = [self._types.dtype(name) for name in names]
        self._scalars = _declared_scalars(top, self._types)
        listed = top.table("buffers")
        self._tables = {n: listed.table(n, (*_BUFFER, *_BUFFER_DATA)) for n in listed.items}
        self._data = {n: self._array(x, "data") for n, x in self._tables.items() if "data" in x}
        self._buffers = [self._buffer(name, table) for name, table in self._tables.items()]
        self._dims = self._default_dims()
        self._scope = Scope(
            (*self._dims, *top.get("optional_dims", default={}), "dtype"), self._constants
        )
        self._buffers = [
            replace(b, fill=self._fill(self._tables[b.name], b)) for b in self._buffers
        ]

    def space(self) -> Space:
        top, expected = self._top, self._expected()
        if expected and "reference" in top:
            raise RequestError(
                "reference and a buffer's expected both say what is right. Keep one."
            )
        arguments = {**top.among(_PLAIN), **self._verify(), "reference": expected}
        if "split" in top:
            split = top.table("split", ("axis", "halo", "combine", "when"))
            arguments["split"] = Split(
                split.require("axis", TEXT), **split.among(("halo", "combine", "when"))
            )
        if defaults := top.table("default_config").items:
            scope = Scope((*self._scope.names, "device"), self._constants)
            values = {n: scope.expression(f"default_config.{n}", x) for n, x in defaults.items()}
            arguments["default_config"] = _DefaultConfig(values)
        # First without the reference, or that would get the blame for a key that it inherits.
        space = self._space(top.get("name", TEXT, self._path.stem), top, arguments)
        if "reference" in top:
            space = self._space(space.name, top, {**arguments, "reference": self._reference()})
        space.use_test_data(self._test_data(space, is_fixed=bool(expected)))
        return space

    def _space(self, name: str, table: Table, arguments: dict[str, Any]) -> Space:
        """`table` states the kernels. The buffers and the scalars are the file's."""
        buffers, dims, folder = self._buffers, self._dims, self._path.parent
        if not dims:
            buffers, dims = with_fixed_dims(buffers, self._constants)
            limits = {**self._top.table("size_limits").items, **fixed_size(dims)}
            arguments = {**arguments, "size_limits": limits}
        source = table.require("source", PATH.called("the kernel's file, or its text"))
        table.limit("params", MAX_PARAMETERS)
        dirs = table.get("include_dirs", PATHS, [])
        dirs, params = [dirs] if isinstance(dirs, str) else dirs, table.table("params")
        return Space(
            name,
            source=source if "{" in source else folder / source,
            include_dirs=[*(folder / each for each in dirs), folder],
            params={name: self._values(params, name) for name in params.items},
            dims=dims,
            dtypes=self._dtypes or [self._main_dtype()],
            buffers=buffers,
            scalars=self._scalars,
            launches=self._launches(table),
            **(table.among(_GROUP) if "launches" in table else {}),
            **arguments,
        )

    def _main_dtype(self) -> np.dtype[Any]:
        """Results are stored under it, and a buffer without a dtype gets it."""
        stated = [buffer.dtype for buffer in self._buffers]
        if not stated or any(dtype is None for dtype in stated):
            return np.dtype("float32")
        return comparable(checked_dtype(stated[0]))

    def _reference(self) -> Space:
        top, own = self._top, self._top.table("reference", _REFERENCE)
        if "launches" not in own:
            own.require("kernel", TEXT.called("the name of the reference kernel"))
        left_out = ["launches"]
        if "launches" in own:
            # A group's keys hold for the reference too. Those of the file's one launch do not.
            left_out += [key for key in _LAUNCH if not (key in _GROUP and "launches" in top)]
        if "params" in own:
            left_out += ["baseline", "constraints"]
        inherited = top.among([key for key in _REFERENCE if key not in left_out])
        table = Table(own.key, {**inherited, **own.items})
        shared = top.among(("constants", "optional_dims", "alignment"))
        with own.naming():
            name = own.get("kernel", default="launches")
            return self._space(name, table, {**shared, **table.among(_PLAIN), "rewrite": False})

    def _values(self, params: Table, name: str) -> Any:
        given = params.items[name]
        if isinstance(given, str):
            return self._lists.evaluate(params.key_of(name), given)
        return params.get(name, list_of("a list of values", ANYTHING) | NUMBER)

    def _launches(self, table: Table) -> list[Launch]:
        if "launches" in table and (stray := table.among(set(_LAUNCH) - set(_GROUP))):
            raise RequestError(f"{table.key_of(min(stray))} is beside launches. Move it into one.")
        return [self._launch(each) for each in table.tables("launches", _LAUNCH) or [table]]

    def _launch(self, table: Table) -> Launch:
        kernel = table.require("kernel", TEXT.called("the kernel's name"))
        table.require(
            "global_size", ANYTHING.called('the grid, such as "n" or ["width", "height"]')
        )
        given = table.require("args", list_of("a list of the kernel's arguments", ANYTHING))
        args = [self._argument(f"{table.key_of('args')}[{at}]", x) for at, x in enumerate(given)]
        with table.naming():
            return Launch(kernel, args=args, **table.among(set(_LAUNCH) - {"kernel", "args"}))

    def _argument(self, key: str, given: Any) -> Any:
        if isinstance(given, str):
            return None if given == "NULL" else given
        kind = next((x for x in _ARGUMENTS if isinstance(given, dict) and x in given), "")
        if not kind:
            raise RequestError(
                f'{key} cannot be {given!r}. Give a name, a typed number such as "float32(0.5)", '
                f"or a table with one of the keys {', '.join(_ARGUMENTS)}."
            )
        table = Table(key, given, (kind, *_ARGUMENTS[kind]))
        with table.naming():
            if kind == "value":
                return _typed(self._types, table, "value")
            declaration = {"local": Local, "image": Image, "sampler": Sampler}[kind]
            return declaration(given[kind], **table.among(_ARGUMENTS[kind]))

    def _dtype(self, table: Table) -> np.dtype[Any] | None:
        with table.naming("dtype"):
            return self._types.dtype(table.get("dtype", TEXT)) if "dtype" in table else None

    def _array(self, table: Table, name: str) -> Array:
        path = self._path.parent / table.get(name, PATH.called("a file's name"))
        self.files.append(path)
        dtype = self._dtype(table) or next(iter(self._dtypes), None)
        with table.naming(name):
            if path.suffix.lower() == ".npy":
                array = read_npy(path)
                # Expected values keep their precision.
                keeps = dtype is None or (name == "expected" and not dtype.names)
                return as_type(array, native(array.dtype) if keeps or dtype is None else dtype)
            if dtype is None:
                raise RequestError("A raw file does not tell its type. Give the buffer a dtype.")
            return as_type(read_raw(path, dtype), dtype)

    def _buffer(self, name: str, table: Table) -> Buffer:
        role = table.require("role", one_of(*_DATA_OF_ROLE))
        if unfit := [key for key in table.among(_BUFFER_DATA) if key not in _DATA_OF_ROLE[role]]:
            key = table.key_of(unfit[0])
            raise RequestError(f"{key} does not go with the role {role}. Use inout, or remove it.")
        if "fill" in table and "data" in table and not self._top.get("dims"):
            raise RequestError(f"{table.key} has both fill and data, and only one size. Keep one.")
        array = self._data.get(name)
        if array is None and "expected" in table and not ("shape" in table and "dtype" in table):
            array = self._array(table, "expected")
        stated = table.among(_BUFFER[1:])
        stated["dtype"] = self._dtype(table) or (
            None if array is None or self._dtypes else array.dtype
        )
        if array is None:
            table.require(
                "shape", ANYTHING.called('a list of dimensions and numbers, such as ["n"]')
            )
        elif "shape" not in table:
            stated["shape"] = array.shape
        if WHOLE.fits(stated["shape"]):
            stated["shape"] = [stated["shape"]]
        with table.naming():
            return Buffer(name, role, **stated)

    def _default_dims(self) -> dict[str, int]:
        """What [dims] leaves out comes from the data files."""
        stated = self._top.get("dims", default={})
        optional = self._top.get("optional_dims", default={})
        known = []
        for buffer in self._buffers:
            array = self._data.get(buffer.name)
            if array is not None and not callable(buffer.shape) and len(buffer.shape) == array.ndim:
                known.append((buffer.shape, array.shape))
        return default_dims(known, stated, {**self._constants, **optional})

    def _fill(self, table: Table, buffer: Buffer) -> Any:
        kind = _FORMULA | instance("{ low = 0, high = 1 }", dict)
        if not isinstance(fill := table.get("fill", kind), dict):
            return None if fill is None else ByIndex.of(table.key_of("fill"), fill, self._scope)
        ends = table.table("fill", ("low", "high"))
        low, high = ends.get("low", _FORMULA, 0), ends.require("high", _FORMULA)
        is_whole = None if buffer.dtype is None else checked_dtype(buffer.dtype).kind in "biu"
        low, high = (self._scope.expression(ends.key, end) for end in (low, high))
        return Uniform(low, high, is_whole)

    def _test_data(self, space: Space, is_fixed: bool) -> Arrays:
        size, arrays = space.size(), {}
        for buffer in space.inputs:
            plan, table = space.buffer_plan(buffer, size.context), self._tables[buffer.name]
            if (array := self._data.get(buffer.name)) is not None:
                # A raw file has no shape of its own.
                fits = array.ndim == 1 and array.size == plan.count
                arrays[buffer.name] = array.reshape(plan.shape) if fits else array
                with table.naming("data"):
                    space.check_shape(buffer, arrays[buffer.name], size)
            elif is_fixed and isinstance(buffer.fill, ByIndex):
                with table.naming("fill"):
                    arrays[buffer.name] = materialised(
                        buffer.fill, plan.shape, plan.dtype, size.context
                    )
        return arrays

    def _outputs(self) -> dict[str, Table]:
        return {b.name: self._tables[b.name] for b in self._buffers if b.role in ("out", "inout")}

    def _expected(self) -> Answer | None:
        tables = self._outputs().values()
        arrays = tuple(self._array(x, "expected") if "expected" in x else None for x in tables)
        return Answer(arrays) if any(array is not None for array in arrays) else None

    def _verify(self) -> dict[str, Any]:
        """The arguments of `Space` for outputs that are not compared value by value."""
        outputs, each = self._outputs(), []
        if not any(table.get("unordered", FLAG) or "length" in table for table in outputs.values()):
            return {}
        for name, table in outputs.items():
            if (length := table.get("length", TEXT)) not in (None, *outputs):
                raise RequestError(
                    f"{table.key_of('length')} names no output. {suggestion(length, outputs)}"
                )
            stated = (
                self._top.get(key, AMOUNT | dict_of("", AMOUNT), 0) for key in ("rtol", "atol")
            )
            rtol, atol = (x.get(name, 0) if isinstance(x, dict) else x for x in stated)
            place = None if length is None else [*outputs].index(length)
            each.append(Comparison(rtol, atol, False, bool(table.get("unordered")), place))
        return {"verify": Comparisons(tuple(each)), "rtol": None, "atol": None}
