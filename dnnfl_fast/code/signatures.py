"""The refactorings that rename something or add a parameter."""

from collections.abc import Iterable

from dnnfl_fast.code import names
from dnnfl_fast.code.scopes import JavaMethod, get_modifiers
from dnnfl_fast.code.statements import create_unused_variable
from dnnfl_fast.code.syntax import Splice, SyntaxNode, insert_after, insert_before, replace_node

# The class file format allows 255 slots, of which a parameter may take two.
_MAX_PARAMETER_COUNT = 100


def rename_local(method: JavaMethod) -> list[Splice]:
    """Rename a local variable and its uses."""
    return _rename_variable(method, method.iterate_locals())


def rename_argument(method: JavaMethod) -> list[Splice]:
    """Rename a parameter and its uses."""
    node, body = method.node, method.node["body"]
    # A record's canonical constructor must name its parameters as the components.
    if node.kind == "constructor_declaration" and node.parent.parent.kind == "record_declaration":
        return []
    # A framework may bind an annotated parameter by its name.
    parameter_names = [
        (parameter if parameter.kind == "formal_parameter" else parameter.children[-1])["name"]
        for parameter in method.sample_nodes("formal_parameter", "spread_parameter")
        if parameter.parent.parent is node and "@" not in get_modifiers(parameter)
    ]
    return _rename_variable(method, ((name, body.start, body.end) for name in parameter_names))


def _rename_variable(
    method: JavaMethod, scopes: Iterable[tuple[SyntaxNode, int, int]]
) -> list[Splice]:
    for name, start, end in scopes:
        if name.kind == "identifier" and (uses := method.find_uses(name, start, end)) is not None:
            new_name = names.choose_synonym(
                method.tree.get_text(name), method.is_name_taken, method.rng
            )
            return [replace_node(node, new_name) for node in (name, *uses)]
    return []


def rename_method(method: JavaMethod) -> list[Splice]:
    """Rename the method and its calls."""
    return _rename_method(method, method.name) if _find_own_references(method) else []


def rename_api(method: JavaMethod) -> list[Splice]:
    """Rename another method that this one calls."""
    for call in method.sample_nodes("method_invocation"):
        name = method.tree.get_text(call["name"])
        if name != method.name and (splices := _rename_method(method, name)):
            return splices
    return []


def _rename_method(method: JavaMethod, name: str) -> list[Splice]:
    file = method.file
    if name in file.renamed or not (references := file.find_references(name)):
        return []

    def is_taken(new_name: str) -> bool:
        return (
            new_name in file.mentions
            or new_name in file.renamed
            or new_name in names.OBJECT_METHODS
        )

    new_name = names.choose_synonym(name, is_taken, method.rng)
    file.renamed |= {name, new_name}
    return [replace_node(node, new_name) for node in references]


def add_argument(method: JavaMethod) -> list[Splice]:
    """Add an unused parameter, and a constant argument to each call."""
    references, parameters = _find_own_references(method), method.node["parameters"]
    kinds = [part.kind for part in parameters.parts if part.kind != ","]
    if (
        not references
        or any(node.parent.kind == "method_reference" for node in references)
        or "receiver_parameter" in kinds
        or len(kinds) >= _MAX_PARAMETER_COUNT
    ):
        return []
    declaration, value = create_unused_variable(method)

    def add_to_list(list_node: SyntaxNode, item: str) -> Splice:
        if "spread_parameter" in kinds:
            return insert_after(list_node.children[0], f"{item}, " if list_node.parts else item)
        return insert_before(list_node.children[-1], f", {item}" if list_node.parts else item)

    calls = (node.parent for node in references if node.parent is not method.node)
    return [
        add_to_list(parameters, declaration),
        *(add_to_list(c["arguments"], value) for c in calls),
    ]


def _find_own_references(method: JavaMethod) -> list[SyntaxNode]:
    references = method.file.find_references(method.name) or []
    return references if method.node["name"] in references else []
