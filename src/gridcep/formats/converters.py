"""How one column of one file becomes a column of events, and when the rows show that to be mistaken."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gridcep.formats.chunks import CODED_TEXT, Chunk
from gridcep.formats.values.arrays import MIXED, as_text, cell
from gridcep.formats.values.conversion import (
    Converted,
    ParseOptions,
    complaint,
    convert,
    to_instants,
    to_moments,
    unguarded,
    without_marks,
)
from gridcep.formats.values.numbers import plain_integers
from gridcep.formats.values.times import add_clock, without_tight_ends
from gridcep.model.types import BIGINT, DOUBLE, NULL, TEXT

_PROBES = 9
_TYPED = r"(?i)[-+]?\d[-+\d.,:/ tz]*|true|false"


@dataclass(frozen=True)
class Converter:
    target: pa.Field
    # The file's name for the column; None if the file lacks it.
    column: str | None
    parsing: ParseOptions = field(default_factory=ParseOptions)
    # The column with the time of day, if `column` has only the date.
    clock: str | None = None
    # Whether values are written as ="0123".
    guarded: bool = False
    # The type in which the format may deliver the column. It changes the speed, never the values.
    parse_as: pa.DataType = field(default=TEXT, compare=False)
    # Whether it rests on a sample, so that later rows may overturn it.
    tentative: bool = field(default=False, compare=False)
    # Whether the column stays text however many whole numbers follow.
    has_ids: bool = field(default=False, compare=False)

    def apply(self, chunk: Chunk) -> Converted:
        values = self.raw(chunk)
        if values.type == CODED_TEXT:
            return Converted(values)
        if self.guarded and values.type == TEXT:
            values = unguarded(values)
        if self.clock is None:
            return convert(values, self.target.type, self.parsing)
        values = without_marks(values) if values.type in (TEXT, MIXED) else values
        clock = without_marks(convert(_column(chunk, self.clock), TEXT, self.parsing).values)
        clock = without_tight_ends(clock) if self.parsing.tight_intervals else clock
        return to_instants(
            add_clock(to_moments(values, self.parsing), clock), values, self.parsing.timezone, clock
        )

    def raw(self, chunk: Chunk) -> pa.Array:
        return _column(chunk, self.column)

    def complaint(self, chunk: Chunk, row: int) -> str:
        value = cell(self.raw(chunk), row)
        if self.clock:
            value = f"{as_text(value)} {_column(chunk, self.clock)[row].as_py() or ''}"
        return complaint(self.target.name, value, self.target.type, self.parsing)

    def is_shaken(self, chunk: Chunk, converted: Converted) -> bool:
        """Whether these rows suggest that the whole file would call for another converter."""
        if not self.tentative:
            return False
        values, target = self.raw(chunk), self.target.type
        if converted.bad is not None:
            return True
        if target == BIGINT and values.type == TEXT:
            # 1,234 is a whole number or not by the file's decimal mark.
            return plain_integers(values) is None and plain_integers(without_marks(values)) is None
        if not self.parsing.exact:
            return False
        return _outgrows(values.type, target) or (
            target == TEXT and _looks_typed(converted.values, self.has_ids)
        )


def _column(chunk: Chunk, name: str | None) -> pa.Array:
    return chunk.columns[name] if name in chunk.columns else pa.nulls(len(chunk.lines))


def _outgrows(found: pa.DataType, inferred: pa.DataType) -> bool:
    if pa.types.is_struct(found) and pa.types.is_struct(inferred):
        known = inferred.names
        return any(part.name not in known or _outgrows(part.type, inferred[part.name].type) for part in found)
    if pa.types.is_list(found) and pa.types.is_list(inferred):
        return _outgrows(found.value_type, inferred.value_type)
    if inferred == TEXT:
        return found not in (TEXT, NULL)
    return bool(found == MIXED or (inferred == BIGINT and found == DOUBLE))


def _looks_typed(text: pa.Array, has_ids: bool) -> bool:
    """A column that began with text may go on to be mostly numbers or times."""
    if not len(text):
        return False
    probes = text.take(np.linspace(0, len(text) - 1, _PROBES).astype(np.int64)).drop_null().to_pylist()
    typed = sum(bool(re.fullmatch(_TYPED, probe)) and not (has_ids and probe.isdigit()) for probe in probes)
    return 2 * typed > len(probes)
