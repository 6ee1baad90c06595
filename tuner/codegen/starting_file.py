"""`init`: guesses a TOML space from a kernel's source, for its user to correct."""

import json
import keyword
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pycparser import c_ast

from tuner.clc.printing import printed
from tuner.clc.reading import ANY_DEVICE
from tuner.clc.tree import (
    Node,
    arguments_of,
    called_name,
    changed_by,
    deep_trees,
    find,
    parameters_of,
    walk,
)
from tuner.clc.types import BOOL, Array, Number, Opaque, Pointer, Struct, Type, scalar_dtype
from tuner.codegen.kernel_file import KernelFile, Macro, default_first, kernels_of, required_group
from tuner.errors import CltuneError, RequestError, suggestion
from tuner.hardware.device import Selector
from tuner.measure.compiler_macros import compiler_macros
from tuner.measure.health import choose
from tuner.space.argument_types import checked
from tuner.space.c_types import stored_lanes
from tuner.space.declarations import TAKEN_NAMES
from tuner.space.scalars import RESERVED_NAMES
from tuner.space.source import Source, render_own_template

_SIZE = re.compile(
    r"(?!.*(step|iter))([nmkwh]|n[xyzijk]|n[a-z]+s|(num|n_|size)\w+"
    r"|\w*(size|len|length|count|width|height|depth|rows|cols|columns))",
    re.I,
)
_GROUP = re.compile(
    r"wg|group|block|local_?(size|[xyz]$)|threads|^([lb][sxyz]|t(ile|s)(_?size)?)$", re.I
)
_ALONG = (r"w(idth)?|n?col\w*|nx", r"h(eight)?|n?rows|ny", r"d(epth)?|nz")
# By the number of the grid's axes: the length of a dimension, and the sides of a work-group.
_LENGTHS = {1: 1_000_000, 2: 1024, 3: 128}
_SIDES = {1: [64, 32, 128, 256], 2: [16, 4, 8, 32], 3: [4, 2, 8]}
_UNKNOWN_BYTES = 16
_PIXEL_TYPES = {"f": "float32", "ui": "uint8", "i": "int32"}


@checked()
@deep_trees()
def init(
    file: str | os.PathLike[str],
    *,
    kernel: str | None = None,
    out: str | os.PathLike[str] | None = None,
    device: Selector = None,
    options: str | Sequence[str] = (),
) -> Path:
    """Writes a commented TOML space for a kernel, from its signature and its undefined macros.

    Args:
        file: The kernel's source.
        kernel: Which kernel, if the file has several.
        out: The file to write, which must be new. The default is `file` with the suffix `.toml`.
        device: The device whose predefined macros decide each `#if`. Default: the preferred one.
        options: Compiler options for the space, such as `-D` for a macro that is not to be tuned.

    Example:
        with open("ones.cl", "w") as file:
            file.write("kernel void ones(global float *y, int n)"
                       "{ int i = get_global_id(0); if (i < n) y[i] = 1; }")
        print(tuner.init("ones.cl").read_text())
    """
    path = Path(file).expanduser()
    given = Source(path, (), options)
    target = path.with_suffix(".toml") if out is None else Path(out).expanduser()
    if target.suffix.lower() != ".toml":
        raise RequestError(f"{target} must end in .toml, so that --space can tell its format.")
    text = given.render({}, {})
    if "kernel" not in " ".join([text, *given.options]):
        raise _no_kernel(path)
    read = KernelFile(text, given.options, _macros_of(device, text))
    content = render_own_template(
        "init/space.toml.mako",
        guess=_Guess(read, _chosen(kernels_of(read.tree), kernel, path)),
        source=_relative(path, target.parent),
        options=given.options,
        include_dirs=[_relative(folder, target.parent) for folder in given.directories[1:]],
        toml=_toml,
    )
    try:
        with target.open("x", encoding="utf-8") as written:
            written.write(content)
    except FileExistsError:
        raise RequestError(
            f"{target} exists already. Remove it, or give another with --out."
        ) from None
    except OSError as error:
        raise RequestError(f"Cannot write {target}: {error.strerror}. Check the path.") from None
    return target


def _macros_of(device: Selector, source: str) -> Sequence[str]:
    """A machine without OpenCL can prepare a file too."""
    try:
        chosen = choose(device)
    except CltuneError:
        if device is None:
            return ANY_DEVICE
        raise
    return compiler_macros(chosen, source)


def _no_kernel(path: Path) -> RequestError:
    return RequestError(
        f"{path} has no `__kernel void NAME(...)`. Give a file of OpenCL C. If an #if hides the "
        "kernel, define its macro, as with --options=-DNAME."
    )


def _chosen(kernels: dict[str, Node], name: str | None, path: Path) -> Node:
    if not kernels:
        raise _no_kernel(path)
    if name is None and len(kernels) > 1:
        raise RequestError(
            f"{path} has the kernels {', '.join(kernels)}. Choose one with --kernel."
        )
    if name is not None and name not in kernels:
        raise RequestError(f"{path} has no kernel {name!r}. {suggestion(name, kernels)}")
    return kernels[name or next(iter(kernels))]


def _relative(path: Path, folder: Path) -> str:
    path, folder = path.resolve(), folder.resolve()
    # On Windows, no relative path leads to another drive.
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{name} = {_toml(each)}' for name, each in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)


class _Entry(NamedTuple):
    """A key or a table of the file, with a comment for what its user should check."""

    value: Any
    comment: str = ""


class _Guess:
    def __init__(self, file: KernelFile, kernel: Node) -> None:
        self._file, self._types, self._macros = file, file.types, file.macros
        self._kernel, self.kernel_name = kernel, kernel.decl.name
        parameters = parameters_of(kernel)
        self._rank = 1 + max((self._axis_of(x) or 0 for x in walk(kernel.body)), default=0)
        self._taken = {*file.words, *TAKEN_NAMES}
        whole = [x.name for x in parameters if _is_whole(self._types.of(x))]
        sizes = [name for name in whole if _SIZE.fullmatch(name)]
        self._sizes = {name: self._usable(name) for name in sizes}
        self._grid = self._grid_dims()
        self.dims = dict.fromkeys([*self._grid[::-1], *self._sizes.values()], _LENGTHS[self._rank])
        self.any_size = {*self._sizes.values()} == {*self._grid}
        self.params: dict[str, _Entry] = {}
        self.local_size = self._group()
        for name, macro in self._macros.items():
            if macro.has_value:
                self.params.setdefault(name, self._values(name, macro))
        self.switches = [name for name in self._macros if name not in self.params]
        self.global_size = [self._items_along(axis) for axis in range(self._rank)]
        self.buffers: dict[str, _Entry] = {}
        self.scalars: dict[str, _Entry] = {}
        self.structs: dict[str, dict[str, str]] = {}
        self._struct_names: dict[Struct, str] = {}
        self.args = [self._argument(parameter) for parameter in parameters]

    def _new(self, name: str) -> str:
        """A parameter becomes a macro, so its name must be none of the source's."""
        while name in self._taken or keyword.iskeyword(name):
            name += "_"
        self._taken.add(name)
        return name

    def _usable(self, name: str, *reserved: str) -> str:
        is_free = name not in (*TAKEN_NAMES, *reserved)
        return name if is_free and not keyword.iskeyword(name) else self._new(name)

    def _axis_of(self, node: Node) -> int | None:
        """For a call such as `get_global_id(1)`."""
        if called_name(node) not in ("get_global_id", "get_group_id", "get_local_id"):
            return None
        axes = map(self._types.value, arguments_of(node))
        return next((axis for axis in axes if axis in (0, 1, 2)), None)

    def _is_an_index(self, node: Node, axis: int) -> bool:
        """Whether it is a work-item's place in the grid, or a variable that is made from that."""
        while isinstance(node, c_ast.Cast):
            node = node.expr
        value = getattr(self._types.declaration.get(node), "init", None) or node
        calls = (x for x in walk(value) if called_name(x) != "get_local_id")
        return any(self._axis_of(call) == axis for call in calls)

    def _grid_dims(self) -> list[str]:
        """For each axis, the size that its index is compared with, or one with a fitting name."""
        found: list[str | None] = []
        tests = [x for x in find(self._kernel.body, c_ast.BinaryOp) if x.op in ("<", ">=")]
        for axis in range(self._rank):
            bounds = [_first_name(x.right) for x in tests if self._is_an_index(x.left, axis)]
            named = [
                name
                for name in self._sizes
                if self._rank > 1 and re.fullmatch(_ALONG[axis], name, re.I)
            ]
            found.append(
                next((self._sizes[x] for x in (*bounds, *named) if x in self._sizes), None)
            )
        # The end of a loop from 0 is a length that each work-item walks, and no axis of the grid.
        walked = [
            _first_name(loop.cond.right)
            for loop in find(self._kernel.body, c_ast.For)
            if loop.cond in tests and loop.init and printed(loop.init).endswith("= 0")
        ]
        spare = (
            ours for name, ours in self._sizes.items() if ours not in found and name not in walked
        )
        usual = ["n"] if self._rank == 1 else ["width", "height", "depth"]
        return [
            name or next(spare, None) or self._new(usual[axis]) for axis, name in enumerate(found)
        ]

    def _group(self) -> list[str]:
        required = [*map(self._length, required_group(self._file.tree, self._kernel))]
        sides = required[: self._rank]
        named = [
            name for name, macro in self._macros.items() if macro.is_in_code and _GROUP.search(name)
        ]
        for axis in "xyz"[len(sides) : self._rank]:
            own = [name for name in named if name.lower().endswith(axis)]
            shared = [name for name in named if name[-1].lower() not in "xyz"]
            new = "WG" if self._rank == 1 else f"WG_{axis.upper()}"
            sides.append((own + shared)[0] if own or shared else self._new(new))
        for name in sides:
            if name in self._macros or name not in (*self._file.words, *required):
                values = default_first(self._macros.get(name, Macro()).default, _SIDES[self._rank])
                self.params[name] = _Entry(values, "A side of the work-group")
        return sides

    def _length(self, node: Node) -> str:
        """An expression of C as one of Python."""
        value = self._types.value(node)
        return printed(node).replace("/", "//") if value is None else str(value)

    def _values(self, name: str, macro: Macro) -> _Entry:
        if macro.is_a_type:
            return _Entry(["float"], "A type. It must fit the buffers' dtype.")
        if _SIZE.fullmatch(name) and not re.search("tile|vec|unroll|block|group", name, re.I):
            return _Entry(
                [macro.default or _LENGTHS[self._rank]],
                "A size? Then keep it equal to the buffers'.",
            )
        if not macro.is_in_code:
            return _Entry(macro.switch_values, "Only #if uses it.")
        return _Entry(default_first(macro.default, [1, 2, 4, 8]))

    def _items_along(self, axis: int) -> str:
        """A macro that multiplies the index is the number of elements for each work-item."""
        factors = [
            printed(factor)
            for product in find(self._kernel.body, c_ast.BinaryOp)
            for index, factor in ((product.left, product.right), (product.right, product.left))
            if product.op == "*" and called_name(index) == "get_global_id"
            if self._axis_of(index) == axis
        ]
        share = next((name for name in factors if name in self.params), None)
        return f"ceil_div({self._grid[axis]}, {share})" if share else self._grid[axis]

    def _argument(self, parameter: Node) -> Any:
        own, name = self._types.of(parameter), self._usable(parameter.name)
        if own == Opaque("sampler_t"):
            return {"sampler": "clamp_to_edge", "filter": "nearest"}
        if parameter.name in self._sizes:
            name, number = self._sizes[parameter.name], self._dtype(own)[0]
            return name if number in ("int32", "uint32") else f"{number}({name})"
        if isinstance(own, Opaque) and own.name.startswith("image"):
            return self._image(name, parameter, 3 if "3d" in own.name else 2)
        if isinstance(own, Pointer | Array):
            return self._pointer(name, parameter, own)
        name, (dtype, comment) = self._usable(name, *RESERVED_NAMES), self._dtype(own)
        self.scalars[name] = _Entry({"dtype": dtype, "default": _default(own)}, comment)
        return name

    def _pointer(self, name: str, parameter: Node, pointer: Pointer | Array) -> Any:
        element = pointer.to
        while isinstance(element, Array):
            element = element.to
        if "local" in pointer.qualifiers:
            nbytes = _UNKNOWN_BYTES
            if isinstance(element, Number):
                nbytes = element.dtype.itemsize * stored_lanes(element.lanes)
            return {"local": " * ".join([str(nbytes), *self.local_size])}
        shape: list[Any] = self._grid[::-1]
        dtype, comment = self._dtype(element)
        if isinstance(element, Number) and element.lanes not in (1, 3):
            dtype, shape = element.dtype.name, [*shape, element.lanes]
        role = "in" if pointer.qualifiers & {"const", "constant"} else self._role(parameter)
        if role != "out" and _is_whole(element) and not dtype.endswith("int8"):
            comment = 'If these are indices, add fill = { high = "..." } or data = "FILE.npy".'
        self.buffers[name] = _Entry({"role": role, "dtype": dtype, "shape": shape}, comment)
        return name

    def _image(self, name: str, parameter: Node, rank: int) -> dict[str, str]:
        pixels = [
            _PIXEL_TYPES.get(called_name(call).partition("_image")[2])
            for call in find(self._kernel.body, c_ast.FuncCall)
            if parameter in map(self._types.declaration.get, arguments_of(call))
        ]
        qualifiers = self._types.qualifiers(parameter.type)
        shape = [*[_LENGTHS[3]] * rank, *self._grid[::-1]][-rank:]
        role, access = "in", "read"
        if "write_only" in qualifiers:
            role, access = "out", "write"
        elif "read_write" in qualifiers:
            role, access = "inout", "read_write"
        table = {
            "role": role,
            "dtype": next(filter(None, pixels), "float32"),
            "shape": [*shape, 4],
        }
        self.buffers[name] = _Entry(table, "The last axis has the channels: 1, 2 or 4.")
        return {"image": name, "access": access}

    def _role(self, parameter: Node) -> str:
        uses = set(self._uses(parameter))
        return "in" if uses == {"read"} else "out" if uses == {"write"} else "inout"

    def _uses(self, parameter: Node) -> Iterator[str]:
        """How the body uses a pointer. Anything but a plain read or write could be both."""
        parents = {child: node for node in walk(self._kernel.body) for child in node}
        for node in (x for x in parents if self._types.declaration.get(x) is parameter):
            user = parents[node]
            while isinstance(self._types.of(user), Pointer) and isinstance(user, c_ast.BinaryOp):
                user = parents[user]
            if isinstance(user, c_ast.ExprList):
                called = called_name(parents[user])
                yield "read" if "vload" in called else "write" if "vstore" in called else "both"
            elif isinstance(user, c_ast.ArrayRef) or getattr(user, "op", "") == "*":
                yield _use_of_an_element(user, parents)
            else:
                yield "both"

    def _dtype(self, own: Type) -> tuple[str, str]:
        """The name of the type in the file, and a comment if that is only a guess."""
        if isinstance(own, Number):
            name = "uint8" if own.dtype == BOOL else own.dtype.name
            return (f"{name}x{own.lanes}" if own.lanes > 1 else name), ""
        if isinstance(own, Array):
            element, bracket, lengths = self._dtype(own.to)[0].partition("[")
            return f"{element}[{own.length or 1}]{bracket}{lengths}", ""
        if not isinstance(own, Struct) or own.is_union or not _fields(own):
            return (
                "float32",
                f"The kernel's type is {getattr(own, 'name', 'a pointer')}. Check this one.",
            )
        if own not in self._struct_names:
            fields = {name: self._dtype(field)[0] for name, field in _fields(own).items()}
            self._struct_names[own] = own.name or self._new("Struct")
            self.structs[self._struct_names[own]] = fields
        return self._struct_names[own], ""


def _use_of_an_element(element: Node, parents: dict[Node, Node]) -> str:
    whole = element
    while (
        isinstance(parents[whole], c_ast.StructRef | c_ast.ArrayRef)
        and parents[whole].name is whole
    ):
        whole = parents[whole]
    user = parents[whole]
    if changed_by(user) is not whole:
        return "read"
    return "write" if whole is element and user.op == "=" else "both"


def _first_name(node: Node) -> str:
    return next((each.name for each in find(node, c_ast.ID)), "")


def _fields(struct: Struct) -> dict[str, Type]:
    """A pointer can be no field of a kernel's argument, and the struct itself of nothing."""
    return {
        n: x for n, x in struct.fields.items() if not isinstance(x, Pointer) and x is not struct
    }


def _default(own: Type) -> Any:
    if isinstance(own, Struct) and not own.is_union:
        return {n: _default(x) for n, x in _fields(own).items() if not isinstance(x, Array)}
    if not isinstance(own, Number):
        return 0.5
    # A factor of 1 would hide a variant that leaves it out.
    value = 0.5 if own.dtype.kind == "f" else 1
    return [value] * own.lanes if own.lanes > 1 else value


def _is_whole(own: Type) -> bool:
    dtype = scalar_dtype(own)
    return dtype is not None and dtype.kind in "iu"
