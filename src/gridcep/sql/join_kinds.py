"""What the words before JOIN mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gridcep.model.expr import Call, Expr
from gridcep.sql.syntax import Node

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class JoinKind:
    # INNER, CROSS, LEFT, RIGHT, FULL, SEMI or ANTI.
    name: str
    # Whether only the nearest partner counts.
    asof: bool = False

    @property
    def filters(self) -> bool:
        """Whether it gives events of the left side as they are, each once at most."""
        return self.name in ("SEMI", "ANTI")


_KINDS = {
    **{name: JoinKind(name) for name in ("INNER", "CROSS", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI")},
    **{f"{name} OUTER": JoinKind(name) for name in ("LEFT", "RIGHT", "FULL")},
    **{words: JoinKind(name) for name in ("SEMI", "ANTI") for words in (f"LEFT {name}", f"{name} LEFT")},
    **dict.fromkeys(("ASOF", "ASOF INNER"), JoinKind("INNER", asof=True)),
    **dict.fromkeys(("ASOF LEFT", "ASOF LEFT OUTER", "LEFT ASOF"), JoinKind("LEFT", asof=True)),
}
_ADVICE = {
    "NATURAL": "Name the shared columns: JOIN t USING (a, b).",
    "POSITIONAL": "Say with ON which rows belong together.",
    "RIGHT": "Swap the two sides.",
    "OUTER": "Write LEFT, RIGHT or FULL JOIN.",
}


def join_kind(node: Node) -> JoinKind:
    written = node.find("join_kind")
    if written and written.words not in _KINDS:
        advice = (text for word, text in _ADVICE.items() if word in written.words.split())
        known = "Write INNER, CROSS, LEFT, RIGHT, FULL, SEMI, ANTI, ASOF or ASOF LEFT JOIN."
        raise written.error(f"There is no {written.words} JOIN. {next(advice, known)}")
    kind = _KINDS[written.words if written else "CROSS" if node.find("comma") else "INNER"]
    if len(node.all("join_on", "join_using")) != (kind.name != "CROSS"):
        raise node.error("A JOIN takes one ON or USING, and a CROSS JOIN takes none.")
    return kind


def using_signs(node: Node) -> list[tuple[Node, str]]:
    """Each column of USING, and how its left value must compare with its right one."""
    names = [name for names in node.inside("join_using") for name in names]
    return [(name, ">=" if name is names[-1] and join_kind(node).asof else "=") for name in names]


@dataclass(frozen=True)
class Inequality:
    """What an ASOF JOIN measures nearness by: `left sign right`."""

    left: Expr
    sign: str
    right: Expr

    @property
    def looks_back(self) -> bool:
        return self.sign[0] == ">"


def asof_inequality(node: Node, terms: Sequence[Expr], of_right: Callable[[str], bool]) -> Inequality:
    """`terms` are those of the condition that are no equality of the two sides. `of_right` tests a column."""
    match terms:
        case [Call(function=sign, args=(first, second))] if sign in _MIRRORED:
            sides = [set(map(of_right, side.columns())) for side in (first, second)]
            if sides == [{False}, {True}]:
                return Inequality(first, sign, second)
            if sides == [{True}, {False}]:
                return Inequality(second, _MIRRORED[sign], first)
    raise node.child("join_on", "join_using").error(
        "An ASOF JOIN takes equalities, and exactly one inequality between its two sides, "
        "such as a.ts >= b.ts. Put other conditions in WHERE."
    )
