"""Guesses one kernel's launch, parameters, buffers and scalars from its source."""

import keyword
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pycparser import c_ast

from tuner.clc.polynomial import Polynomial, product_of
from tuner.clc.printing import printed
from tuner.clc.tree import (
    Node,
    arguments_of,
    called_name,
    changed_by,
    find,
    is_binary,
    parameters_of,
    walk,
    without_casts,
)
from tuner.clc.types import BOOL, Array, Number, Opaque, Pointer, Struct, Type, is_whole
from tuner.frontends.init.buffer_shapes import (
    GRID_LENGTHS,
    BufferShape,
    default_lengths,
    shape_of,
    unguarded_axes,
)
from tuner.frontends.init.kernel_file import KernelFile, Macro, default_first, required_group
from tuner.frontends.init.subscripts import Subscripts
from tuner.space.c_types import stored_lanes
from tuner.space.declarations import TAKEN_NAMES
from tuner.space.scalars import RESERVED_NAMES

_SIZE = re.compile(
    r"(?!.*(step|iter))([nmkwh]|n[xyzijk]|n[a-z]+s|(num|n_|size)\w+"
    r"|\w*(size|len|length|count|width|height|depth|rows|cols|columns))",
    re.I,
)
_GROUP = re.compile(
    r"wg|group|block|local_?(size|[xyz]$)|threads|^([lb][sxyz]|t(ile|s)(_?size)?)$", re.I
)
_OF_A_GROUP = re.compile(r"\b(get_(local|group|num)_\w+|barrier|(__)?local)\b")
_OF_ONE_GROUP_SIZE = re.compile(r"\[get_group_id\(\d\)\]|local [\w ]+\[\d+\]")
_ALONG = (r"w(idth)?|n?col\w*|nx", r"h(eight)?|n?rows|ny", r"d(epth)?|nz")
# By the number of the grid's axes: the sides of a work-group.
_SIDES = {1: [64, 32, 128, 256], 2: [16, 4, 8, 32], 3: [4, 2, 8]}
_UNKNOWN_BYTES = 16
GROUP_SIDE = "A side of the work-group"
_GUESSED_SHAPE = "The subscripts do not tell this shape. Check it."
_PIXEL_TYPES = {"f": "float32", "ui": "uint8", "i": "int32"}


class Entry(NamedTuple):
    """A key or a table of the file, with a comment for what its user should check."""

    value: Any
    comment: str = ""


class KernelGuess:
    """All that the file says of one kernel. `is_alone` says that the space has no other."""

    def __init__(self, file: KernelFile, kernel: Node, is_alone: bool) -> None:
        self._file, self._types, self._macros = file, file.types, file.macros
        self._kernel, self.kernel_name = kernel, kernel.decl.name
        self._is_alone = is_alone
        parameters = parameters_of(kernel)
        self._rank = 1 + max((self._axis_of(x) or 0 for x in walk(kernel.body)), default=0)
        self._taken = {*file.words, *TAKEN_NAMES}

        # The arguments that could be dimensions, and those that are, with their names in the file.
        self._integers = {
            x.name: self._usable(x.name) for x in parameters if self._may_be_a_size(x)
        }
        self._sizes = {name: x for name, x in self._integers.items() if _SIZE.fullmatch(name)}
        self._grid = self._grid_lengths()
        self._subscripts = Subscripts(kernel, self._types, self._integers, self._grid)
        self._shapes = {x.name: shape_of(x.name, self._subscripts) for x in parameters}
        in_grid = [name for length in self._grid[::-1] for name in sorted(length.names)]
        needed = set(in_grid).union(*(shape.names for shape in self._shapes.values() if shape))
        self._sizes = {n: x for n, x in self._integers.items() if n in self._sizes or x in needed}

        # The launch, and the parameters that the macros become.
        self.params: dict[str, Entry] = {}
        self.local_size = self._group()
        for name, macro in self._macros.items():
            if macro.has_value:
                self.params.setdefault(name, self._values(name, macro))
        self.switches = [name for name in self._macros if name not in self.params]
        self.global_size = [self._items_along(axis) for axis in range(self._rank)]

        # `_argument` fills these tables.
        self.buffers: dict[str, Entry] = {}
        self.scalars: dict[str, Entry] = {}
        self.structs: dict[str, dict[str, str]] = {}
        self._struct_names: dict[Struct, str] = {}
        # The buffers whose shapes are only guesses.
        self.guessed: set[str] = set()
        # Each buffer's shape with the bytes of an element.
        self._memory: list[tuple[BufferShape, int]] = []
        self.args = [self._argument(parameter) for parameter in parameters]

        dims = list(dict.fromkeys([*in_grid, *self._sizes.values()]))
        self.dims = default_lengths(
            dims, in_grid, self._subscripts, self._memory, bool(self.guessed)
        )
        self.any_size = not self.guessed or {*self._sizes.values()} == {*in_grid}
        self.constraints = self._constraints()
        # The dimensions that the kernel has no argument for.
        self.made_up = {name for name in dims if name not in self._integers.values()}

    def _constraints(self) -> list[str]:
        """What the shapes assume of a size."""
        found = [f"{name} % 2 == 1" for name in self.dims if name in self._subscripts.odd]
        for axis in unguarded_axes(self._subscripts):
            side = self.local_size[axis]
            side = side if side.isidentifier() or side.isdecimal() else f"({side})"
            found.append(f"{self.global_size[axis]} % {side} == 0")
        return found

    def _may_be_a_size(self, parameter: Node) -> bool:
        own = self._types.of(parameter)
        return is_whole(own) and (_bytes_of(own) >= 4 or bool(_SIZE.fullmatch(parameter.name)))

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
        node = without_casts(node)
        value = getattr(self._types.declaration.get(node), "init", None) or node
        calls = (x for x in walk(value) if called_name(x) != "get_local_id")
        return any(self._axis_of(call) == axis for call in calls)

    def _factors(self, node: Node) -> list[str]:
        """The arguments whose product the node is, as in `rows * cols`. Empty for anything else."""
        declaration = self._types.declaration.get(node)
        if declaration in parameters_of(self._kernel):
            return [self._integers[node.name]] if node.name in self._integers else []
        node = getattr(declaration, "init", None) or node
        if is_binary(node, "*"):
            sides = [self._integers.get(getattr(side, "name", "")) for side in node]
            return [] if None in sides else [*filter(None, sides)]
        return []

    def _grid_lengths(self) -> list[Polynomial]:
        """For each axis, the size that its index is compared with, or one with a fitting name."""
        found: list[list[str]] = []
        tests = [x for x in find(self._kernel.body, c_ast.BinaryOp) if x.op in ("<", ">=")]
        for axis in range(self._rank):
            ends = [x.right for x in tests if self._is_an_index(x.left, axis)]
            named = [
                name
                for name in self._sizes
                if self._rank > 1 and re.fullmatch(_ALONG[axis], name, re.I)
            ]
            sizes = [
                [self._sizes[x]] for x in (*map(_first_name, ends), *named) if x in self._sizes
            ]
            products = [factors for factors in map(self._factors, ends[:1]) if factors]
            found.append(next(iter(products + sizes), []))
        # The end of a loop from 0 is a length that each work-item walks, and no axis of the grid.
        walked = [
            _first_name(loop.cond.right)
            for loop in find(self._kernel.body, c_ast.For)
            if loop.cond in tests and loop.init and printed(loop.init).endswith("= 0")
        ]
        used = {name for factors in found for name in factors}
        spare = (x for name, x in self._sizes.items() if x not in used and name not in walked)
        usual = ["n"] if self._rank == 1 else ["width", "height", "depth"]
        return [
            product_of(factors or [next(spare, None) or self._new(usual[axis])])
            for axis, factors in enumerate(found)
        ]

    def _group(self) -> list[str]:
        required = [*map(self._length, required_group(self._file.tree, self._kernel))]
        sides = required[: self._rank]
        named = [
            name for name, macro in self._macros.items() if macro.is_in_code and _GROUP.search(name)
        ]
        if not self._is_alone:
            # The other macros may be for the groups of other kernels.
            named = [name for name in named if name in re.findall(r"\w+", printed(self._kernel))]
        for axis in "xyz"[len(sides) : self._rank]:
            own = [name for name in named if name.lower().endswith(axis)]
            shared = [name for name in named if name[-1].lower() not in "xyz"]
            new = "WG" if self._rank == 1 else f"WG_{axis.upper()}"
            if own or shared:
                sides.append((own + shared)[0])
            elif self._takes_any_group():
                sides.append(self._new(new if self._is_alone else f"{self.kernel_name}_{new}"))
            else:
                # The rewrites vary it, where that is safe.
                sides.append(str(_SIDES[self._rank][0]))
        for name in sides:
            if name in self._macros or (name.isidentifier() and name not in self._file.words):
                values = default_first(self._macros.get(name, Macro()).default, _SIDES[self._rank])
                self.params[name] = Entry(values, GROUP_SIDE)
        return sides

    def _takes_any_group(self) -> bool:
        """Whether it works as a group, and no array needs a certain size or number of groups."""
        text = printed(self._kernel)
        return bool(_OF_A_GROUP.search(text)) and not _OF_ONE_GROUP_SIZE.search(text)

    def _length(self, node: Node) -> str:
        """An expression of C as one of Python."""
        value = self._types.value(node)
        return printed(node).replace("/", "//") if value is None else str(value)

    def _values(self, name: str, macro: Macro) -> Entry:
        if macro.is_a_type:
            return Entry(["float"], "A type. It must fit the buffers' dtype.")
        if _SIZE.fullmatch(name) and not re.search("tile|vec|unroll|block|group", name, re.I):
            return Entry(
                [macro.default or GRID_LENGTHS[self._rank]],
                "A size? Then keep it equal to the buffers'.",
            )
        if not macro.is_in_code:
            return Entry(macro.switch_values, "Only #if uses it.")
        return Entry(default_first(macro.default, [1, 2, 4, 8]))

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
        return f"ceil_div({self._grid[axis]}, {share})" if share else str(self._grid[axis])

    def _argument(self, parameter: Node) -> Any:
        own = self._types.of(parameter)
        name = self._integers.get(parameter.name) or self._usable(parameter.name)
        if own == Opaque("sampler_t"):
            return {"sampler": "clamp_to_edge", "filter": "nearest"}
        if parameter.name in self._sizes:
            number = self._dtype(own)[0]
            return name if number in ("int32", "uint32") else f"{number}({name})"
        if isinstance(own, Opaque) and own.name.startswith("image"):
            return self._image(name, parameter, 3 if "3d" in own.name else 2)
        if isinstance(own, Pointer | Array):
            return self._pointer(name, parameter, own)
        name, (dtype, comment) = self._usable(name, *RESERVED_NAMES), self._dtype(own)
        self.scalars[name] = Entry({"dtype": dtype, "default": _default(own)}, comment)
        return name

    def _pointer(self, name: str, parameter: Node, pointer: Pointer | Array) -> Any:
        element = pointer.to
        while isinstance(element, Array):
            element = element.to
        if "local" in pointer.qualifiers:
            return {"local": " * ".join([str(_bytes_of(element)), *self.local_size])}
        # The subscripts of a pointer to arrays count whole arrays.
        derived = self._shapes[parameter.name] if element is pointer.to else None
        chosen = derived or BufferShape([[length] for length in self._grid[::-1]])
        self._memory.append((chosen, _bytes_of(element)))
        shape, (dtype, comment) = chosen.spelt, self._dtype(element)
        if isinstance(element, Number) and element.lanes not in (1, 3):
            dtype, shape = element.dtype.name, [*shape, element.lanes]
        role = "in" if pointer.qualifiers & {"const", "constant"} else self._role(parameter)
        if role == "out" and not chosen.is_reached:
            role = "inout"
        if role != "out" and is_whole(element) and not dtype.endswith("int8"):
            comment = 'If these are indices, add fill = { high = "..." } or data = "FILE.npy".'
        if derived is None:
            self.guessed.add(name)
            comment = f"{_GUESSED_SHAPE}\n{comment}".strip()
        self.buffers[name] = Entry({"role": role, "dtype": dtype, "shape": shape}, comment)
        return name

    def _image(self, name: str, parameter: Node, rank: int) -> dict[str, str]:
        pixels = [
            _PIXEL_TYPES.get(called_name(call).partition("_image")[2])
            for call in find(self._kernel.body, c_ast.FuncCall)
            if parameter in map(self._types.declaration.get, arguments_of(call))
        ]
        qualifiers = self._types.qualifiers(parameter.type)
        shape: list[str | int] = [str(length) for length in reversed(self._grid[:rank])]
        while len(shape) < rank:
            shape.insert(0, GRID_LENGTHS[3])
        self.guessed.add(name)
        role, access = "in", "read"
        if "write_only" in qualifiers:
            role, access = "out", "write"
        elif "read_write" in qualifiers:
            role, access = "inout", "read_write"
        dtype = next(filter(None, pixels), "float32")
        table = {"role": role, "dtype": dtype, "shape": [*shape, 4]}
        self.buffers[name] = Entry(table, "The last axis has the channels: 1, 2 or 4.")
        return {"image": name, "access": access}

    def _role(self, parameter: Node) -> str:
        uses = set(self._uses(parameter))
        if uses == {"read"}:
            return "in"
        return "out" if uses == {"write"} else "inout"

    def _uses(self, parameter: Node) -> Iterator[str]:
        """How the body uses a pointer. Anything but a plain read or write could be both."""
        parents = {child: node for node in walk(self._kernel.body) for child in node}
        for node in (x for x in parents if self._types.declaration.get(x) is parameter):
            user = parents[node]
            while isinstance(self._types.of(user), Pointer) and isinstance(user, c_ast.BinaryOp):
                user = parents[user]
            called = called_name(parents[user]) if isinstance(user, c_ast.ExprList) else ""
            if "vload" in called:
                yield "read"
            elif "vstore" in called:
                yield "write"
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
            name = getattr(own, "name", "a pointer")
            return "float32", f"The kernel's type is {name}. Check this one."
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


def _bytes_of(own: Type) -> int:
    if isinstance(own, Number):
        return own.dtype.itemsize * stored_lanes(own.lanes)
    return _UNKNOWN_BYTES
