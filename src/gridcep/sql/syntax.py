"""The syntax tree. Its kinds of node are the grammar's rules and terminals."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy

from gridcep.model.errors import Document, Place, ProgramError


class Node:
    """A rule with its children, or a token with its `text`, from which any quotes are gone."""

    __slots__ = ("children", "depth", "document", "end", "kind", "start", "text")

    def __init__(self, kind: str, document: Document, start: int, end: int, text: str = "") -> None:
        self.kind = kind
        self.document = document
        self.start = start
        self.end = end
        self.text = text
        self.children: Sequence[Node] = ()
        self.depth = 0

    def __getitem__(self, index: int) -> "Node":
        return self.children[index]

    def __iter__(self) -> Iterator["Node"]:
        return iter(self.children)

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.children)) or self.text})"

    def find(self, *kinds: str) -> "Node | None":
        """The first child of one of these kinds."""
        for child in self.children:
            if child.kind in kinds:
                return child
        return None

    def all(self, *kinds: str) -> list["Node"]:
        return [child for child in self.children if child.kind in kinds]

    def child(self, *kinds: str) -> "Node":
        """A child that the grammar guarantees."""
        return self.all(*kinds)[0]

    def inside(self, kind: str) -> Sequence["Node"]:
        """The children of an optional child."""
        found = self.find(kind)
        return found.children if found else ()

    def walk(self) -> Iterator["Node"]:
        """This node and all below it, in the order of the text."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending.extend(reversed(node.children))

    @property
    def names(self) -> list["Node"]:
        return self.all("NAME", "QUOTED")

    @property
    def words(self) -> str:
        """The tokens that a rule marked "!" keeps, in capitals."""
        return " ".join(child.text.upper() for child in self.children)

    @property
    def source(self) -> str:
        return self.document.text[self.start : self.end]

    @property
    def label(self) -> str:
        """The text as written, on one line."""
        return " ".join(self.source.split())

    @property
    def place(self) -> Place:
        return self.document.place(self.start, max(1, self.end - self.start))

    def error(self, message: str) -> ProgramError:
        return ProgramError(message, self.place)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An error that has no place yet gets this node's."""
        try:
            yield
        except ProgramError as error:
            if error.place is None:
                raise self.error(error.message) from None
            raise


def selects_of(query: Node) -> list[Node]:
    """A query's own `select`, or those of its UNION."""
    return [select for part in (query, *query.all("union")) for select in part.all("select")]


def token(at: Node, text: str) -> Node:
    """A name that was not written, which errors will locate at `at`."""
    return Node("QUOTED", at.document, at.start, at.end, text)


def branch(at: Node, kind: str, children: Sequence[Node]) -> Node:
    """A node that stands in the place of `at`."""
    node = copy(at)
    node.kind, node.children = kind, children
    return node
