"""Errors that say where, what, and what to do."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from gridcep.model.text import blanked

_EXCERPT_WIDTH = 100


@dataclass(frozen=True)
class Place:
    """A spot in a file. Lines and columns count from 1; 0 means unknown."""

    file: str
    line: int = 0
    column: int = 0
    length: int = 1
    line_text: str = ""

    def __str__(self) -> str:
        return ":".join([self.file, *(str(number) for number in (self.line, self.column) if number)])

    def excerpt(self) -> str:
        """The line with carets under the spot, cut to fit a terminal."""
        if not (self.line_text and self.column):
            return ""
        start = max(0, self.column - 1 - _EXCERPT_WIDTH // 2) if len(self.line_text) > _EXCERPT_WIDTH else 0
        shown = blanked(self.line_text[start : start + _EXCERPT_WIDTH])
        offset = self.column - 1 - start
        carets = "^" * max(1, min(self.length, len(shown) - offset))
        return f"\n  {shown}\n  {' ' * offset}{carets}"


@dataclass(frozen=True)
class Document:
    """A file's text, which turns offsets into places."""

    file: str
    text: str = field(repr=False)

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self._lines[:-1])]

    def place(self, offset: int, length: int = 1) -> Place:
        line = bisect_right(self._line_starts, offset)
        return Place(self.file, line, offset - self._line_starts[line - 1] + 1, length, self._lines[line - 1])


class Error(Exception):
    """The root of everything gridcep raises."""

    exit_status = 1

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message, place)
        self.message = message
        self.place = place

    @property
    def line(self) -> int | None:
        return (self.place.line or None) if self.place else None

    @property
    def column(self) -> int | None:
        return (self.place.column or None) if self.place else None

    def __str__(self) -> str:
        if self.place is None:
            return self.message
        return f"{self.place}: {self.message}{self.place.excerpt()}"


class DataError(Error):
    """Bad data, or a run that failed."""


class ProgramError(Error):
    """A bad program, or bad usage."""

    exit_status = 2


class RequirementError(Error):
    """Requirements that cannot be met."""

    exit_status = 3


def suggestion(name: str, known: Iterable[str]) -> str:
    """' Did you mean "x"?' for the nearest known name, or nothing."""
    import difflib

    spellings = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold()[:200], spellings, n=1, cutoff=0.55)
    return f' Did you mean "{spellings[nearest[0]]}"?' if nearest else ""


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of an optional library."""
    try:
        yield
    except ModuleNotFoundError:
        raise missing_extra(extra, purpose) from None


def missing_extra(extra: str, purpose: str) -> ProgramError:
    return ProgramError(
        f'{purpose} needs the "{extra}" extra. In a clone of gridcep: pip install ".[{extra}]"'
    )
