"""What a recorded kernel's source tells: what it does with each parameter, and its hazards."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pycparser import c_ast

from tuner.clc import types
from tuner.clc.editing import code, expression, replaced, substituted
from tuner.clc.inference import TreeTypes
from tuner.clc.printing import printed
from tuner.clc.reading import option_macros, read, without_comments
from tuner.clc.tree import (
    LOOPS,
    Node,
    SourceError,
    arguments_of,
    called_name,
    called_names,
    deep_trees,
    find,
    kernels_of,
    parameters_of,
    walk,
)
from tuner.errors import CltuneError
from tuner.rewriting.kernel import Kernel, NameSupply, ObstacleError
from tuner.rewriting.obstacles import is_analysable, use_of_the_group
from tuner.rewriting.source_file import SourceFile, read_source_file

BYTE = np.dtype(np.uint8)
_OFFSET_FUNCTIONS = ("get_global_id", "get_global_offset")


class LeftAloneError(CltuneError):
    """A kernel cannot be tuned. The message completes "It is left alone, because ..."."""


@dataclass(frozen=True)
class Parameter:
    name: str
    is_local: bool = False
    # For an integer that is passed by value, its type.
    integer: types.Dtype | None = None
    # The rest is for a buffer or an image.
    is_memory: bool = False
    is_read: bool = False
    is_written: bool = False
    # The types of the numbers in each element of a buffer. None are known for an image.
    numbers: frozenset[types.Dtype] = frozenset()


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    # Whether the result may depend on the local size.
    uses_its_group: bool
    # Whether it reads or writes memory as another kind of number than its pointer says.
    reinterprets: bool
    has_floats: bool
    has_floats_in_a_loop: bool

    @property
    def turns_floats_into_integers(self) -> bool:
        """Whether a float that is one rounding off could change an integer that it writes."""
        reads_floats = writes_integers = False
        for each in self.parameters:
            kinds = {number.kind for number in each.numbers}
            # An image, or a pointer that is cast, may hold either.
            if self.reinterprets or not kinds:
                kinds = {"f", "i"}
            reads_floats |= each.is_read and "f" in kinds
            writes_integers |= each.is_written and kinds != {"f"}
        return self.has_floats and reads_floats and writes_integers


def _kernel_in(file: SourceFile, name: str) -> Kernel:
    """Each of its arguments is a memory of its own."""
    count = len(parameters_of(file.function(name)))
    return file.kernel(name, tuple(frozenset([f"argument {at}"]) for at in range(count)))


@deep_trees()
def signature_of(
    name: str, source: str, options: tuple[str, ...], macros: tuple[str, ...]
) -> Signature:
    if found := re.search(r"\b__(LINE|FILE|COUNTER|DATE|TIME)__\b", without_comments(source)):
        raise LeftAloneError(f"its source uses {found[0]}, which would differ in a variant")
    try:
        file = read_source_file(source, options, macros, (name,))
        kernel = _kernel_in(file, name)
    except ObstacleError as obstacle:
        raise LeftAloneError(str(obstacle).rstrip(".")) from None
    if "printf" in kernel.called_by(kernel.function):
        raise LeftAloneError("it prints, and a variant would print in another order")
    if _has_state(kernel, kernel.types.with_callees(kernel.function)):
        raise LeftAloneError("its program has a global variable, which a variant would not share")
    return _signature(kernel, file.function(name))


def _signature(kernel: Kernel, as_written: Node) -> Signature:
    def nodes_of(region: Node) -> list[Node]:
        return [node for part in kernel.types.with_callees(region) for node in walk(part)]

    def has_floats(nodes: Sequence[Node]) -> bool:
        return any(types.has_floats(kernel.types.of(node)) for node in nodes)

    nodes, read_memory = nodes_of(kernel.function), _memory_read(kernel)
    # The normal form renames a parameter that the kernel changes.
    named = zip(parameters_of(as_written), kernel.parameters, strict=True)
    return Signature(
        parameters=tuple(_parameter(kernel, old.name, new, read_memory) for old, new in named),
        uses_its_group=use_of_the_group(kernel) is not None,
        reinterprets=any(_reinterprets(kernel, node) for node in nodes),
        has_floats=has_floats(nodes),
        has_floats_in_a_loop=any(has_floats(nodes_of(x)) for x in nodes if isinstance(x, LOOPS)),
    )


@deep_trees()
def all_signatures(
    source: str, options: tuple[str, ...], macros: tuple[str, ...]
) -> list[Signature]:
    """Those of all kernels in a source, also of those that a recording did not launch."""
    try:
        names = tuple(kernels_of(read(source, options, macros)))
        file = read_source_file(source, options, macros, names)
        return [_signature(_kernel_in(file, name), file.function(name)) for name in names]
    except (ObstacleError, SourceError) as error:
        raise LeftAloneError(str(error)) from None


def _has_state(kernel: Kernel, functions: Sequence[Node]) -> bool:
    statics = (x for each in functions for x in find(each.body, c_ast.Decl) if x.storage)
    outside = (x for x in kernel.file_scope if isinstance(x, c_ast.Decl))
    return any(
        each.name
        and not isinstance(each.type, c_ast.FuncDecl)
        and not {"constant", "const"} & kernel.types.qualifiers(each.type)
        for each in (*outside, *statics)
    )


def _memory_read(kernel: Kernel) -> set[str]:
    """All memory that it uses, but for that which it only stores into."""
    body = kernel.function.body
    stores = {each.lvalue for each in find(body, c_ast.Assignment) if each.op == "="}
    stores |= {x for x in walk(body) if called_name(x).startswith(("vstore", "write_image"))}
    return {name for node in walk(body) if node not in stores for name in kernel.memory_at(node)}


def _parameter(kernel: Kernel, name: str, node: Node, read_memory: set[str]) -> Parameter:
    c_type, words = kernel.types.of(node), kernel.types.qualifiers(node.type)
    if isinstance(c_type, types.Pointer | types.Array):
        words = c_type.qualifiers
    if "local" in words:
        return Parameter(name, is_local=True)
    if not kernel.is_address(node):
        return Parameter(name, integer=kernel.dtype(node) if types.is_whole(c_type) else None)
    memory = kernel.buffers[node.name]
    is_read, is_written = bool(memory & read_memory), bool(memory & kernel.all_written)
    if isinstance(c_type, types.Opaque):
        is_read, is_written = "write_only" not in words, bool({"write_only", "read_write"} & words)
    elif not is_analysable(kernel):
        is_read, is_written = True, is_written or not {"const", "constant"} & words
    numbers = _numbers_in(c_type.to) if isinstance(c_type, types.Pointer | types.Array) else ()
    return Parameter(
        name, is_memory=True, is_read=is_read, is_written=is_written, numbers=frozenset(numbers)
    )


def _numbers_in(c_type: types.Type) -> Iterator[types.Dtype]:
    if isinstance(c_type, types.Array):
        yield from _numbers_in(c_type.to)
    elif isinstance(c_type, types.Struct):
        for each in c_type.fields.values():
            yield from _numbers_in(each)
    elif isinstance(c_type, types.Number) and c_type.dtype != types.BOOL:
        yield c_type.dtype
    else:
        yield BYTE


def _reinterprets(kernel: Kernel, node: Node) -> bool:
    if called_name(node).startswith("as_"):
        return True
    if not isinstance(node, c_ast.Cast):
        return False
    new, old = kernel.types.of(node), kernel.types.of(node.expr)
    if not (isinstance(new, types.Pointer) and isinstance(old, types.Pointer)):
        return False
    return {*_numbers_in(new.to)} != {*_numbers_in(old.to)}


@deep_trees()
def with_offset_arguments(
    name: str, rank: int, source: str, options: tuple[str, ...], macros: tuple[str, ...]
) -> str:
    """The source with a kernel that takes its global offset as ints, after its own arguments.

    So it runs with no offset, which is what the rewrites need.
    """
    try:
        tree = read(source, options, macros)
    except SourceError as error:
        raise LeftAloneError(f"cltune cannot read it. {error.place}: {error.cause}") from None
    function, tree_types = kernels_of(tree)[name], TreeTypes(tree)
    helpers = tree_types.with_callees(function)[1:]
    if any(called_names(helper) & {*_OFFSET_FUNCTIONS} for helper in helpers):
        raise LeftAloneError("it has a global offset, and a helper function asks for its id")
    supply = NameSupply(x.name for x in find(tree, c_ast.Decl, c_ast.Typedef, c_ast.Enumerator))
    offsets = [supply.new(f"offset_{letter}") for letter in "xyz"[:rank]]

    def shifted(node: Node) -> Node | None:
        if called_name(node) not in _OFFSET_FUNCTIONS:
            return None
        axis = tree_types.value(arguments_of(node)[0])
        if axis is None:
            raise LeftAloneError("it has a global offset, and the axis of an id is no constant")
        if not 0 <= axis < rank:
            return node
        if called_name(node) == "get_global_offset":
            return expression(f"(size_t){offsets[axis]}")
        return expression(f"get_global_id({axis}) + {offsets[axis]}")

    added = code("".join(f"const int {offset};" for offset in offsets))
    signature = replaced(function.decl.type, args=c_ast.ParamList(parameters_of(function) + added))
    changed = replaced(
        function,
        decl=replaced(function.decl, type=signature),
        body=substituted(function.body, shifted),
    )
    # Its prototype would no longer fit.
    items = [changed if x is function else x for x in tree.ext if getattr(x, "name", "") != name]
    expanded = "".join(f"#undef {each.partition('(')[0]}\n" for each in option_macros(options))
    return expanded + printed(c_ast.FileAST(items))
