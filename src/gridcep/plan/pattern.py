"""The tree of a row pattern."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True)
class Anchor:
    at_start: bool


@dataclass(frozen=True)
class Concatenation:
    """Without parts it is the empty pattern."""

    tag: ClassVar[str] = "concatenation"

    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Alternation:
    tag: ClassVar[str] = "alternation"

    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Permutation:
    tag: ClassVar[str] = "permutation"

    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Exclusion:
    tag: ClassVar[str] = "exclusion"

    part: "Pattern"


@dataclass(frozen=True)
class Quantified:
    part: "Pattern"
    least: int
    most: int | None
    greedy: bool = True


Pattern = Variable | Anchor | Concatenation | Alternation | Permutation | Exclusion | Quantified


def variables_in(pattern: Pattern) -> list[str]:
    if isinstance(pattern, Variable):
        return [pattern.name]
    parts = [pattern.part] if hasattr(pattern, "part") else getattr(pattern, "parts", ())
    return [name for part in parts for name in variables_in(part)]
