"""What is known of one file: first from a sample, then from all its rows if that falls short."""

import contextlib
import re
from collections.abc import Collection, Generator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import flags
from gridcep.connectors.files.stored import StoredFile
from gridcep.formats.chunks import BLOCK_BYTES, SAMPLE_BYTES, Chunk, Fault, Wanted
from gridcep.formats.detection import open_format
from gridcep.formats.options import ReadOptions
from gridcep.formats.profile import Kind, Profile, date_order_of, decimal_of
from gridcep.formats.values.arrays import MIXED, only
from gridcep.formats.values.conversion import find_name
from gridcep.formats.values.numbers import read_doubles
from gridcep.model.types import DOUBLE, TEXT, is_number

_CLOCK_NAME = r"(?i)time|hour|clock|zeit|heure|hora|tijd|^ora$|^tid$|start|von|from"


class Survey:
    def __init__(self, stored: StoredFile, options: ReadOptions) -> None:
        self.stored = stored
        self.format = open_format(stored, options)
        self.facts, self.notes = self.format.facts, self.format.notes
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

    def chunks(self, wanted: Wanted, size: int) -> Generator[Chunk, None, None]:
        """The format's, with NULL for what the user has said stands for it."""
        marks = self._options.null
        with contextlib.closing(
            self.format.chunks(wanted and dict.fromkeys(wanted, TEXT) if marks else wanted, size)
        ) as chunks:
            for chunk in chunks:
                yield _without_nulls(chunk, marks) if marks else chunk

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
        for chunk in self.chunks(wanted, BLOCK_BYTES):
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
        self.pairs = self._find_pairs()
        self.date_and_clock = next(iter(self.pairs), None)

    def _find_pairs(self) -> list[tuple[str, str]]:
        """Columns of dates, each with one of times of day. The first pair gives each row's time."""
        dates = [name for name in self.names if self.profile(name).is_mostly(Kind.DATE)]
        clocks = [name for name in self.names if self.profile(name).is_mostly(Kind.CLOCK)]
        if self.format.has_fixed_columns and not any(profile.kinds for profile in self._profiles.values()):
            dates, clocks = (
                [name for name in self.names if name.lower() == word] for word in ("date", "time")
            )
        pairs = []
        for date in dates:
            for clock in sorted(clocks, key=lambda name: self.names.index(name) < self.names.index(date)):
                if re.search(_CLOCK_NAME, clock) or self.names.index(clock) == self.names.index(date) + 1:
                    pairs.append((date, clock))
                    clocks.remove(clock)
                    break
        return pairs

    def _sample(self) -> bool:
        """Returns whether the sample was the whole file."""
        rows = 0
        with contextlib.closing(self.chunks(None, SAMPLE_BYTES)) as chunks:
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


def _without_nulls(chunk: Chunk, marks: Sequence[str]) -> Chunk:
    columns = dict(chunk.columns)
    for name, values in columns.items():
        if values.type in (TEXT, MIXED):
            columns[name] = only(values, ~flags(pc.is_in(values, pa.array(marks, values.type))))
        elif is_number(values.type):
            figures = read_doubles(pa.array(marks, TEXT), ".").drop_null()
            columns[name] = only(values, ~flags(pc.is_in(values.cast(DOUBLE, safe=False), figures)))
    return replace(chunk, columns=columns)
