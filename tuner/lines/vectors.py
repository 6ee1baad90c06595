"""Translates statements on numbers into statements on vectors that mean the same in each lane.

OpenCL's vectors have other rules than its numbers: a true comparison is -1, small integers are not
promoted, and types do not mix. So this spells out each conversion that C would make. A line with
anything else, such as a loop, runs lane by lane instead.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.inference import Types
from tuner.clc.printing import printed
from tuner.clc.signature import Signature
from tuner.clc.tree import COMPARISONS, Node, arguments_of, called_name, deep_trees, parameters_of
from tuner.clc.types import BOOL, Dtype, Number, scalar_dtype, signed, usual_dtype
from tuner.space.c_types import c_number

# Each is an instruction or a few, and no library call that a driver could get wrong.
_SIMPLE = ("min", "max", "abs", "fabs", "copysign")


class UntranslatableError(Exception):
    pass


class _Vector(NamedTuple):
    code: str
    dtype: Dtype
    # Whether it is the result of a comparison, with -1 in its true lanes. In C it is an int.
    is_mask: bool = False


class Translator:
    """Translates the function at the end of `tree`, which has been lowered.

    `arrays` become vectors, and `scalars` are the same in all lanes. Of OpenCL's own functions,
    only the `trusted` ones are called with vectors.
    """

    @deep_trees()
    def __init__(
        self,
        tree: Node,
        arrays: Mapping[str, Dtype],
        scalars: Mapping[str, Dtype],
        lanes: int,
        trusted: Collection[Signature],
    ) -> None:
        self._types = Types(tree, {name: Number(x) for name, x in {**arrays, **scalars}.items()})
        self._scalars, self._lanes, self._trusted = scalars, lanes, trusted
        self._at_file_scope = {*tree.ext}
        # The vector form of each function that was called, after those that it calls.
        self.functions: dict[str, str] = {}
        self._started: set[Node] = set()
        # The functions of OpenCL's that it would call with vectors, if they were trusted.
        self.wanted: set[Signature] = set()
        self._conditions = 0
        self.statements = self._statements(tree.ext[-1].body.block_items or [], None)

    def _dtype(self, node: Node) -> Dtype:
        dtype = scalar_dtype(self._types.of(node))
        if dtype is None or dtype.name == "float16":
            raise UntranslatableError
        return dtype

    def _vector(self, dtype: Dtype) -> str:
        return f"{c_number(dtype)}{self._lanes}"

    # Statements. Under a condition, an assignment changes only the lanes in which that is true.

    def _statements(self, nodes: Sequence[Node], condition: _Vector | None) -> list[str]:
        return [line for node in nodes for line in self._statement(node, condition)]

    def _statement(self, node: Node, condition: _Vector | None) -> list[str]:
        match node:
            case None | c_ast.EmptyStatement() | c_ast.Typedef():
                return []
            case c_ast.Compound():
                lines = self._statements(node.block_items or [], condition)
                return ["{", *(f"    {line}" for line in lines), "}"]
            case c_ast.If():
                return self._branches(node, condition)
            case c_ast.Decl() if node.init and not isinstance(node.type, c_ast.FuncDecl):
                dtype = self._dtype(node)
                return [f"{self._vector(dtype)} {node.name} = {self._as(dtype, node.init).code};"]
            case c_ast.Assignment(op="=", lvalue=c_ast.ID()):
                old = self._expression(node.lvalue)
                new = self._as(old.dtype, node.rvalue)
                new = self._choice(condition, new, old) if condition else new
                return [f"{old.code} = {new.code};"]
        raise UntranslatableError

    def _branches(self, node: Node, outer: _Vector | None) -> list[str]:
        self._conditions += 1
        test, name = self._mask(self._expression(node.cond)), f"cltune_if{self._conditions}"
        lines = [f"const {self._vector(test.dtype)} {name} = {test.code};"]
        for side, code in ((node.iftrue, name), (node.iffalse, f"~{name}")):
            own = test._replace(code=code)
            lines += self._statement(side, self._logical("&", outer, own) if outer else own)
        return lines

    # Expressions

    def _expression(self, node: Node) -> _Vector:
        dtype = self._dtype(node)
        match node:
            case c_ast.Constant():
                return _Vector(f"({self._vector(dtype)})({printed(node)})", dtype)
            case c_ast.ID():
                return self._name(node, dtype)
            case c_ast.UnaryOp(op="!"):
                mask = self._mask(self._expression(node.expr))
                return mask._replace(code=f"(~{mask.code})")
            case c_ast.UnaryOp(op="+" | "-" | "~"):
                return _Vector(f"({node.op}{self._as(dtype, node.expr).code})", dtype)
            case c_ast.Cast():
                return self._as(dtype, node.expr)
            case c_ast.BinaryOp(op="&&" | "||"):
                left, right = self._expression(node.left), self._expression(node.right)
                return self._logical(node.op[0], left, right)
            case c_ast.BinaryOp():
                return self._binary(node, dtype)
            case c_ast.TernaryOp():
                yes, no = self._as(dtype, node.iftrue), self._as(dtype, node.iffalse)
                return self._choice(self._expression(node.cond), yes, no)
            case c_ast.FuncCall() if function := self._types.definition(node):
                return self._own_call(node, function)
            case c_ast.FuncCall():
                return self._built_in_call(node, dtype)
        raise UntranslatableError

    def _name(self, node: Node, dtype: Dtype) -> _Vector:
        name, declaration = node.name, self._types.declaration.get(node)
        if isinstance(declaration, c_ast.Enumerator):
            if (value := self._types.value(node)) is None:
                raise UntranslatableError
            name = str(value)
        elif declaration in self._at_file_scope:
            # lines.mako renames what the preamble declares.
            name = f"user_{name}"
        elif declaration or not (name in self._scalars or built_ins.constant(name)):
            return _Vector(name, dtype)
        # A vector of `true` would have -1 in its lanes.
        return _Vector(f"({self._vector(dtype)})(({c_number(dtype)}){name})", dtype)

    def _as(self, dtype: Dtype, node: Node) -> _Vector:
        return self._converted(dtype, self._expression(node))

    def _converted(self, dtype: Dtype, value: _Vector) -> _Vector:
        if dtype == BOOL and value.dtype != BOOL:
            value = self._mask(value)
        if value.is_mask:
            value = _Vector(f"(-{value.code})", value.dtype)
        if c_number(value.dtype) == c_number(dtype):
            return value._replace(dtype=dtype)
        return _Vector(f"CONVERT({value.code}, {self._vector(dtype)})", dtype)

    def _mask(self, value: _Vector, like: Dtype | None = None) -> _Vector:
        """Whether each lane is true, in integers as wide as `like`."""
        if not value.is_mask:
            code = f"({value.code} != ({self._vector(value.dtype)})(0))"
            value = _Vector(code, signed(value.dtype))
        wanted = value.dtype if like is None else signed(like)
        mask = self._converted(wanted, value._replace(is_mask=False))
        if wanted.itemsize == 8 and value.dtype != wanted:
            # Rusticl 22 loses the upper half of a mask that is widened to 64 bits.
            return self._mask(mask)
        return mask._replace(is_mask=True)

    def _choice(self, test: _Vector, yes: _Vector, no: _Vector) -> _Vector:
        return _Vector(f"({self._mask(test, yes.dtype).code} ? {yes.code} : {no.code})", yes.dtype)

    def _logical(self, op: str, left: _Vector, right: _Vector) -> _Vector:
        mask = self._mask(left)
        return mask._replace(code=f"({mask.code} {op} {self._mask(right, mask.dtype).code})")

    def _binary(self, node: Node, dtype: Dtype) -> _Vector:
        compares = node.op in COMPARISONS
        if compares:
            dtype = usual_dtype(self._dtype(node.left), self._dtype(node.right))
        code = f"({self._as(dtype, node.left).code} {node.op} {self._as(dtype, node.right).code})"
        return _Vector(code, signed(dtype), is_mask=True) if compares else _Vector(code, dtype)

    def _built_in_call(self, node: Node, result: Dtype) -> _Vector:
        name, dtypes = called_name(node), [*map(self._dtype, arguments_of(node))]
        signature = Signature.of(name, dtypes, result)
        is_lane_wise = name in (*built_ins.ON_FLOATS, *built_ins.ON_INTEGERS, *_SIMPLE)
        is_lane_wise |= name in (*built_ins.WITH_AN_INT, *built_ins.FLOAT_TESTS, "ilogb")
        if not (is_lane_wise or built_ins.CONVERSION.fullmatch(name)) or not dtypes:
            raise UntranslatableError
        given = ", ".join(x.code for x in map(self._as, dtypes, arguments_of(node)))
        if name not in _SIMPLE and not name.startswith("as_"):
            self.wanted.add(signature)
            if signature not in self._trusted:
                guarded = signature.guarded
                used = guarded if guarded and guarded in self._trusted else signature
                name, definition = used.stand_in(self._lanes)
                self.functions[name] = definition
                return _Vector(f"{name}({given})", result)
        code = f"{signature.vector_name(self._lanes)}({given})"
        if name in built_ins.FLOAT_TESTS:
            return _Vector(code, signed(dtypes[0]), is_mask=True)
        return _Vector(code, result)

    def _own_call(self, node: Node, function: Node) -> _Vector:
        """It must take numbers, and end in its one `return`."""
        name, result = f"cltune_lanes_of_{function.decl.name}", self._dtype(function)
        dtypes = [*map(self._dtype, parameters_of(function))]
        *body, last = function.body.block_items or [None]
        is_overloaded = len(self._types.functions[function.decl.name]) > 1
        if is_overloaded or len(dtypes) != len(arguments_of(node)):
            raise UntranslatableError
        if name not in self.functions:
            if function in self._started or not (isinstance(last, c_ast.Return) and last.expr):
                raise UntranslatableError
            self._started.add(function)
            lines = [*self._statements(body, None), f"return {self._as(result, last.expr).code};"]
            self.functions[name] = self._definition(name, function, lines)
        given = ", ".join(x.code for x in map(self._as, dtypes, arguments_of(node)))
        return _Vector(f"{name}({given})", result)

    def _definition(self, name: str, function: Node, lines: list[str]) -> str:
        parameters = (f"{self._vector(self._dtype(x))} {x.name}" for x in parameters_of(function))
        header = f"{self._vector(self._dtype(function))} {name}({', '.join(parameters)})"
        body = "".join(f"    {line}\n" for line in lines)
        return f"__attribute__((always_inline))\n{header}\n{{\n{body}}}\n\n"
