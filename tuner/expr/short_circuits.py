"""Rewrites `and`, `or`, `not` and `a if b else c` in a function as calls.

Python branches at each of them, so a few long conditions would give a trace thousands of paths.
Without this, the default config of `gemm` with stacks and transposed operands cannot be exported.
"""

import ast
import linecache
from functools import lru_cache, reduce
from types import CodeType
from typing import Any

# The rewritten code calls these: `EITHER(condition, yes, no)` and `NOT(condition)`. Each of `yes`
# and `no` is a function, or None for the value of the condition itself.
EITHER, NOT = "<either>", "<not>"
# Inside a lambda, these would mean something else.
_SCOPED = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


def rewritten(code: CodeType) -> CodeType:
    """Returns it as it is, unless it is a top-level function whose file is unchanged."""
    for original, other in _functions("".join(linecache.getlines(code.co_filename))):
        if original == code:
            return other
    return code


@lru_cache(16)
def _functions(source: str) -> list[tuple[CodeType, CodeType]]:
    try:
        trees = ast.parse(source), ast.fix_missing_locations(_Rewriter().visit(ast.parse(source)))
        before, after = (compile(tree, "", "exec", dont_inherit=True).co_consts for tree in trees)
    except (SyntaxError, ValueError):
        return []
    named = (
        [x for x in own if isinstance(x, CodeType) and x.co_name[0] != "<"]
        for own in (before, after)
    )
    return [*zip(*named, strict=True)]


def _call(name: str, condition: ast.expr, *sides: ast.expr | None) -> ast.expr:
    nothing = ast.arguments([], [], None, [], [], None, [])
    delayed = (ast.Lambda(nothing, side) if side else ast.Constant(None) for side in sides)
    return ast.Call(ast.Name(name, ast.Load()), [condition, *delayed], [])


class _Rewriter(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and any(isinstance(x, _SCOPED) for x in ast.walk(node)):
            return node
        match self.generic_visit(node):
            case ast.BoolOp(ast.And(), values):
                return reduce(lambda a, b: _call(EITHER, a, b, None), values)
            case ast.BoolOp(ast.Or(), values):
                return reduce(lambda a, b: _call(EITHER, a, None, b), values)
            case ast.IfExp(test, yes, no):
                return _call(EITHER, test, yes, no)
            case ast.UnaryOp(ast.Not(), operand):
                return _call(NOT, operand)
        return node
