"""Vectors across merged work-items. Lines and plain kernels both get theirs from here.

It is merging, with a vector in place of the copies of a number. Where neighbours diverge, all lanes
run together, and a mask says in which of them an assignment, a load or a store takes effect.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile

from pycparser import c_ast

from tuner.clc.editing import (
    assignable,
    block,
    call,
    cast,
    code,
    joined,
    new_value,
    plus,
    renamed,
    replaced,
    substituted,
)
from tuner.clc.pragmas import as_text, with_hints_outside
from tuner.clc.tree import (
    Node,
    arguments_of,
    called_name,
    certain_parts,
    declared,
    escaping_jumps,
    is_simple,
    operands,
    parameters_of,
    statements_of,
    target_of,
    terms,
    variables,
    walk,
)
from tuner.clc.types import BOOL, INT, Array, Dtype, Number
from tuner.rewriting.control_flow import last_statements
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.merging import ONE_BY_ONE, Merger
from tuner.rewriting.normal_form import as_a_kernel
from tuner.rewriting.strides import Stride
from tuner.rewriting.vector_expressions import (
    Mask,
    UntranslatableError,
    VectorExpressions,
    lane_dtype,
)
from tuner.rewriting.vector_values import Lanes, Vector


def vectorised(kernel: Kernel, item_id: str, lanes: Lanes) -> Kernel:
    """`item_id` is the variable with a work-item's id. The lanes are it and those that follow."""
    vectoriser = Vectoriser(kernel, {item_id: 1}, lanes, kernel.body)
    return kernel.with_body(vectoriser.statements(kernel.body))


class Vectoriser(Merger):
    """A seed whose stride is None is a vector already."""

    def __init__(
        self,
        kernel: Kernel,
        seeds: Mapping[str, Stride],
        lanes: Lanes,
        region: list[Node],
        mask: Mask | None = None,
    ) -> None:
        super().__init__(kernel, seeds, lanes.count, region)
        self._lanes, self._mask = lanes, mask
        # The mask of the innermost divergent loop, which a `break` changes.
        self._running: Mask | None = None
        self._breaks: set[Node] = set()
        # A variable has no value to keep in the lanes outside the mask of its declaration.
        self._declared_under: dict[str, Mask | None] = {}
        varying = {name for name, stride in self._strides.of_variable.items() if stride is None}
        self._vectors = {name for name in varying if name in seeds or self._can_be_vector(name)}
        self._values = VectorExpressions(
            kernel, self._strides, lanes, self._vectors, self._for_one, self._own_call, before=[]
        )

    def _can_be_vector(self, name: str) -> bool:
        kernel = self._kernel
        declaration = kernel.declarations.get(name)
        if declaration is None or name in kernel.escaped:
            return False
        dtype = self._element_dtype(declaration)
        if isinstance(declaration.init, c_ast.Constant) and declaration.init.type == "string":
            return False
        if isinstance(declaration.init, c_ast.InitList):
            is_flat = not isinstance(declaration.type.type, c_ast.ArrayDecl)
            kinds = (c_ast.InitList, c_ast.NamedInitializer)
            if not (is_flat and isinstance(declaration.type, c_ast.ArrayDecl)):
                return False
            if any(isinstance(each, kinds) for each in declaration.init.exprs):
                return False
        if dtype == BOOL:
            # A lane does not turn each value that it gets into 0 or 1.
            changes = (x for x in walk(kernel.function.body) if target_of(x) and x.op != "=")
            return all(kernel.variable_of(target_of(each)) != name for each in changes)
        return dtype is not None and dtype.name != "float16"

    def _element_dtype(self, declaration: Node) -> Dtype | None:
        c_type = self._kernel.types.of(declaration)
        if isinstance(c_type, Array) and not isinstance(declaration.type, c_ast.ArrayDecl):
            return None
        node = declaration.type
        while isinstance(node, c_ast.ArrayDecl):
            node = node.type
        return self._kernel.dtype(node)

    def _is_replicated(self, node: Node) -> bool:
        """A variable that has a stride is kept for the first lane alone."""
        target = target_of(node)
        if isinstance(node, c_ast.Decl) or isinstance(target, c_ast.ID):
            name = (target or node).name
            if self._strides.of_variable.get(name):
                return False
        return super()._is_replicated(node)

    def statements(self, nodes: list[Node]) -> list[Node]:
        result: list[Node] = []
        at = 0
        while at < len(nodes):
            if not (at and is_simple(nodes[at - 1])):
                self._values.sure_loads = _sure_loads(self._kernel, nodes[at:])
            stores = [] if self._mask else self._values.interleaved_stores(nodes, at)
            if stores:
                store = self._values.store_interleaved(stores)
                result += [*self._taken(), store]
            else:
                result += self._statement(nodes[at])
            at += len(stores) or 1
        return result

    def _statement(self, node: Node) -> list[Node]:
        if node in self._breaks and self._running and self._mask:
            return code(f"{self._running.name} &= ~{self._mask.name};")
        return super()._statement(node)

    def _way_out(self, node: Node) -> list[Node]:
        return [node]

    def _agreement(self, test: Node) -> list[Node]:
        lanes = self._lanes
        varying = [each for each in terms("&&", test) if self._strides.varies(each)]
        if all(map(self._strides.is_monotone, varying)) and not self._kernel.may_fault(test):
            # Then the first and the last lane speak for all.
            ends = (
                [self._for_one(each, lane) for lane in (0, lanes.count - 1)] for each in varying
            )
            differs = joined("||", (c_ast.BinaryOp("!=", *pair) for pair in ends))
            return code(f"if ($differs) {{ goto {ONE_BY_ONE}; }}", differs=differs)
        mask = self._values.narrowed(None, self._values.of(test, None), "test").vector
        text = f"if ($any && !$all) {{ goto {ONE_BY_ONE}; }}"
        return [*self._taken(), *code(text, any=lanes.in_any(mask), all=lanes.in_all(mask))]

    def _taken(self) -> list[Node]:
        before, self._values.before = self._values.before, []
        return before

    # Simple statements

    def _simple(self, node: Node) -> list[Node]:
        if isinstance(node, c_ast.Decl):
            return self._declaration(node)
        try:
            new = self._assignment(node)
            return [*self._taken(), *new]
        except UntranslatableError:
            self._taken()
            return self._one_by_one(node)

    def _declaration(self, node: Node) -> list[Node]:
        name, value, kernel = node.name, node.init, self._kernel
        self._declared_under[name] = self._mask
        is_risky = value is not None and (kernel.may_fault(value) or not kernel.is_pure(value))
        if name not in self._vectors:
            if not (self._mask and is_risky):
                return self._for_each(node)
            return [*self._for_each(assignable(node)), *self._assigned_one_by_one(node)]
        dtype = self._element_dtype(node)
        assert dtype is not None
        empty = _as_vectors(node, self._lanes.type_name(dtype))
        if value is None:
            return [empty]
        try:
            if not kernel.is_pure(value):
                raise UntranslatableError
            parts = value.exprs if isinstance(value, c_ast.InitList) else [value]
            vectors = [self._values.as_type(dtype, each, self._mask).node for each in parts]
            init = c_ast.InitList(vectors) if isinstance(value, c_ast.InitList) else vectors[0]
            return [*self._taken(), replaced(empty, init=init)]
        except UntranslatableError:
            self._taken()
            return [empty, *self._assigned_one_by_one(node)]

    def _assigned_one_by_one(self, declaration: Node) -> list[Node]:
        name, value = declaration.name, declaration.init
        if not isinstance(value, c_ast.InitList):
            assignment = c_ast.Assignment("=", c_ast.ID(name), value)
            return self._one_by_one(assignment)
        # A list is no value, so each lane fills a variable of its own and copies that.
        c_type = self._kernel.types.of(declaration)
        if isinstance(c_type, Array) and (isinstance(c_type.to, Array) or c_type.length is None):
            raise UntranslatableError
        filled = self._kernel.names.new(f"{name}_listed")
        parts = [""]
        if isinstance(c_type, Array):
            parts = [f"[{at}]" for at in range(c_type.length or 0)]
        copies = code("".join(f"{name}{part} = {filled}{part};" for part in parts))
        return self._one_by_one(block([renamed(declaration, filled), *copies]))

    def _assignment(self, node: Node) -> list[Node]:
        target, kernel, values = target_of(node), self._kernel, self._values
        if target is None or not all(map(kernel.is_pure, operands(node))):
            raise UntranslatableError
        dtype = lane_dtype(kernel, target)
        if dtype is None or not (values.is_vector(target) or kernel.is_access(target)):
            raise UntranslatableError
        value = values.as_type(dtype, new_value(node), self._mask)
        if not values.is_vector(target):
            return values.store(target, value, self._mask)
        name = kernel.variable_of(target) or ""
        if self._mask and self._declared_under.get(name) != self._mask:
            value = self._lanes.choice(self._mask.vector, value, Vector(target, dtype))
        return [c_ast.Assignment("=", target, value.node)]

    # Lane by lane

    def _one_by_one(self, node: Node) -> list[Node]:
        if escaping_jumps(node):
            raise UntranslatableError
        copies = super()._one_by_one(node)
        if (mask := self._mask) is None:
            return copies
        return [c_ast.If(mask.lane(at), block([copy]), None) for at, copy in enumerate(copies)]

    def _for_one(self, node: Node, item: int) -> Node:
        inner = set() if isinstance(node, c_ast.Decl) else declared(node)

        def in_its_lane(each: Node) -> Node | None:
            if getattr(each, "op", "") == "=" and self._kernel.dtype(each.lvalue) == BOOL:
                target, value = (substituted(x, in_its_lane) for x in (each.lvalue, each.rvalue))
                return replaced(each, lvalue=target, rvalue=cast("bool", value))
            root, subscripts = each, list[Node]()
            while isinstance(root, c_ast.ArrayRef):
                root, subscripts = root.name, [root.subscript, *subscripts]
            if not isinstance(root, c_ast.ID) or root.name in inner:
                return None
            if root.name not in self._vectors:
                return None if subscripts else self._variable(root.name, item)
            for subscript in subscripts:
                root = c_ast.ArrayRef(root, substituted(subscript, in_its_lane))
            return c_ast.StructRef(root, ".", c_ast.ID(f"s{item:x}"))

        node = substituted(node, in_its_lane)
        return renamed(node, self._copy(node.name, item)) if isinstance(node, c_ast.Decl) else node

    def _variable(self, name: str, item: int) -> Node:
        stride = self._strides.of_variable.get(name, 0)
        if stride is None:
            return super()._variable(name, item)
        return plus(c_ast.ID(name), item * stride)

    # Divergence

    @contextmanager
    def _under(self, mask: Mask | None) -> Iterator[None]:
        outer, self._mask = self._mask, mask
        try:
            yield
        finally:
            self._mask = outer

    def _divergent(self, node: Node) -> list[Node]:
        try:
            if isinstance(node, c_ast.Switch | c_ast.DoWhile):
                raise UntranslatableError
            if node.cond is not None and not self._kernel.is_pure(node.cond):
                raise UntranslatableError
            return self._branches(node) if isinstance(node, c_ast.If) else self._masked_loop(node)
        except UntranslatableError:
            self._taken()
            return self._one_by_one(node)

    def _branches(self, node: Node) -> list[Node]:
        values, lanes = self._values, self._lanes
        test = values.of(node.cond, self._mask)
        masks = [values.narrowed(self._mask, test)]
        if node.iffalse:
            masks.append(values.narrowed(self._mask, lanes.negated(masks[0].vector), "otherwise"))
        result = self._taken()
        for mask, branch in zip(masks, (node.iftrue, node.iffalse), strict=False):
            # Uniform code in a branch runs if any lane takes that branch.
            is_risky = self._kernel.may_fault(branch)
            with self._under(mask._replace(may_be_empty=not is_risky)):
                body = block(self.statements(statements_of(branch)))
            result.append(c_ast.If(lanes.in_any(mask.vector), body, None) if is_risky else body)
        return result

    def _masked_loop(self, loop: Node) -> list[Node]:
        """It runs until the last lane has left. A `break` must be the last thing in the body."""
        lanes, body = self._lanes, statements_of(loop.stmt)
        breaks = {x for x in last_statements(body) if isinstance(x, c_ast.Break)}
        if {*escaping_jumps(loop.stmt)} != breaks:
            raise UntranslatableError
        first = self.statements(statements_of(getattr(loop, "init", None)))
        running = Mask(self._kernel.names.new("running"), may_be_empty=False)
        start = self._mask.vector if self._mask else lanes.constant(-1, INT)
        first += code(f"{lanes.type_name(INT)} {running.name} = $start;", start=start.node)
        leave = code("if (!$any) { break; }", any=lanes.in_any(running.vector))
        outer, self._running = self._running, running
        self._breaks |= breaks
        try:
            with self._under(running):
                inner = []
                if loop.cond is not None:
                    test = lanes.mask(self._values.of(loop.cond, running), INT)
                    inner += [*self._taken(), *code(f"{running.name} &= $test;", test=test.node)]
                    inner += leave
                inner += self.statements(body)
                if breaks:
                    inner += leave
                inner += self.statements(statements_of(getattr(loop, "next", None)))
        finally:
            self._running = outer
        return [block([*first, c_ast.For(None, None, None, block(inner))])]

    # The source's own functions

    def _own_call(self, node: Node, mask: Mask | None) -> Vector:
        """Calls a copy of the function that takes a vector for each argument that varies."""
        kernel, lanes = self._kernel, self._lanes
        function, result = kernel.types.definition(node), lane_dtype(kernel, node)
        is_overloaded = len(kernel.types.functions[called_name(node)]) > 1
        if function is None or result is None or is_overloaded:
            raise UntranslatableError
        if len(parameters_of(function)) != len(arguments_of(node)):
            raise UntranslatableError
        given, varying = [], {}
        pairs = zip(parameters_of(function), arguments_of(node), strict=True)
        for at, (parameter, argument) in enumerate(pairs):
            is_risky = mask is not None and kernel.may_fault(argument)
            if not (self._strides.varies(argument) or is_risky):
                given.append(argument)
            elif (dtype := lane_dtype(kernel, parameter)) is None:
                raise UntranslatableError
            else:
                varying[at] = dtype
                given.append(self._values.as_type(dtype, argument, mask).node)
        is_masked = mask is not None and kernel.may_fault(function.body)
        kind = "masked_lanes" if is_masked else "lanes"
        positions = "".join(f"_{at}" for at in varying)
        name = f"cltune_{lanes.count}_{kind}{positions}_of_{called_name(node)}"
        if name not in lanes.functions:
            lanes.functions[name] = _on_vectors(kernel, function, name, varying, is_masked, lanes)
        if mask and is_masked:
            given.append(mask.vector.node)
        return Vector(call(name, *given), result)


def _sure_loads(kernel: Kernel, statements: list[Node]) -> list[Node]:
    """The loads up to the first branch or loop, where an address means the same in each."""
    found = []
    for statement in takewhile(is_simple, statements):
        value = getattr(statement, "init", None) or getattr(statement, "rvalue", None)
        parts = certain_parts(value) if value else ()
        for load in (each for each in parts if isinstance(each, c_ast.ArrayRef)):
            if {*variables(load)} & kernel.declarations.keys() <= kernel.definitions.keys():
                found.append(load)
    return found


def _on_vectors(
    caller: Kernel,
    function: Node,
    name: str,
    varying: Mapping[int, Dtype],
    is_masked: bool,
    lanes: Lanes,
) -> str:
    """The code of a function for vectors. `varying` has the arguments that become vectors."""
    if caller.types.is_recursive(function):
        raise UntranslatableError
    result = caller.names.new("result")
    callee = as_a_kernel(function, caller, result)
    parameters = callee.parameters
    for at, dtype in varying.items():
        parameters[at] = _as_vectors(parameters[at], lanes.type_name(dtype))
    mask = Mask(caller.names.new("active"), may_be_empty=False) if is_masked else None
    seeds = dict.fromkeys([result, *(parameters[at].name for at in varying)])
    body = Vectoriser(callee, seeds, lanes, callee.body, mask).statements(callee.body)
    returned = caller.types.of(function)
    assert isinstance(returned, Number)
    if mask:
        parameters += code(f"const {lanes.type_name(INT)} {mask.name};")
        zero = lanes.constant(0, returned.dtype).node
        body[:0] = code("if (!$any) { return $zero; }", any=lanes.in_any(mask.vector), zero=zero)
    listed = ", ".join(as_text([each]).strip(";\n") for each in parameters)
    text = as_text([with_hints_outside(block([*body, *code(f"return {result};")]))])
    header = f"{lanes.type_name(returned.dtype)} {name}({listed})"
    return f"__attribute__((always_inline))\n{header}\n{text}\n"


def _as_vectors(declaration: Node, type_name: str) -> Node:
    """The declaration of a number, or of an array of numbers, with vectors and no value."""

    def changed(node: Node) -> Node:
        if isinstance(node, c_ast.ArrayDecl):
            return replaced(node, type=changed(node.type))
        return replaced(node, quals=[], type=c_ast.IdentifierType([type_name]))

    return replaced(declaration, quals=[], type=changed(declaration.type), init=None)
