"""What a user can say about a file where the file itself leaves it open."""

import codecs
from dataclasses import dataclass
from typing import Any

from gridcep.formats.values.times import EPOCH_UNITS
from gridcep.model.errors import ProgramError
from gridcep.model.time import zone

MEGABYTE = 1 << 20


@dataclass(frozen=True)
class ReadOptions:
    """None means: find it out from the file."""

    timezone: str = "UTC"
    date_order: str | None = None
    epoch_unit: str | None = None
    # Names for the leading columns.
    columns: tuple[str, ...] | None = None
    decimal: str | None = None
    separator: str | None = None
    encoding: str | None = None
    # Bytes of rows that are sorted in memory; more than that go to disk.
    sort_memory: int = 64 * MEGABYTE

    def __post_init__(self) -> None:
        if self.timezone != "UTC":
            zone(self.timezone)
        _check("date order", self.date_order, ("dmy", "mdy"))
        _check("epoch unit", self.epoch_unit, tuple(EPOCH_UNITS))
        _check("decimal mark", self.decimal, (".", ","))
        separator = self.separator
        if separator is not None and not _is_separator(separator):
            raise ProgramError(
                f'The separator must be one ASCII character, such as ";", and not "{separator}".'
            )
        if self.columns is not None:
            object.__setattr__(self, "columns", _names(self.columns))
        if not isinstance(self.sort_memory, int | float) or self.sort_memory <= 0:
            raise ProgramError("The memory for sorting must be a number above 0.")
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
            except (LookupError, TypeError, ValueError):
                raise ProgramError(f'There is no encoding "{self.encoding}". Try utf-8 or cp1252.') from None


def _names(columns: Any) -> tuple[str, ...]:
    try:
        return tuple(map(str.strip, columns.split(",") if isinstance(columns, str) else columns))
    except TypeError:
        raise ProgramError("The columns must be a list of names.") from None


def _is_separator(text: object) -> bool:
    return isinstance(text, str) and len(text) == 1 and text.isascii() and text not in '"\r\n\0'


def _check(what: str, value: str | None, allowed: tuple[str, ...]) -> None:
    if value is not None and value not in allowed:
        choices = " or ".join(f'"{choice}"' for choice in allowed)
        raise ProgramError(f'The {what} must be {choices}, and not "{value}".')
