"""How a program uses its columns, as far as that tells of their types. It goes by names alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gridcep.sql.script import Script
from gridcep.sql.syntax import Node

_INEQUALITIES = ("<", "<=", ">", ">=")
_EXTREMES = ("min", "max", "least", "greatest")
_AT_EXTREMES = ("min_by", "max_by")


@dataclass(frozen=True)
class Usage:
    """Names in lower case. For the first two, numbers and text would give different answers."""

    compared: frozenset[str]
    sorted_by: frozenset[str]
    keys: frozenset[str]


def usage_of(script: Script) -> Usage:
    nodes = [node for statement in script.statements for node in statement.node.walk()]
    aliases = [node for node in nodes if node.kind in ("select_item", "measure") and len(node.children) > 1]

    def behind(parts: Iterable[Node]) -> frozenset[str]:
        names, more = set[str](), {name for part in parts for name in _names(part)}
        while more:
            names |= more
            more = {
                n for expr, alias in aliases if alias.text.casefold() in more for n in _names(expr)
            } - names
        return frozenset(names)

    compared = behind(part for node in nodes for part in _compared(node))
    keys = behind(node for node in nodes if node.kind in ("partition_by", "group_by"))
    keys |= {name.text.casefold() for node in nodes if node.kind == "window_keys" for name in node}
    return Usage(compared, behind(node for node in nodes if node.kind == "sort_key"), keys - compared)


def _compared(node: Node) -> Iterable[Node]:
    function = node[0].text.casefold() if node.kind == "function" else None
    if function in _AT_EXTREMES:
        return node.children[2:3]
    is_inequality = node.kind == "binary" and node[1].source in _INEQUALITIES
    return node if is_inequality or function in _EXTREMES or node.kind in ("between", "not_between") else ()


def _names(node: Node) -> Iterator[str]:
    """The columns whose values an expression may take on."""
    if node.kind in ("column", "dot"):
        yield node[-1].text.casefold()
    elif node.kind == "case_when":
        yield from _names(node[1])
    elif node.kind == "over":
        yield from _names(node[0])
    elif not (node.kind in ("cast", "function_filter") or _counts(node)):
        for child in node:
            yield from _names(child)


def _counts(node: Node) -> bool:
    return node.kind == "function" and node[0].text.casefold() in ("count", "count_if", "length")
