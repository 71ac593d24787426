"""What a user can say about a file where the file itself leaves it open."""

import codecs
from dataclasses import dataclass, fields
from datetime import date
from typing import Any

from gridcep.formats.values.time_formats import is_time_format
from gridcep.formats.values.times import EPOCH_UNITS
from gridcep.model.errors import ProgramError
from gridcep.model.time import zone

MEGABYTE = 1 << 20


@dataclass(frozen=True, repr=False)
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
    # The line of the header; 0 for none.
    header_row: int | None = None
    # A format of `strptime`, or "excel".
    time_format: str | None = None
    # The day of times that have none, as 2024-03-14.
    date: str | None = None
    # More values that stand for NULL, in any column.
    null: tuple[str, ...] | None = None
    sheet: str | None = None
    # The file in a ZIP archive.
    member: str | None = None
    # Set if `timezone` was given for this very input, so that it counts for more than a column's name.
    own_timezone: bool | None = None

    def __repr__(self) -> str:
        """A checkpoint's fingerprint has it, so the options after `sort_memory` show only when set."""
        values = [(option.name, getattr(self, option.name)) for option in fields(self)]
        shown = [
            f"{name}={value!r}" for at, (name, value) in enumerate(values) if at < 8 or value is not None
        ]
        return f"ReadOptions({', '.join(shown)})"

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
        if self.header_row is not None and (type(self.header_row) is not int or self.header_row < 0):
            raise ProgramError("The header row must be a line's number, or 0 for none.")
        if self.time_format is not None and not is_time_format(self.time_format):
            raise ProgramError(
                f'The time format must be like "%d.%m.%Y %H:%M", or "excel", and not "{self.time_format}".'
            )
        if self.date is not None:
            object.__setattr__(self, "date", _day(self.date))
        if self.null is not None:
            marks = self.null if isinstance(self.null, list | tuple | set) else [self.null]
            object.__setattr__(self, "null", tuple(str(mark).strip() for mark in marks))
        if not (isinstance(self.sheet, str | None) and isinstance(self.member, str | None)):
            raise ProgramError("A sheet, or a member of an archive, is chosen by its name.")
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
            except (LookupError, TypeError, ValueError):
                raise ProgramError(f'There is no encoding "{self.encoding}". Try utf-8 or cp1252.') from None


def separator_named(text: str) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text.lower(), text)


def _names(columns: Any) -> tuple[str, ...]:
    try:
        return tuple(map(str.strip, columns.split(",") if isinstance(columns, str) else columns))
    except TypeError:
        raise ProgramError("The columns must be a list of names.") from None


def _day(text: object) -> str:
    try:
        return date.fromisoformat(str(text)).isoformat()
    except ValueError:
        raise ProgramError(f'The date must be like 2024-03-14, and not "{text}".') from None


def _is_separator(text: object) -> bool:
    return isinstance(text, str) and len(text) == 1 and text.isascii() and text not in '"\r\n\0'


def _check(what: str, value: str | None, allowed: tuple[str, ...]) -> None:
    if value is not None and value not in allowed:
        choices = " or ".join(f'"{choice}"' for choice in allowed)
        raise ProgramError(f'The {what} must be {choices}, and not "{value}".')
