"""Tells keywords from aliases where the grammar alone cannot, since hardly any word is reserved.

A word that could be either is an alias if it follows AS, is quoted, or qualifies a column.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from gridcep.sql.event_model import FUNCTIONS
from gridcep.sql.syntax import Node, branch, selects_of
from gridcep.sql.syntax_errors import ADVICE

_TAKE_ALIAS = ("stream", "subquery", "window_table", "match_recognize", "during_context")
# Directly before JOIN, or before OUTER JOIN, these never were aliases.
_PLAIN_JOINS = {"INNER", "CROSS", "LEFT", "RIGHT", "FULL", "LEFT OUTER", "RIGHT OUTER", "FULL OUTER"}
# Other dialects' kinds of join.
_FOREIGN_JOINS = {"ANY", "ALL", "ARRAY", "PASTE", "LATERAL"}
# Other dialects' clauses, and two of ours that lack their number.
_CLAUSES = {
    **{word: ADVICE[word] for word in ("EMIT", "FILL", "QUALIFY", "TABLESAMPLE", "EXCEPT", "INTERSECT")},
    **{word: f"Write {word} and a whole number." for word in ("LIMIT", "OFFSET")},
}
_NULL_TESTS = {"ISNULL": "Write IS NULL.", "NOTNULL": "Write IS NOT NULL."}


def settle_aliases(statement: Node) -> None:
    """Gives back the aliases that were read as a kind of join, and refuses keywords read as aliases."""
    for node in statement.walk():
        if node.kind == "query":
            for select in selects_of(node):
                if clause := select.find("from"):
                    _settle_from(clause, {*_qualifiers(select), *_qualifiers(*node.all("order_by"))})
        elif node.kind == "select_item" and len(node.children) > 1:
            _check_output_name(node)


def _qualifiers(*nodes: Node) -> Iterator[str]:
    """In lower case. Those of nested queries are their own."""
    for node in nodes:
        names_event = node.kind == "function" and node[0].text.casefold() in FUNCTIONS
        operands = (
            node.children[1:] if names_event else node.children[:1] if node.kind in ("dot", "star") else ()
        )
        yield from (operand[0].text.casefold() for operand in operands if operand.kind == "column")
        # In a pattern they are its variables.
        yield from _qualifiers(
            *(part for part in node if part.kind not in ("query", "measures", "definitions"))
        )


def _settle_from(clause: Node, qualifiers: set[str]) -> None:
    items = [part.child("stream", "subquery") if part.kind == "join" else part for part in clause]
    names = [_name(item) for item in items]
    for at, (before, join) in enumerate(pairwise(clause)):
        kind, item = join.find("join_kind"), items[at]
        if kind is None or kind.words in _PLAIN_JOINS or item.end != before.end:
            continue
        word = kind[0].text.casefold()
        is_free = item.kind in _TAKE_ALIAS and not item.find("alias")
        if is_free and word in qualifiers and word not in names:
            item.children = [*item, branch(kind[0], "alias", [kind[0]])]
            rest = [branch(kind, kind.kind, kind.children[1:])] if len(kind.children) > 1 else []
            join.children = [*rest, *join.children[1:]]
    for item, after in zip(items, [*clause.children[1:], None], strict=True):
        alias = item.find("alias")
        if alias and _is_bare(alias) and alias[0].text.casefold() not in qualifiers:
            _check_alias(item, alias[0], after is not None and after.kind == "join")


def _name(item: Node) -> str | None:
    named = item.find("alias") or item.find("stream_name", "declared_name")
    return named[0].text.casefold() if named else None


def _is_bare(alias: Node) -> bool:
    return alias[0].kind == "NAME" and alias.start == alias[0].start


def _check_alias(item: Node, name: Node, before_join: bool) -> None:
    word = name.text.upper()
    if before_join and word in _FOREIGN_JOINS:
        _refuse(name, f"There is no {word} JOIN.")
    if word == "FINAL" and item.kind == "stream":
        _refuse(name, "Rows are never merged or replaced, so there is no FINAL.")
    if word in _CLAUSES:
        _refuse(name, _CLAUSES[word])


def _check_output_name(item: Node) -> None:
    value, name = item
    between = item.document.text[value.end : name.start]
    if name.kind != "NAME" or re.search(r"(?i)\bAS\b", between):
        return
    if name.text.upper() in _NULL_TESTS and value.kind not in ("is", "is_not"):
        _refuse(name, _NULL_TESTS[name.text.upper()])
    if not between and value.source[-1].isdigit():
        _refuse(name, "A number is written in decimal digits, without letters.")


def _refuse(name: Node, advice: str) -> None:
    raise name.error(f'Unexpected "{name.text}". {advice} If it is meant as a name, write AS {name.text}.')
