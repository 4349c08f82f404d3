"""Java source as a syntax tree, and edits to its text."""

import functools
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnfl_fast.errors import DnnflError, InputError

CLASS_BODIES = frozenset({"class_body", "interface_body", "enum_body", "annotation_type_body"})
COMMENTS = frozenset({"line_comment", "block_comment"})
_FRAMES = CLASS_BODIES | {"lambda_expression"}
_LINE_START = re.compile(rb"\r?\n[ \t]*\Z")


class SyntaxNode:
    """A syntax node. Unlike tree-sitter's own, it reaches its parent in constant time."""

    __slots__ = (
        "_index",
        "_nodes",
        "end",
        "field",
        "frame",
        "kind",
        "owner",
        "parent",
        "start",
        "stop",
    )

    def __init__(self, cursor: Any, parent: "SyntaxNode | None", nodes: list["SyntaxNode"]) -> None:
        """Append the node at `cursor` to `nodes`, which lists a tree in pre-order."""
        native = cursor.node
        self.kind: str = sys.intern(native.type)
        self.field: str | None = cursor.field_name
        self.start: int = native.start_byte
        self.end: int = native.end_byte
        self.parent: SyntaxNode = parent or self
        self.owner: SyntaxNode | None = parent and (
            parent if parent.kind in CLASS_BODIES else parent.owner
        )
        """The innermost class body around it."""
        self.frame: SyntaxNode | None = parent and (
            parent if parent.kind in _FRAMES else parent.frame
        )
        """The innermost class body or lambda, which no jump or return leaves."""
        self._nodes, self._index = nodes, len(nodes)
        self.stop = self._index + 1
        """The index in `nodes` just past its last descendant."""
        nodes.append(self)

    @property
    def children(self) -> list["SyntaxNode"]:
        children, index = [], self._index + 1
        while index < self.stop:
            children.append(self._nodes[index])
            index = children[-1].stop
        return children

    def get(self, field: str) -> "SyntaxNode | None":
        return next((child for child in self.children if child.field == field), None)

    def __getitem__(self, field: str) -> "SyntaxNode":
        return next(child for child in self.children if child.field == field)

    @property
    def parts(self) -> list["SyntaxNode"]:
        """Its children, without comments and without the first and last (brackets or keywords)."""
        return [child for child in self.children[1:-1] if child.kind not in COMMENTS]

    def walk(self) -> list["SyntaxNode"]:
        """This node and its descendants, in pre-order."""
        return self._nodes[self._index : self.stop]


class Splice(NamedTuple):
    """Replaces the bytes from `start` to `end`."""

    start: int
    end: int
    text: str


def insert_before(node: SyntaxNode, text: str) -> Splice:
    return Splice(node.start, node.start, text)


def insert_after(node: SyntaxNode, text: str) -> Splice:
    return Splice(node.end, node.end, text)


def replace_node(node: SyntaxNode, text: str) -> Splice:
    return Splice(node.start, node.end, text)


@dataclass(frozen=True, eq=False)
class SyntaxTree:
    """A parsed source. Its nodes are valid only while the tree is referenced."""

    data: bytes
    nodes: list[SyntaxNode]

    def __del__(self) -> None:
        # Frees the nodes at once; the cycle collector would take longer than parsing them.
        self.nodes.clear()

    def get_text(self, node: SyntaxNode) -> str:
        return self.data[node.start : node.end].decode()

    def get_separator(self, node: SyntaxNode) -> str:
        """The whitespace before the statement `node`: a line break and indent, or a space."""
        match = _LINE_START.search(self.data, max(0, node.start - 200), node.start)
        return match[0].decode() if match else " "

    def apply_splices(self, splices: Iterable[Splice]) -> str:
        """The source with `splices` applied. Insertions at one offset keep their order."""
        pieces: list[bytes] = []
        position = 0
        for start, end, text in sorted(splices, key=lambda splice: splice[:2]):
            assert position <= start, "splices overlap"
            pieces += self.data[position:start], text.encode()
            position = end
        return b"".join([*pieces, self.data[position:]]).decode()


def require_java(source: str) -> tuple[bytes, Any]:
    """The text's bytes and tree-sitter's root node. Raises InputError with the bad line."""
    if not isinstance(source, str):
        raise InputError(f"expected Java source as a str, got {type(source).__name__}")
    try:
        data = source.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the source is not text that UTF-8 can encode: {error}") from error
    root = _get_parser_factory()().parse(data).root_node
    if root.has_error:
        raise _create_syntax_error(root, data)
    return data, root


def parse_java(source: str) -> SyntaxTree:
    """Parse a compilation unit, or methods without their class."""
    data, root = require_java(source)
    tree, cursor = SyntaxTree(data, []), root.walk()
    node = SyntaxNode(cursor, None, nodes := tree.nodes)
    while True:
        if not cursor.goto_first_child():
            while not cursor.goto_next_sibling():
                if not cursor.goto_parent():
                    return tree
                node = node.parent
                node.stop = len(nodes)
            node = node.parent
        node = SyntaxNode(cursor, node, nodes)


def _create_syntax_error(node: Any, data: bytes) -> InputError:
    while child_with_error := next((child for child in node.children if child.has_error), None):
        node = child_with_error
    # An error node that reaches the end of the source may begin with valid code.
    error_node = (
        node.children[-1] if node.child_count and node.end_byte >= len(data.rstrip()) else node
    )
    excerpt = (
        data[error_node.start_byte :][:160].decode(errors="ignore").partition("\n")[0].strip()[:40]
    )
    problem = f"missing {node.type!r}" if node.is_missing else f"cannot parse {excerpt!r}"
    first_line, line = (data.count(b"\n", 0, part.start_byte) + 1 for part in (node, error_node))
    context = f", in what begins on line {first_line}" if first_line < line else ""
    return InputError(f"line {line}: not valid Java: {problem}{context}")


@functools.cache
def _get_parser_factory() -> Any:
    """A function that creates a parser. Threads can share a language, but not a parser."""
    try:
        import tree_sitter
        import tree_sitter_java
    except ImportError as error:
        raise DnnflError("refactoring needs: pip install tree-sitter tree-sitter-java") from error
    return functools.partial(tree_sitter.Parser, tree_sitter.Language(tree_sitter_java.language()))
