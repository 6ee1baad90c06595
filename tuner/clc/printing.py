"""From a tree back to OpenCL C."""

from typing import ClassVar

from pycparser import c_ast
from pycparser.c_generator import CGenerator

from tuner.clc.tree import Node
from tuner.space.source import AS_WRITTEN, locate, origin_mark

# Stands between a printed line and the number of the line that it came from.
_FROM = "\0"


class _OpenclGenerator(CGenerator):
    precedence_map: ClassVar[dict[str, int]] = {**CGenerator.precedence_map, "...": -1}

    def __init__(self, numbers_lines: bool) -> None:
        super().__init__(reduce_parentheses=True)
        self._numbers_lines = numbers_lines

    def _make_indent(self) -> str:
        return "  " * self.indent_level

    def _numbered(self, node: Node, text: str) -> str:
        first, end, rest = text.partition("\n")
        if not (self._numbers_lines and node.coord) or _FROM in first or first.strip() == "{":
            return text
        return f"{first}{_FROM}{node.coord.line}{end}{rest}"

    def _generate_stmt(self, n: Node, add_indent: bool = False) -> str:
        return self._numbered(n, super()._generate_stmt(n, add_indent))

    def visit_FileAST(self, n: Node) -> str:
        texts = []
        for item in self._coalesce_defined_types(n.ext):
            group = item if isinstance(item, list) else [item]
            texts.append(self._numbered(group[0], super().visit_FileAST(c_ast.FileAST(group))))
        return "".join(texts)

    def visit_AttributeSpecifier(self, n: Node) -> str:
        return " ".join(map(self.visit, n.attributes))

    def visit_UnaryOp(self, n: Node) -> str:
        if n.op.isidentifier():
            return f"{n.op}({self.visit(n.expr)})"
        return super().visit_UnaryOp(n)

    def visit_Cast(self, n: Node) -> str:
        """A vector literal is a cast of a list, so `(a + b).x` needs brackets around all of it."""
        operand = self.visit(n.expr)
        if operand.startswith("(") or not self._is_simple_node(n.expr):
            operand = f"({operand})"
        return f"({self.visit(n.to_type)}){operand}"

    def visit_TernaryOp(self, n: Node) -> str:
        def part(node: Node, *bracketed: type) -> str:
            text = self._visit_expr(node)
            return f"({text})" if isinstance(node, (c_ast.Assignment, *bracketed)) else text

        return f"{part(n.cond, c_ast.TernaryOp)} ? {part(n.iftrue)} : {part(n.iffalse)}"


def printed(node: Node) -> str:
    return _OpenclGenerator(False).visit(node)


def printed_with_origins(node: Node, source: str) -> str:
    """Marks where in `source` each statement came from, so that a compiler's errors can show it."""
    lines, expected = [], None
    for line in _OpenclGenerator(True).visit(node).splitlines():
        line, _, number = line.partition(_FROM)
        if number and (found := locate(source, int(number))):
            label, _, own_number = found[0].rpartition(", line ")
            if expected != (label, int(own_number)):
                expected = (label, int(own_number))
                lines.append(origin_mark(*expected))
            # A backslash or the trigraph for it would continue the comment on the next line.
            written = found[1].strip().rstrip("\\?/ ")
            if line.strip().rstrip(";") != written.rstrip(";") and "#" not in line:
                line += AS_WRITTEN + written
        lines.append(f"{line}\n")
        expected = expected and (expected[0], expected[1] + 1)
    return "".join(lines)
