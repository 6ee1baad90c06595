"""Local memory for read-only data that the work-items of a group share in a loop.

Work-items that would load the same values take turns: each loads some iterations of a tile, by its
own expression for the address. So the group loads just what it loaded before, and each value once.
The loop must run the same for the whole group, and make the load in every iteration.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

from pycparser import c_ast

from tuner.clc.editing import (
    block,
    code,
    expression,
    replaced,
    substituted,
    with_bodies,
    with_values,
)
from tuner.clc.printing import printed
from tuner.clc.tree import (
    LOOPS,
    Node,
    called_name,
    certain_parts,
    declared,
    find,
    is_simple,
    variables,
)
from tuner.clc.types import Number
from tuner.rewriting.grid import GridAxis
from tuner.rewriting.kernel import Kernel, ObstacleError
from tuner.rewriting.loops import CountedLoop, counted
from tuner.rewriting.strides import Strides, is_way_out
from tuner.space.c_types import stored_lanes

# All devices have 32 KiB. Some use a little of it themselves.
_MOST_BYTES = 31 * 1024
# A GPU reads this many bytes of local memory in one instruction.
_WIDEST = 16


@dataclass
class _Tile:
    """Loads that the same work-items share. Several small ones go into one vector."""

    element: Number
    # The axes along which the address differs, and those along which it is the same.
    varying: list[GridAxis]
    shared: list[GridAxis]
    loads: list[Node] = field(default_factory=list)
    name: str = ""

    @property
    def type(self) -> Number:
        return Number(self.element.dtype, self.element.lanes * len(self.loads))

    @property
    def has_room(self) -> bool:
        most = min(4, _WIDEST // self.element.dtype.itemsize)
        return self.element.lanes == 1 and len(self.loads) < most

    @property
    def width(self) -> int:
        """A row has one spare element, so that a column does not fall into one bank."""
        return _size(self.varying) + 1 if self.varying else 1

    @property
    def row_bytes(self) -> int:
        return self.width * self.element.dtype.itemsize * stored_lanes(self.type.lanes)


def _size(axes: Sequence[GridAxis]) -> int:
    return prod(axis.group or 1 for axis in axes)


def _number_among(axes: Sequence[GridAxis]) -> str:
    """A work-item's number among those that differ along these axes."""
    parts = []
    for at, axis in enumerate(axes):
        factor = f" * {_size(axes[:at])}" if at else ""
        parts.append(f"(int)get_local_id({axis.number}){factor}")
    return " + ".join(parts) or "0"


def with_local_tiles(kernel: Kernel, axes: Sequence[GridAxis], depth: int) -> Kernel:
    """A tile has `depth` iterations, or as many as fit. Raises if no loop can have one."""
    return _Staging(kernel, [axis for axis in axes if axis.group != 1], depth).result()


class _Staging:
    def __init__(self, kernel: Kernel, axes: Sequence[GridAxis], depth: int) -> None:
        self._kernel, self._axes, self._depth = kernel, axes, depth
        self._along = {axis: Strides(kernel, {axis.first: None}) for axis in axes}
        self._arrays: list[Node] = []
        self._bytes_left = _MOST_BYTES
        self._obstacles: list[ObstacleError] = []

    def result(self) -> Kernel:
        body = self._statements(self._kernel.body)
        if not self._arrays:
            none = ObstacleError("no loop reads, in each iteration, data that a group shares")
            raise next(iter(self._obstacles), none)
        return self._kernel.with_body(body).with_outermost(self._arrays)

    def _statements(self, statements: list[Node]) -> list[Node]:
        return [*map(self._statement, statements)]

    def _statement(self, node: Node) -> Node:
        if not isinstance(node, (c_ast.If, c_ast.Compound, *LOOPS)) or is_way_out(node):
            return node
        if any(node in strides.divergent for strides in self._along.values()):
            if loops := find(node, *LOOPS):
                self._obstacles.append(ObstacleError("the loop differs within a group", loops[0]))
            return node
        if isinstance(node, LOOPS):
            try:
                if tiled := self._tiled(counted(self._kernel, node)):
                    return tiled
            except ObstacleError as obstacle:
                self._obstacles.append(obstacle)
        return with_bodies(node, self._statements)

    def _shared_loads(self, loop: CountedLoop) -> Iterator[tuple[Node, Node]]:
        """Each load, with the same load written in terms of the counter."""
        kernel, taken = self._kernel, set[Node]()
        for part in (x for each in loop.body if is_simple(each) for x in certain_parts(each)):
            if part in taken or not kernel.is_access(part) or called_name(part):
                continue
            c_type, written = kernel.types.of(part), kernel.expanded(part, declared(loop.node.stmt))
            is_plain = isinstance(c_type, Number) and c_type.dtype.name not in ("bool", "float16")
            may_change = kernel.memory_used(written) & kernel.all_written
            is_read_only = kernel.memory_of(part) and not may_change
            if not (is_plain and is_read_only and loop.counter in variables(written)):
                continue
            is_shared = not all(strides.varies(part) for strides in self._along.values())
            if is_shared and kernel.is_invariant(written, loop.node, but_for=[loop.counter]):
                taken.update(certain_parts(part))
                yield part, written

    def _tiled(self, loop: CountedLoop) -> Node | None:
        kernel, counter = self._kernel, loop.counter
        if any(x.of_variable.get(counter, 0) != 0 for x in self._along.values()):
            return None
        tiles: list[_Tile] = []
        # For each load's text, and for each load: its tile and its lane there.
        by_text: dict[str, tuple[_Tile, int]] = {}
        places: dict[Node, tuple[_Tile, int]] = {}
        for load, written in self._shared_loads(loop):
            if (text := printed(written)) not in by_text:
                tile = self._tile_for(load, tiles)
                by_text[text] = tile, len(tile.loads)
                tile.loads.append(written)
            places[load] = by_text[text]
        depth, row_bytes = self._depth, sum(tile.row_bytes for tile in tiles)
        while depth * row_bytes > self._bytes_left:
            depth //= 2
        if not tiles or depth < 2:
            return None
        self._bytes_left -= depth * row_bytes

        row, start = kernel.names.new("tile_row"), kernel.names.new(f"{counter}_tile")
        filling, reading, values = [], [], {}
        for tile in tiles:
            memory = kernel.name_of(min(kernel.memory_of(tile.loads[0])))
            tile.name = kernel.names.new(f"{memory}_tile")
            self._arrays += code(f"__local {tile.type} {tile.name}[{depth}][{tile.width}];")
            filling += self._filling(tile, counter, row, depth)
            values[tile.name] = kernel.names.new(f"{memory}_tiled")
            element = f"{tile.name}[{row}][{_number_among(tile.varying)}]"
            reading += code(f"const {tile.type} {values[tile.name]} = {element};")

        def from_a_tile(node: Node) -> Node | None:
            if node not in places:
                return None
            tile, lane = places[node]
            return expression(values[tile.name] + (f".s{lane}" if len(tile.loads) > 1 else ""))

        body = [substituted(each, from_a_tile) for each in loop.body]
        steps = code(
            "$filling; barrier(CLK_LOCAL_MEM_FENCE);"
            f"const {kernel.types.of(loop.declaration)} {start} = {counter};"
            f"for (int {row} = 0; {row} < {depth}; {row}++) {{ $counter; $reading; $body; }}"
            "barrier(CLK_LOCAL_MEM_FENCE);",
            filling=filling,
            counter=replaced(loop.declaration, init=expression(f"{start} + {row}")),
            reading=reading,
            body=body,
        )
        return block(loop.in_steps(kernel, depth, steps))

    def _tile_for(self, load: Node, tiles: list[_Tile]) -> _Tile:
        element = self._kernel.types.of(load)
        assert isinstance(element, Number)
        varying = [axis for axis in self._axes if self._along[axis].varies(load)]
        for tile in tiles:
            if (tile.element, tile.varying) == (element, varying) and tile.has_room:
                return tile
        tiles.append(_Tile(element, varying, [axis for axis in self._axes if axis not in varying]))
        return tiles[-1]

    def _filling(self, tile: _Tile, counter: str, row: str, depth: int) -> list[Node]:
        c_type = self._kernel.types.of(self._kernel.declarations[counter])
        later = {counter: expression(f"({c_type})({counter} + {row})")}
        loads = [with_values(load, later) for load in tile.loads]
        value = expression(f"({tile.type})$loads", loads=c_ast.ExprList(loads))
        store = code(f"{tile.name}[{row}][{_number_among(tile.varying)}] = $value;", value=value)
        sharers, turn = _size(tile.shared), self._kernel.names.new("turn")
        if depth % sharers:
            store = code(f"if ({row} < {depth}) {{ $store; }}", store=store)
        return code(
            f"for (int {turn} = 0; {turn} < {depth}; {turn} += {sharers}) {{"
            f"    const int {row} = {turn} + {_number_among(tile.shared)}; $store; }}",
            store=store,
        )
