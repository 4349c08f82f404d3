"""The refactorings that add a statement, or rewrite a condition or a return."""

from dnnfl_fast.code.scopes import JavaMethod
from dnnfl_fast.code.syntax import Splice, SyntaxNode, insert_after, insert_before, replace_node

_UNUSED_VARIABLES = (
    ("int", "count", "0"),
    ("int", "index", "-1"),
    ("long", "total", "0L"),
    ("double", "value", "1.0"),
    ("boolean", "flag", "false"),
    ("char", "marker", "'x'"),
)
_MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "==": "==", "!=": "!="}
# `!(a < b)` is not `a >= b` if either is NaN, so only equality has an opposite.
_OPPOSITE = {"==": "!=", "!=": "=="}
_DUAL = {"&&": "||", "||": "&&"}
_PRIMARY = ("identifier", "method_invocation", "field_access", "parenthesized_expression")


def create_unused_variable(method: JavaMethod) -> tuple[str, str]:
    """A type with a fresh name, and a constant of that type."""
    type_name, word, value = method.rng.choice(_UNUSED_VARIABLES)
    return f"{type_name} {method.create_name(word)}", value


def add_local(method: JavaMethod) -> list[Splice]:
    """Declare an unused local variable."""
    if not method.accepts_new_locals():
        return []
    return _insert_statement(method, "{} = {};".format(*create_unused_variable(method)))


def add_print(method: JavaMethod) -> list[Splice]:
    """Add a print of the empty string, since a program's output is part of its behaviour."""
    return (
        [] if method.file.declares("System") else _insert_statement(method, 'System.out.print("");')
    )


def _insert_statement(method: JavaMethod, statement: str) -> list[Splice]:
    """Insert `statement` before another one, which is reachable in code that compiles."""
    body = method.node["body"]
    call = next((p for p in body.parts if p.kind == "explicit_constructor_invocation"), None)
    positions = [
        part
        for block in method.sample_nodes("block", "constructor_body")
        for part in block.parts
        if part.kind != ";" and not (call and part.start < call.end)
    ]
    if not positions:
        return [insert_after(call or body.children[0], f" {statement} ")]
    position = method.rng.choice(positions)
    return [insert_before(position, statement + method.tree.get_separator(position))]


def enhance_if(method: JavaMethod) -> list[Splice]:
    """Rewrite a condition, keeping the evaluation order and the scope of pattern variables."""
    if not (statements := method.sample_nodes("if_statement")):
        return []
    condition = statements[0]["condition"].parts[0]
    operator_node = condition["operator"] if condition.kind == "binary_expression" else None
    options = []
    if operator_node and operator_node.kind in _DUAL:
        left, right = _negate_condition(condition["left"]), _negate_condition(condition["right"])
        dual = replace_node(operator_node, _DUAL[operator_node.kind])
        options.append(
            [insert_before(condition, "!("), *left, dual, *right, insert_after(condition, ")")]
        )
    if operator_node and operator_node.kind in _OPPOSITE:
        options.append(
            [
                insert_before(condition, "!("),
                replace_node(operator_node, _OPPOSITE[operator_node.kind]),
                insert_after(condition, ")"),
            ]
        )
    if (
        operator_node
        and operator_node.kind in _MIRRORED
        and (mirrored := _mirror_comparison(method, condition))
    ):
        options.append(mirrored)
    return method.rng.choice(options or [_restate_condition(condition)])


def _restate_condition(condition: SyntaxNode) -> list[Splice]:
    """`!!x`; but `<T> T f()` is a boolean only where a condition is expected, and not after `!`."""
    inner = condition
    while inner.kind == "parenthesized_expression":
        inner = inner.parts[0]
    if inner.kind not in ("method_invocation", "ternary_expression", "switch_expression"):
        return [insert_before(condition, "!"), *_negate_condition(condition)]
    left, right = ("", "") if condition.kind in _PRIMARY else ("(", ")")
    return [insert_before(condition, left), insert_after(condition, f"{right} ? true : false")]


def _negate_condition(condition: SyntaxNode) -> list[Splice]:
    if condition.kind in _PRIMARY:
        return [insert_before(condition, "!")]
    return [insert_before(condition, "!("), insert_after(condition, ")")]


def _mirror_comparison(method: JavaMethod, condition: SyntaxNode) -> list[Splice]:
    """`x < 1` as `1 > x`. Only a literal can go first without changing the order of effects."""
    left, right = condition["left"], condition["right"]
    is_constant = right.kind.endswith("_literal") and right.kind != "class_literal"
    is_compound = left.kind in ("binary_expression", "instanceof_expression")
    if not is_constant or is_compound or len(condition.children) > 3:
        return []
    flipped = f"{method.tree.get_text(right)} {_MIRRORED[condition['operator'].kind]} "
    return [insert_before(left, flipped), Splice(left.end, right.end, "")]


def optimize_return(method: JavaMethod) -> list[Splice]:
    """Return through a local of the declared type, which converts as `return` does."""
    node = method.node
    type_node = node.get("type")
    if not type_node or node.get("dimensions") or method.may_shadow(node["body"], type_node):
        return []
    for statement in method.sample_nodes("return_statement") if method.accepts_new_locals() else ():
        if statement.frame is node.frame and statement.parts:
            name, separator = method.create_name("result"), method.tree.get_separator(statement)
            is_braced = statement.parent.kind in ("block", "switch_block_statement_group")
            opening, closing = (
                ("", f"{separator}return {name};") if is_braced else ("{ ", f" return {name}; }}")
            )
            declaration = f"{opening}{method.tree.get_text(type_node)} {name} ="
            return [
                replace_node(statement.children[0], declaration),
                insert_after(statement, closing),
            ]
    return []
