"""How a written name finds what it means."""

import re
from collections.abc import Collection, Sequence

from gridcep.model.errors import suggestion
from gridcep.sql.syntax import Node


def positions(name: Node, known: Sequence[str]) -> list[int]:
    """Where the best matches stand: spelt alike, or else in another case, or `A b` for a_b.

    A quoted name must be spelt exactly.
    """
    exact = [index for index, candidate in enumerate(known) if candidate == name.text]
    if exact or name.kind == "QUOTED":
        return exact
    folded = name.text.casefold()
    return [index for index, candidate in enumerate(known) if candidate.casefold() == folded] or [
        index for index, candidate in enumerate(known) if _as_word(candidate) == folded
    ]


def _as_word(header: str) -> str:
    return re.sub(r"\W+", "_", header.casefold()).strip("_")


def nearest(name: Node, known: Sequence[str]) -> str:
    """A suggestion, or else what there is."""
    listed = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
    return suggestion(name.text, known) or (f" There are: {listed}." if known else "")


def new_name(name: Node) -> str:
    """The name of something being declared."""
    if not name.text or name.text.startswith("$"):
        raise name.error('A name cannot be empty or start with "$".')
    return name.text


def unused(name: str, taken: Collection[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        # Many columns of one name must not each count from the start.
        number = number + 1 if number < 20 else max(number + 1, len(taken))
        candidate = f"{name}_{number}"
    return candidate


def refuse_repeats(names: Sequence[Node], noun: str) -> None:
    seen = set()
    for name in names:
        key = name.text if name.kind == "QUOTED" else name.text.casefold()
        if key in seen or name.text in seen:
            raise name.error(f'The {noun} "{name.text}" appears twice.')
        seen |= {key, name.text}
