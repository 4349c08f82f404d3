"""What the names in one file refer to, as far as that file alone can prove it."""

import bisect
import functools
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter

from dnnfl_fast.code import names
from dnnfl_fast.code.syntax import SyntaxNode, SyntaxTree

_NAMES = ("identifier", "type_identifier")
_ANNOTATIONS = ("annotation", "marker_annotation")
_LABELS = ("labeled_statement", "break_statement", "continue_statement")
_EXPRESSION_PARENTS = frozenset(
    """argument_list array_access array_initializer assert_statement assignment_expression
    binary_expression cast_expression dimensions_expr expression_statement for_statement
    object_creation_expression parenthesized_expression return_statement ternary_expression
    throw_statement unary_expression update_expression yield_statement""".split()
)
_VALUE_FIELDS = ("value", "left", "body")
_get_start = attrgetter("start")


def get_role(name: SyntaxNode) -> str:
    """`value` if it means the variable of that name in scope; `method` or `other` if it never does.

    Anything else is `ambiguous`: a declaration, a type, or a case label that an enum may own.
    """
    parent = name.parent
    if name.kind == "type_identifier":
        return "ambiguous"
    if parent.kind == "method_reference" and name is not parent.children[0]:
        return "method"
    if name.field == "name" and parent.kind in ("method_invocation", "method_declaration"):
        return "method"
    if name.field in ("field", "key") or parent.kind in _LABELS:
        return "other"
    if name.field == "object" or parent.kind == "method_reference":
        return "ambiguous" if _begins_type(name) else "value"
    if name.field in _VALUE_FIELDS or parent.kind in _EXPRESSION_PARENTS:
        return "value"
    return "value" if parent.kind == "resource" and name.field is None else "ambiguous"


def _begins_type(node: SyntaxNode) -> bool:
    """`a.B.this`, `a.B.super.f()` and `a.B::new` are parsed as if `a` were a value."""
    while node.field == "object" or node.parent.kind == "method_reference":
        node = node.parent
        if any(part.kind in ("this", "super", "new") for part in node.children[1:]):
            return True
        if node.kind != "field_access":
            break
    return False


def has_pattern(expression: SyntaxNode) -> bool:
    """Whether `expression` may declare a pattern variable."""
    return any(
        node.kind == "record_pattern" or (node.kind == "instanceof_expression" and node.get("name"))
        for node in expression.walk()
    )


def get_modifiers(declaration: SyntaxNode) -> set[str]:
    """The declaration's modifier keywords, and `@` if it has an annotation."""
    modifier_lists = (child for child in declaration.children if child.kind == "modifiers")
    return {
        "@" if m.kind in _ANNOTATIONS else m.kind for node in modifier_lists for m in node.children
    }


class JavaFile:
    """A parsed file. If `standalone`, nothing outside it calls its static or bare methods."""

    def __init__(self, tree: SyntaxTree, standalone: bool) -> None:
        self.tree, self._standalone = tree, standalone
        self.mentions: dict[str, list[SyntaxNode]] = defaultdict(list)
        self.declarations: list[SyntaxNode] = []
        """The methods and constructors that have a body and lie in no other one."""
        self.renamed: set[str] = set()
        """The old and new names of the methods that have been renamed."""
        self._string_words: set[str] = set()
        self._reference_cache: dict[str, list[SyntaxNode] | None] = {}
        for node in tree.nodes:
            if node.kind in _NAMES:
                self.mentions[tree.get_text(node)].append(node)
            elif node.kind == "string_literal":
                self._string_words.update(re.findall(r"[\w$]+", tree.get_text(node)))
            elif node.kind in ("method_declaration", "constructor_declaration"):
                is_outermost = not self.declarations or self.declarations[-1].end <= node.start
                if is_outermost and node.get("body"):
                    self.declarations.append(node)
        self._declaration_counts = Counter(
            name for name, nodes in self.mentions.items() for node in nodes if _is_declaration(node)
        )

    def declares(self, name: str) -> bool:
        """Whether it declares or imports a variable or type of this name anywhere."""
        return name in self._declaration_counts

    def find_references(self, name: str) -> list[SyntaxNode] | None:
        """The method's name where it is declared and used, if nothing else can depend on it."""
        if name not in self._reference_cache:
            self._reference_cache[name] = self._resolve_references(name)
        return self._reference_cache[name]

    def _resolve_references(self, name: str) -> list[SyntaxNode] | None:
        matches = [node for node in self.mentions.get(name, ()) if get_role(node) == "method"]
        declared = [node.parent for node in matches if node.parent.kind == "method_declaration"]
        if len(declared) != 1 or name in names.OBJECT_METHODS or name in self._string_words:
            return None
        if any(node.parent.kind == "scoped_identifier" for node in self.mentions[name]):
            return None  # An import may name it.
        method, keywords = declared[0], get_modifiers(declared[0])
        if "@" in keywords or name == "main" or not method.get("body"):
            return None
        if method.owner is None:
            # The class is not in the source, so a call could resolve to an overload.
            return matches if self._standalone and len(matches) == 1 else None
        is_file_private = "private" in keywords or (self._standalone and "static" in keywords)
        # A supertype could declare an overload, or the new name.
        if not is_file_private or not _has_no_supertypes(method.owner):
            return None
        uses = (node for node in matches if node.parent is not method)
        return matches if all(self._resolves_to_class(use, method.owner) for use in uses) else None

    def _resolves_to_class(self, use: SyntaxNode, body: SyntaxNode) -> bool:
        """Whether the call or reference is looked up in this class."""
        receiver = use.parent.children[0]
        if any(part.kind == "super" for part in use.parent.children):
            return False
        if receiver.kind == "this":
            return use.owner is body
        owner = use.owner
        # A class in between could inherit the name.
        while owner and owner is not body and _has_no_supertypes(owner):
            owner = owner.owner
        if owner is not body or receiver is use:
            return owner is body
        class_name = self.tree.get_text(body.parent["name"])
        return (
            receiver.kind in _NAMES
            and self.tree.get_text(receiver) == class_name
            and self._declaration_counts[class_name] == 1
        )


def _has_no_supertypes(body: SyntaxNode) -> bool:
    """Whether it is the body of a class that inherits from Object alone."""
    container = body.parent
    supertypes = container.get("superclass") or container.get("interfaces")
    return container.kind == "class_declaration" and not supertypes


def _is_declaration(name: SyntaxNode) -> bool:
    if name.kind == "type_identifier":
        return name.parent.kind == "type_parameter"
    return get_role(name) == "ambiguous" and not _begins_type(name)


class JavaMethod:
    """An outermost method or constructor, with everything inside it."""

    def __init__(self, file: JavaFile, node: SyntaxNode, rng: random.Random) -> None:
        self.file, self.tree, self.node, self.rng = file, file.tree, node, rng
        self.name = file.tree.get_text(node["name"])

    @functools.cached_property
    def _nodes_by_kind(self) -> dict[str, list[SyntaxNode]]:
        nodes = defaultdict(list)
        for node in self.node.walk():
            if node.owner is self.node.owner:
                nodes[node.kind].append(node)
        return nodes

    def sample_nodes(self, *kinds: str) -> list[SyntaxNode]:
        """Its nodes of `kinds` outside any nested class, in random order."""
        nodes = [node for kind in kinds for node in self._nodes_by_kind.get(kind, ())]
        self.rng.shuffle(nodes)
        return nodes

    def accepts_new_locals(self) -> bool:
        """False if a `for` has a pattern variable: javac 17 to 25 confuses it with a new local."""
        conditions = (
            loop.get("condition") for loop in self._nodes_by_kind.get("for_statement", ())
        )
        return not any(map(has_pattern, filter(None, conditions)))

    def find_mentions(self, name: str, start: int, end: int) -> list[SyntaxNode]:
        nodes = self.file.mentions.get(name, [])
        first = bisect.bisect_left(nodes, start, key=_get_start)
        return nodes[first : bisect.bisect_left(nodes, end, first, key=_get_start)]

    def is_name_taken(self, name: str) -> bool:
        """Whether the method mentions `name`. If not, a declaration of it shadows nothing."""
        return bool(self.find_mentions(name, self.node.start, self.node.end))

    def create_name(self, word: str) -> str:
        return names.create_name(word, self.is_name_taken, self.rng)

    def may_shadow(self, within: SyntaxNode, used: SyntaxNode) -> bool:
        """Whether something in `within` may shadow a name in `used`."""
        used_names = {self.tree.get_text(node) for node in used.walk() if node.kind in _NAMES}
        mentions = (
            n for name in used_names for n in self.find_mentions(name, within.start, within.end)
        )
        return any(map(_is_declaration, mentions))

    def find_uses(self, name: SyntaxNode, start: int, end: int) -> list[SyntaxNode] | None:
        """The uses of a variable with this scope, or None if any mention is ambiguous.

        Java lets only a nested class shadow a local variable, which it may do by inheritance.
        """
        matches = []
        for node in self.find_mentions(self.tree.get_text(name), start, end):
            if (role := get_role(node)) == "value" and node.owner is name.owner:
                matches.append(node)
            elif role not in ("method", "other"):
                return None
        return matches

    def iterate_locals(self) -> Iterator[tuple[SyntaxNode, int, int]]:
        """The name of each local variable, and where its scope starts and ends."""
        for node in self.sample_nodes(
            "variable_declarator", "enhanced_for_statement", "catch_formal_parameter", "resource"
        ):
            container = node.parent.parent
            if not (name := node.get("name")):
                continue
            if node.kind == "enhanced_for_statement":
                yield name, node["body"].start, node.end
            elif node.kind == "catch_formal_parameter":
                yield name, name.end, node.parent.end
            elif node.kind == "resource":
                yield name, name.end, container["body"].end
            elif node.parent.kind == "local_variable_declaration":
                in_switch = container.kind == "switch_block_statement_group"
                yield name, name.end, (container.parent if in_switch else container).end
