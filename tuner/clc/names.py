"""Finds the declaration that each name in a tree refers to."""

from collections import ChainMap

from pycparser import c_ast

from tuner.clc.tree import Node, called_name, parameters_of


class Names:
    def __init__(self, tree: Node) -> None:
        # For a variable, a function, an enum's value, a typedef's name or a struct's tag.
        self.declaration: dict[Node, Node] = {}
        # The variables and types that the tree uses and does not declare, in order.
        self.undeclared: list[Node] = []
        # A name has several if it is overloaded.
        self.functions: dict[str, list[Node]] = {}
        # The value before each of an enum's values, or None for the first.
        self.previous: dict[Node, Node | None] = {}
        self._scope: ChainMap[str, Node] = ChainMap()
        self._visit(tree)
        self.at_file_scope = self._scope.maps[0]

    def _visit(self, node: Node) -> None:
        match node:
            case c_ast.ID():
                self._use(node, node.name)
            case c_ast.IdentifierType():
                self._use(node, node.names[-1])
            case c_ast.FuncCall() if called_name(node):
                self._visit_all([node.args])
            case c_ast.StructRef():
                self._visit(node.name)
            case c_ast.NamedInitializer():
                self._visit(node.expr)
            case c_ast.Decl() | c_ast.Typedef():
                self._visit(node.type)
                self._scope[node.name or ""] = node
                self._visit_all([getattr(node, "init", None)])
            case c_ast.Struct() | c_ast.Union():
                self._visit_struct(node)
            case c_ast.EnumeratorList():
                values = [each for each in node if isinstance(each, c_ast.Enumerator)]
                for before, value in zip([None, *values], values, strict=False):
                    self._visit_all([value.value])
                    self._scope[value.name], self.previous[value] = value, before
            case c_ast.FuncDef():
                self._visit(node.decl)
                self.functions.setdefault(node.decl.name, []).append(node)
                self._in_a_scope([node.body], {each.name: each for each in parameters_of(node)})
            case c_ast.Compound() | c_ast.For() | c_ast.ParamList():
                self._in_a_scope([*node], {})
            case _:
                self._visit_all([*node])

    def _visit_all(self, nodes: list[Node | None]) -> None:
        for node in nodes:
            if node is not None:
                self._visit(node)

    def _in_a_scope(self, nodes: list[Node], declared: dict[str, Node]) -> None:
        self._scope = self._scope.new_child(declared)
        self._visit_all(nodes)
        self._scope = self._scope.parents

    def _use(self, node: Node, name: str) -> None:
        if name in self._scope:
            self.declaration[node] = self._scope[name]
        else:
            self.undeclared.append(node)

    def _visit_struct(self, node: Node) -> None:
        tag = f"struct {node.name}"
        earlier = self._scope.get(tag) if node.name else None
        if node.decls is None and earlier:
            self.declaration[node] = earlier
            return
        if earlier and earlier.decls is None:
            # As in `typedef struct point Point;` before the struct's fields are given.
            self.declaration[earlier] = node
        self._scope[tag] = node
        self._visit_all([getattr(field, "type", None) for field in node.decls or ()])
