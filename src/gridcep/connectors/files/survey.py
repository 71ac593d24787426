"""What is known of one file: first from a sample, then from all its rows if that falls short."""

import contextlib
import re
from collections.abc import Collection, Sequence

import pyarrow as pa

from gridcep.connectors.files.stored import StoredFile
from gridcep.formats.chunks import BLOCK_BYTES, SAMPLE_BYTES, Fault, Format
from gridcep.formats.delimited import Delimited
from gridcep.formats.json_records import JsonRecords, is_json
from gridcep.formats.lines import TextFile
from gridcep.formats.options import ReadOptions
from gridcep.formats.profile import Kind, Profile, date_order_of, decimal_of
from gridcep.formats.values.conversion import find_name
from gridcep.model.errors import DataError, Place
from gridcep.model.types import TEXT

_FOREIGN = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through zstdcat",
    b"SQLite format 3": "a database; export the table as CSV",
    b"ARROW1\0": "an Arrow file; save it as Parquet",
    b"%PDF-": "a PDF document",
    b"<?xml": "XML; convert it to CSV or JSON",
    b"<!DOCTYPE": "a web page",
}
_CLOCK_NAME = r"(?i)time|hour|clock|zeit|heure|hora|tijd|^ora$|^tid$|start|von|from"


class Survey:
    def __init__(self, stored: StoredFile, options: ReadOptions) -> None:
        self.stored = stored
        self.format = _open_format(stored, options)
        self._options = options
        self._profiles: dict[str, Profile] = {}
        # The types that the file itself gives its columns, where those are final.
        self.own_types: dict[str, pa.DataType] = {}
        # The columns whose profiles cover every row.
        self._covered: set[str] = set()
        self.first_fault: Fault | None = None
        self.is_complete = self._sample()
        self._sum_up()

    @property
    def names(self) -> list[str]:
        return self.format.names

    def profile(self, name: str) -> Profile:
        return self._profiles.get(name) or Profile()

    def covers(self, name: str | None) -> bool:
        return self.is_complete or name in self._covered or (name is None and self.format.has_fixed_columns)

    def cover(self, names: Collection[str | None] | None = None) -> None:
        """Profiles these columns, or all, from every row. None among them is one that was not seen yet."""
        todo = [name for name in (self.names if names is None else names) if not self.covers(name)]
        if self.is_complete or not (todo or names is None):
            return
        everything = names is None or not self.format.has_fixed_columns
        fresh: dict[str, Profile] = {}
        wanted = None if everything else {name: TEXT for name in todo if name}
        for chunk in self.format.chunks(wanted, BLOCK_BYTES):
            for name, column in chunk.columns.items():
                fresh.setdefault(name, Profile()).add(column, chunk.lines)
        self._profiles.update(fresh)
        self._covered.update(wanted or ())
        self.is_complete = everything
        self._sum_up()

    def locate(self, name: str, declared: Sequence[str] = ()) -> str | None:
        """The file's own name for a column."""
        if self.format.nameless and name in declared:
            position = declared.index(name)
            return self.names[position] if position < len(self.names) else None
        return name if name in self._profiles else find_name(name, self.names)

    def decimal(self, name: str) -> str | None:
        """As the user says, or else as the column shows, or else as the file's other columns do."""
        return self._options.decimal or decimal_of([self.profile(name)]) or self._usual_decimal

    def date_order(self, name: str) -> str | None:
        return self._options.date_order or date_order_of([self.profile(name)]) or self._usual_date_order

    def _sum_up(self) -> None:
        profiles = list(self._profiles.values())
        self._usual_decimal, self._usual_date_order = decimal_of(profiles), date_order_of(profiles)
        self.date_and_clock = self._find_date_and_clock()

    def _find_date_and_clock(self) -> tuple[str, str] | None:
        """A column of dates and one of times of day, which together give each row's time."""
        dates = [name for name in self.names if self.profile(name).is_mostly(Kind.DATE)]
        clocks = [name for name in self.names if self.profile(name).is_mostly(Kind.CLOCK)]
        if self.format.has_fixed_columns and not any(profile.kinds for profile in self._profiles.values()):
            dates, clocks = (
                [name for name in self.names if name.lower() == word] for word in ("date", "time")
            )
        for date in dates:
            for clock in sorted(clocks, key=lambda name: self.names.index(name) < self.names.index(date)):
                if re.search(_CLOCK_NAME, clock) or self.names.index(clock) == self.names.index(date) + 1:
                    return date, clock
        return None

    def _sample(self) -> bool:
        """Returns whether the sample was the whole file."""
        rows = 0
        with contextlib.closing(self.format.chunks(None, SAMPLE_BYTES)) as chunks:
            for chunk in chunks:
                for name, column in chunk.columns.items():
                    self._profiles[name] = profile = self.profile(name)
                    profile.add(column, chunk.lines)
                    if self.format.has_types:
                        self.own_types[name] = column.type
                self.first_fault = self.first_fault or min(chunk.faults, default=None)
                rows += len(chunk.lines)
                if rows >= 50 and not chunk.last:
                    return False
        return True


def _open_format(stored: StoredFile, options: ReadOptions) -> Format:
    with stored.open() as stream:
        start = stream.read(4096)
    if start.startswith(b"PAR1") and not start[4:8].decode("latin-1").isprintable():
        from gridcep.formats.parquet import Parquet

        return Parquet(stored)
    file = TextFile(stored, start, options.encoding)
    foreign = next((what for magic, what in _FOREIGN.items() if start.startswith(magic)), None)
    controls = len(file.start) - len(file.start.translate(None, bytes([*range(1, 9), *range(14, 27)])))
    if foreign or (controls > 10 and controls * 25 > len(file.start) and not options.separator):
        what = foreign or "not text, nor any format that gridcep reads: CSV, JSON and Parquet"
        raise DataError(f"This file is {what}.", Place(stored.label))
    return JsonRecords(file) if is_json(file.start) and not options.separator else Delimited(file, options)
