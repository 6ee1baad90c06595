"""Comments and hints to unroll, which travel through the rewrites as pragmas in a tree."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence

from pycparser import c_ast

from tuner.clc.editing import block, replaced, with_children, with_statements
from tuner.clc.printing import printed
from tuner.clc.reading import COMMENT
from tuner.clc.tree import LOOPS, Node, line_number, statements_of, walk
from tuner.space.source import ORIGIN

_HINT = re.compile(r"\s*(no)?unroll\b")


def comment(text: str) -> Node:
    return c_ast.Pragma(f"// {text}")


def is_comment(node: Node) -> bool:
    return isinstance(node, c_ast.Pragma) and str(node.string).startswith("//")


def is_hint(node: Node) -> bool:
    return isinstance(node, c_ast.Pragma) and bool(_HINT.match(str(node.string)))


def without_pragmas(statements: Iterable[Node]) -> list[Node]:
    return [each for each in statements if not isinstance(each, c_ast.Pragma)]


def uncommented(statements: list[Node]) -> list[Node]:
    return with_statements(statements, lambda node: [] if is_comment(node) else None)


def as_remainder(statements: list[Node]) -> list[Node]:
    """A second copy of some code, which seldom runs. Unrolling it can take PoCL a minute."""
    return with_statements(statements, lambda node: [] if isinstance(node, c_ast.Pragma) else None)


def _comments(source: str) -> Iterator[tuple[int, str]]:
    """The number and the text of each line of a comment."""
    line, position = 1, 0
    for found in COMMENT.finditer(source):
        line += source.count("\n", position, found.start())
        position = found.start()
        if found["literal"] or ORIGIN.fullmatch(found[0]):
            continue
        for offset, text in enumerate(found[0].removesuffix("*/").split("\n")):
            # A backslash, or the trigraph for it, would continue the comment on the next line.
            if text := " ".join(text.split()).lstrip("/* ").rstrip("\\/ "):
                yield line + offset, text


def with_comments(items: Sequence[Node], used: Collection[Node], source: str) -> list[Node]:
    """The used items of a file. Each comment stands before what follows it or shares its line."""
    waiting = deque(_comments(source))

    def up_to(line: int) -> list[Node]:
        taken = []
        while waiting and waiting[0][0] <= line:
            taken.append(comment(waiting.popleft()[1]))
        return taken

    def visit(node: Node) -> Node:
        if isinstance(node, (c_ast.If, *LOOPS)):
            # A comment can only stand in a block.
            for part in ("iftrue", "iffalse", "stmt"):
                if (body := getattr(node, part, None)) and not isinstance(body, c_ast.Compound):
                    node = replaced(node, **{part: block([body])})
        if not isinstance(node, c_ast.Compound):
            return with_children(node, visit)
        statements = []
        for each in statements_of(node):
            statements += up_to(line_number(each))
            statements.append(visit(each))
        return replaced(node, block_items=statements)

    result = []
    for item in items:
        before = up_to(line_number(item))
        if item in used:
            result += [*before, visit(item)]
        up_to(max((each.coord.line for each in walk(item) if each.coord), default=0))
    return result


def with_hints_outside(node: Node) -> Node:
    """Puts each hint to unroll back in front of its loop."""
    if not isinstance(node, c_ast.Compound):
        return with_children(node, with_hints_outside)
    statements = []
    for each in statements_of(node):
        if isinstance(each, LOOPS):
            statements += [*filter(is_hint, statements_of(each.stmt))][:1]
        if not is_hint(each):
            statements.append(with_hints_outside(each))
    return block(statements)


def as_text(items: Sequence[Node]) -> str:
    """Prints a block, or items of a file, with the comments as comments again."""
    is_a_block = isinstance(items[0], c_ast.Compound)
    text = printed(items[0] if is_a_block else c_ast.FileAST([*items]))
    text = re.sub(r"(?m)^( *)#pragma //", r"\1//", text)
    # The printer leaves an empty line after each block.
    return re.sub(r"\n\n+(?= *(\}|else\b))", "\n", text)
