"""NEM12, in which Australian meters' data is exchanged: one row for each interval of each channel."""

import contextlib
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gridcep.formats.chunks import Chunk, Fault, Format, Wanted
from gridcep.formats.dialect import split_record
from gridcep.formats.lines import TextFile, shown
from gridcep.formats.values.arrays import row_text
from gridcep.model.errors import needing_extra
from gridcep.model.types import DOUBLE, TEXT, TIMESTAMP

_SCHEMA = pa.schema(
    [
        *((name, TIMESTAMP) for name in ("ts", "ends")),
        *((name, TEXT) for name in ("nmi", "channel")),
        ("value", DOUBLE),
        *((name, TEXT) for name in ("unit", "quality", "serial")),
    ]
)
# The market's clock is ten hours ahead of UTC all year.
_MARKET_TIME = timedelta(hours=10)
_BYTES_PER_ROW = 32


@dataclass
class _Day:
    """A 300 record, with the 200 record above it and the 400 records below."""

    line: int
    text: str
    records: list[list[str]] = field(default_factory=list)


class Nem12(Format):
    has_types = True

    def __init__(self, file: TextFile) -> None:
        super().__init__()
        self._file, self.names, self.notes = file, _SCHEMA.names, file.notes
        self.facts = {"format": "NEM12"}
        with needing_extra("nem12", f"{file.stored.label} is a NEM12 file, which"):
            from nemreader.nem_reader import parse_nem12_rows
        # What it would log is rejected here.
        logging.getLogger("nemreader").setLevel(logging.CRITICAL)
        self._parse = parse_nem12_rows

    def chunks(self, wanted: Wanted, size: int) -> Generator[Chunk, None, None]:
        rows: list[tuple[object, ...]] = []
        lines: list[int] = []
        faults: list[Fault] = []
        for day in self._days(size):
            if isinstance(day, Fault):
                faults.append(day)
            elif isinstance(read := self._intervals(day), str):
                faults.append(Fault(day.line, read, day.text))
            else:
                rows += read
                lines += [day.line] * len(read)
            if len(rows) * _BYTES_PER_ROW >= size:
                yield _chunk(rows, lines, faults, last=False)
                rows, lines, faults = [], [], []
        yield _chunk(rows, lines, faults, last=True)

    def _days(self, size: int) -> Iterator[_Day | Fault]:
        channel: list[str] = []
        day: _Day | None = None
        with contextlib.closing(self._file.blocks(size)) as blocks:
            for block in blocks:
                yield from block.faults
                for number, line in enumerate(block.data.split(b"\n")[:-1], block.first_line):
                    text = shown(line)
                    record = split_record(text, ",") or [""]
                    if day is not None and record[0] == "400":
                        day.records.append(record)
                        continue
                    if day is not None:
                        yield day
                    day = _Day(number, text, [channel, record]) if record[0] == "300" else None
                    if record[0] == "200":
                        channel = record
                    elif day is None and record[0] not in ("100", "500", "900") and text.strip(" ,"):
                        yield Fault(number, "not a record that NEM12 has here", text)
        if day is not None:
            yield day

    def _intervals(self, day: _Day) -> list[tuple[Any, ...]] | str:
        """The rows, or else why there are none."""
        channel, values = day.records[0], day.records[1][2:]
        if not channel:
            return "no 200 record says whose readings these are"
        try:
            ((nmi, channels),) = self._parse(day.records).readings.items()
            ((suffix, readings),) = channels.items()
            # The library takes a value that is no number for a missing one, and ignores any beyond a day's.
            if not readings or any(
                each.read_value is None and values[at] for at, each in enumerate(readings)
            ):
                return "the day has too few readings, or one that is not a number"
            if not readings[0].quality_method[:1].isalpha():
                return "the day has more readings than its 200 record allows"
            return [
                (
                    *(each.t_start - _MARKET_TIME, each.t_end - _MARKET_TIME, nmi, suffix, each.read_value),
                    *(each.uom, each.quality_method, each.meter_serial_number or None),
                )
                for each in readings
            ]
        except (ValueError, ArithmeticError, AttributeError) as error:
            return f"the day, or the 200 record above it, cannot be read: {error.__cause__ or error}"


def _chunk(rows: list[tuple[object, ...]], lines: list[int], faults: list[Fault], last: bool) -> Chunk:
    columns = {each.name: pa.array([row[at] for row in rows], each.type) for at, each in enumerate(_SCHEMA)}
    return Chunk(columns, np.array(lines, np.int64), faults, partial(row_text, columns), last)
