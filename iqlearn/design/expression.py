"""The syntax tree of one expression in a formula: R's meaning, and how it uses its columns."""

import ast
from collections import defaultdict
from collections.abc import Hashable, Mapping


def as_in_r(tree: ast.AST) -> str:
    return ast.unparse(_AsInR().visit(ast.parse(ast.unparse(tree), mode="eval")))


def roles(
    tree: ast.AST, columns: Mapping[str, Hashable]
) -> tuple[frozenset[Hashable], frozenset[Hashable], dict[Hashable, str]]:
    """The columns that stand only in ``factor()``, only in comparisons, and only in branches."""
    declared: list[ast.AST] = []
    compared: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("C", "factor"):
            declared += node.args[:1]
        elif isinstance(node, ast.Compare):
            compared += [node.left, *node.comparators]

    def only_in(places: list[ast.AST]) -> frozenset[Hashable]:
        others = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and n not in places}
        return frozenset(column for name, column in columns.items() if name not in others)

    guards = {
        columns[name]: as_in_r(ast.parse(" or ".join(f"({' and '.join(path)})" for path in paths)))
        for name, paths in _conditions(tree).items()
        if name in columns and all(paths)
    }
    return only_in(declared), only_in(compared), guards


def compared_constants(code: str) -> list[tuple[str, object]]:
    """Each name that ``code`` tests for equality with a constant, and that constant."""
    found: list[tuple[str, object]] = []
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [ast.Constant(value)]):
                found.append((name, value))
    return found


def _conditions(tree: ast.AST) -> dict[str, list[list[str]]]:
    """For each use of each name, the conditions of the ``ifelse`` branches around it."""
    found = defaultdict(list)

    def visit(node: ast.AST, path: list[str]) -> None:
        match node:
            case ast.Name(name):
                found[name].append(path)
            case ast.Call(ast.Name("ifelse"), [condition, when_true, when_false]):
                test = ast.unparse(condition)
                visit(condition, path)
                visit(when_true, [*path, f"(({test}) != 0)"])
                visit(when_false, [*path, f"(({test}) == 0)"])
            case ast.BoolOp(operator, operands):
                # As in R, a later operand cannot matter once an earlier one has settled the answer.
                undecided = "!=" if isinstance(operator, ast.And) else "=="
                for operand in operands:
                    visit(operand, path)
                    path = [*path, f"(({ast.unparse(operand)}) {undecided} 0)"]
            case _:
                for child in ast.iter_child_nodes(node):
                    visit(child, path)

    visit(tree, [])
    return found


class _AsInR(ast.NodeTransformer):
    """Make logic work element by element, and arithmetic treat booleans as numbers."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        function = "_and" if isinstance(node.op, ast.And) else "_or"
        result: ast.expr = self.visit(node.values[0])
        for value in node.values[1:]:
            result = _call(function, result, self.visit(value))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not | ast.Invert):
            return _call("_not", node.operand)
        return ast.UnaryOp(node.op, _call("_number", node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return ast.BinOp(_call("_number", node.left), node.op, node.right)


def _call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])
