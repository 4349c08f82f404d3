"""The refactoring that swaps `for` and `while`."""

from collections.abc import Iterator

from dnnfl_fast.code.scopes import JavaMethod, has_pattern
from dnnfl_fast.code.syntax import (
    COMMENTS,
    Splice,
    SyntaxNode,
    insert_after,
    insert_before,
    replace_node,
)

_LOOPS = ("for_statement", "enhanced_for_statement", "while_statement", "do_statement")
_ALWAYS_COMPLETE = ("expression_statement", "local_variable_declaration", "enhanced_for_statement")


def enhance_for(method: JavaMethod) -> list[Splice]:
    """Convert a `for` loop to a `while` loop, or the reverse."""
    for loop in method.sample_nodes("for_statement", "while_statement"):
        # A pattern variable can stay in scope after the loop, which neither rewrite preserves.
        if (condition := loop.get("condition")) and has_pattern(condition):
            continue
        if loop.kind == "while_statement":
            opening, *_, closing = loop["condition"].children
            return [
                replace_node(loop.children[0], "for"),
                insert_after(opening, "; "),
                insert_before(closing, "; "),
            ]
        if _is_convertible(method, loop):
            return _convert_to_while(method, loop)
    return []


def _is_convertible(method: JavaMethod, loop: SyntaxNode) -> bool:
    for part in loop.children[:-1]:
        if part.kind in COMMENTS or (part.field == "update" and has_pattern(part)):
            return False
        # The update moves as text, so it must hold no name that another method's splices edit.
        for node in part.walk() if part.field == "update" else ():
            if node.kind == "identifier" and method.file.find_references(
                method.tree.get_text(node)
            ):
                return False
    return True


def _convert_to_while(method: JavaMethod, loop: SyntaxNode) -> list[Splice]:
    """`{ init; while (condition) { step: { body } update; } }`, `continue` as `break step`."""
    tree, body, condition = method.tree, loop.children[-1], loop.get("condition")
    keyword, opening, *header, closing, _ = loop.children
    inits = [part for part in header if part.field == "init"]
    updates = [part for part in header if part.field == "update"]
    *others, last = (part for part in header if part.kind == ";")
    first = others[0] if others else inits[0]
    separator = tree.get_separator(loop)

    splices = [
        Splice(keyword.start, opening.end, "{ " if inits else ""),
        *(replace_node(p, ";") for p in header if p.kind == "," and p.start < first.start),
        Splice(
            first.end if inits else opening.end,
            (condition or last).start,
            f"{separator if inits else ''}while ({'' if condition else 'true'}",
        ),
        Splice(last.start, closing.start, ""),
    ]
    update = " ".join(f"{tree.get_text(part)};" for part in updates)
    # With a block around the loop, its labels no longer name a loop.
    jumps = list(_find_continues(method, loop)) if inits or updates else []
    # Java refuses an unreachable update, but takes whatever follows an `if` to be reachable.
    prefix = "if (true) " if updates and not _completes_normally(body) else ""
    if jumps:
        label = method.create_name("step")
        prefix += f"{label}: "
        splices += [replace_node(jump.children[0], f"break {label}") for jump in jumps]
        splices += [Splice(j.children[0].end, p.end, "") for j in jumps for p in j.parts]
    shadows = any(method.may_shadow(body, part) for part in updates)
    if prefix or shadows or (updates and body.kind != "block"):
        left, right = ("{ ", " }") if shadows and body.kind != "block" else ("", "")
        splices += [
            insert_before(body, f"{{ {prefix}{left}"),
            insert_after(body, f"{right} {update} }}"),
        ]
    elif updates:
        end = body.children[-2]
        inner_separator = tree.get_separator(body.parts[-1]) if body.parts else separator
        # A line comment runs to the line's end, so the update goes after that.
        ends_with_comment = end.kind == "line_comment"
        splices.append(
            insert_before(body.children[-1], update + separator)
            if ends_with_comment
            else insert_after(end, inner_separator + update)
        )
    return [*splices, insert_after(loop, " }" if inits else "")]


def _find_continues(method: JavaMethod, loop: SyntaxNode) -> Iterator[SyntaxNode]:
    """The `continue` statements that target `loop`."""
    labels, container = set(), loop.parent
    while container.kind == "labeled_statement":
        labels.add(method.tree.get_text(container.children[0]))
        container = container.parent
    inner_end = 0
    for node in loop.children[-1].walk():
        if node.kind in _LOOPS:
            inner_end = max(inner_end, node.end)
        elif node.kind == "continue_statement" and node.frame is loop.frame:
            label = method.tree.get_text(node.parts[0]) if node.parts else None
            if label in labels or (label is None and node.start >= inner_end):
                yield node


def _completes_normally(statement: SyntaxNode) -> bool:
    """Whether it can certainly complete normally, as the compiler's reachability rules see it."""
    while True:
        if statement.kind == "block" and statement.parts:
            statement = statement.parts[-1]
        elif statement.kind == "if_statement" and (otherwise := statement.get("alternative")):
            statement = otherwise
        else:
            return statement.kind in ("block", "if_statement", ";", *_ALWAYS_COMPLETE)
