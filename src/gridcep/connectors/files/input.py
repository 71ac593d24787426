"""Files as one stream of events in time order.

Reading is optimistic: types and spellings come from a sample, and the rows are taken to be in order.
When a later row casts doubt on that, the whole input is surveyed. If the sample did mislead, `Reread`
tells the driver to start again, and the next pass rests on what is true of every row.
"""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from gridcep.connectors.files.inference import Inference
from gridcep.connectors.files.prefilter import passing, pruned_chunks
from gridcep.connectors.files.sorting import sort_by_time
from gridcep.connectors.files.stored import StoredFile, expand
from gridcep.connectors.files.survey import Survey
from gridcep.formats.chunks import BLOCK_BYTES, Chunk, Fault
from gridcep.formats.converters import Converter
from gridcep.formats.options import ReadOptions
from gridcep.formats.profile import Fallback
from gridcep.formats.values.arrays import Longs
from gridcep.formats.values.events import Rows, duplicate_key, stored_fields
from gridcep.formats.values.folds import resolve_folds_in_stream
from gridcep.model.errors import DataError, Place
from gridcep.model.events import LINE_BITS, SEQ, Batch, Reject, concat, seqs, times
from gridcep.model.expr import Expr
from gridcep.model.time import BEGINNING
from gridcep.model.types import TEXT
from gridcep.plan.basic import Source

OnReject: TypeAlias = Callable[[Reject], None]

# Input this small is sorted without asking, which is cheaper than the risk of a second pass.
_SMALL_BYTES = 4 << 20


class Reread(Exception):
    """Discard the batches and rejects so far, ask for the schema again, and read again."""


class FileInput:
    def __init__(
        self, name: str, paths: Sequence[str | os.PathLike[str]], options: ReadOptions | None = None
    ) -> None:
        self._files = [StoredFile(path, options.member if options else None) for path in expand(paths)]
        self._prepare(name, options or ReadOptions(), sum(file.size for file in self._files))

    def _prepare(self, name: str, options: ReadOptions, size: int) -> None:
        self.name, self._options, self._size = name, options, size
        self._must_sort = self._size <= _SMALL_BYTES
        # The last question put to `schema`, and its answer.
        self._asked: tuple[str | None, bool] = (None, False)
        self._answer: pa.Schema | None = None
        self._files_done = 0
        self._time_notes: list[str] = []
        # The labels of the files from which the latest pass has accepted a row.
        self.accepted_from: set[str] = set()
        # If set, `batches` may leave out the rows that fail it. It counts those of the latest pass.
        self.prefilter: Expr | None = None
        self.filtered_out = 0

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self._files]

    @cached_property
    def _surveys(self) -> list[Survey]:
        return [Survey(file, self._options) for file in self._files]

    @cached_property
    def _inference(self) -> Inference:
        return Inference(self._surveys, self._options)

    @property
    def fraction_read(self) -> float:
        done = self._files_done
        current = sum(file.position for file in self._files[done : done + 1])
        return min(1.0, (sum(file.size for file in self._files[:done]) + current) / max(self._size, 1))

    def schema(self, time_column: str | None = None, needs_real_time: bool = False) -> pa.Schema:
        """All the columns, as far as is known."""
        if not any(survey.names for survey in self._surveys):
            if fault := self._surveys[0].first_fault:
                raise DataError(
                    f"No row can be read: {fault.cause}.", Place(self._surveys[0].stored.label, fault.line)
                )
            raise DataError(
                f"The file has neither a header nor rows, so the columns of {self.name} are unknown. "
                "Declare the stream to accept such a file.",
                Place(self._surveys[0].stored.label),
            )
        self._asked = (time_column, needs_real_time)
        self._answer = self._inference.schema(*self._asked)
        return self._answer

    def settle(self, only_names: bool = False) -> bool:
        """Surveys every row of every column. Returns whether that changes the schema."""
        if only_names and all(survey.covers(None) for survey in self._surveys):
            return False
        self._inference.cover_all()
        return self._answer is not None and self._answer != self._inference.schema(*self._asked)

    def fallback(self, column: pa.Field) -> Fallback:
        return self._inference.fallback(column)

    def zone_of(self, column: str) -> str:
        return self._inference.zone_of(column)

    @property
    def facts(self) -> dict[str, str]:
        """How the first file is read."""
        return self._surveys[0].facts

    @property
    def notes(self) -> list[str]:
        """What was assumed, and could have been otherwise. Each is told once, for the first file."""
        files: dict[str, list[str]] = {}
        for survey in self._surveys:
            for note in (*survey.notes, *self._time_notes):
                files.setdefault(note, []).append(survey.stored.label)
        others = {
            note: f" and {len(labels) - 1:,} more" * (len(labels) > 1) for note, labels in files.items()
        }
        return [f"{labels[0]}{others[note]}: {note}" for note, labels in files.items()]

    def declare(self, names: Sequence[str]) -> None:
        """All the declared columns, in order: a file without a header has them by position."""
        self._inference.declared = list(names)

    def batches(self, source: Source, on_reject: OnReject) -> Generator[Batch, None, None]:
        position = self.filtered_out = 0
        converters = self.converters(source)
        if self.prefilter is not None and not self._must_sort:
            yield from self._prefiltered(source, converters, self.prefilter, on_reject)
            return
        with contextlib.closing(self.in_order(source, converters, on_reject)) as batches:
            for batch in batches:
                numbers = pa.array(np.arange(position, position + batch.num_rows))
                position += batch.num_rows
                yield batch.set_column(batch.schema.get_field_index(SEQ), SEQ, numbers)

    def converters(self, source: Source) -> list[list[Converter]]:
        """How to read each file."""
        if source.declared and not self._inference.declared:
            self.declare([column.name for column in stored_fields(source)])
        self._inference.settle_doubts(source)
        self._require_same_types(source)
        self._inference.check(source)
        converters = self._inference.converters(source)
        self._time_notes = list(self._inference.notes(self.name, converters[0])) if converters else []
        return converters

    def in_order(
        self, source: Source, converters: list[list[Converter]], on_reject: OnReject
    ) -> Generator[Batch, None, None]:
        """By time, then file, then line. SEQ still holds the file and the line."""
        with contextlib.closing(self._in_file_order(source, converters, on_reject)) as unordered:
            batches = self._with_unique_keys(unordered, source) if source.key else unordered
            if source.time_column is not None:
                sort = self._must_sort or source.is_table
                batches = (
                    sort_by_time(batches, self._options.sort_memory) if sort else self._if_sorted(batches)
                )
            yield from batches

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _require_same_types(self, source: Source) -> None:
        if source.declared or self._answer is None:
            return
        schema = self._inference.schema(*self._asked)
        used = {column.name for column in stored_fields(source)}
        if [column for column in schema if column.name in used] != [
            c for c in self._answer if c.name in used
        ]:
            raise Reread
        # A query that reads every column also wants those that have come to light since.
        if used >= set(self._answer.names) and schema.names != self._answer.names:
            raise Reread

    def _if_sorted(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        latest = BEGINNING
        for batch in batches:
            latest = self._require_order(times(batch), latest)
            yield batch

    def _require_order(self, moments: Longs, latest: int) -> int:
        if moments[0] < latest or (moments[1:] < moments[:-1]).any():
            self._must_sort = True
            raise Reread
        return int(moments[-1])

    def _prefiltered(
        self, source: Source, converters: list[list[Converter]], condition: Expr, on_reject: OnReject
    ) -> Generator[Batch, None, None]:
        """The rows that are left have the positions, and move time on as far, as if none had been dropped."""
        self.accepted_from = set()
        position, latest = 0, BEGINNING

        def pass_over(count: int) -> None:
            nonlocal position
            position, self.filtered_out = position + count, self.filtered_out + count

        for index, file in enumerate(self._files):
            self._files_done, survey = index, self._surveys[index]
            wanted = _wanted(converters[index])
            if survey.facts["format"] == "Parquet" and not self._options.null:
                chunks = pruned_chunks(
                    survey, source, converters[index], wanted, condition, BLOCK_BYTES, pass_over
                )
            else:
                chunks = survey.chunks(wanted, BLOCK_BYTES)
            with contextlib.closing(self._rows(index, converters, source, on_reject, chunks)) as parts:
                for rows in resolve_folds_in_stream(parts, source.time_column):
                    self.accepted_from.add(file.label)
                    latest, count = self._require_order(rows.event_times(source), latest), len(rows)
                    keep = passing(condition, rows.columns).copy()
                    keep[0] = keep[-1] = True
                    if 2 * len(kept := np.flatnonzero(keep)) < count:
                        rows = rows.take(kept)
                    else:
                        kept = np.arange(count)
                    batch = rows.batch(source, file.stem, kept + position)
                    position += len(kept)
                    pass_over(count - len(kept))
                    yield batch
        self._files_done = len(self._files)

    def _with_unique_keys(self, batches: Iterable[Batch], source: Source) -> Iterator[Batch]:
        if not (parts := list(batches)):
            return
        table = concat(parts)
        if twins := duplicate_key(table, source):
            first, second = (self._place(int(seqs(table)[row])) for row in twins[:2])
            earlier = f"line {first.line}" if first.file == second.file else str(first)
            raise DataError(f"{source.name} already has a row with {twins[2]}, at {earlier}.", second)
        yield from parts

    def _place(self, seq: int) -> Place:
        index, line = divmod(seq, 1 << LINE_BITS)
        return Place(self._files[index].label, line)

    def _in_file_order(
        self, source: Source, converters: list[list[Converter]], on_reject: OnReject
    ) -> Generator[Batch, None, None]:
        self.accepted_from = set()
        for index, file in enumerate(self._files):
            self._files_done = index
            with contextlib.closing(self._rows(index, converters, source, on_reject)) as parts:
                for rows in resolve_folds_in_stream(parts, source.time_column):
                    self.accepted_from.add(file.label)
                    if self._options.timezone != "UTC":
                        # Times in a repeated hour are final only now.
                        rows.derive(source, None)
                    yield rows.batch(source, file.stem, rows.lines + (index << LINE_BITS))
        self._files_done = len(self._files)

    def _rows(
        self,
        index: int,
        converters: list[list[Converter]],
        source: Source,
        on_reject: OnReject,
        chunks: Generator[Chunk, None, None] | None = None,
    ) -> Generator[Rows, None, None]:
        survey = self._surveys[index]
        known_names = len(survey.names)
        chunks = chunks or survey.chunks(_wanted(converters[index]), BLOCK_BYTES)
        with contextlib.closing(chunks):
            for chunk in chunks:
                converted = [converter.apply(chunk) for converter in converters[index]]
                pairs = list(zip(converters[index], converted, strict=True))
                shaken = [
                    converter.target.name for converter, column in pairs if converter.is_shaken(chunk, column)
                ]
                if shaken or len(survey.names) > known_names:
                    self._reconsider(converters, source, shaken)
                    known_names = len(survey.names)
                rows = Rows(chunk.lines)
                for converter, column in pairs:
                    for row in rows.add(converter.target.name, column):
                        rows.causes[row] = converter.complaint(chunk, row)
                rows.derive(source, None)
                rows.require_time(source)
                for fault in _faults(chunk, rows):
                    on_reject(
                        Reject(source.name, Place(survey.stored.label, fault.line), fault.cause, fault.text)
                    )
                yield rows.accepted()

    def _reconsider(self, converters: list[list[Converter]], source: Source, shaken: list[str]) -> None:
        """Surveys the whole input. Goes on, with converters that are no longer tentative, if they hold."""
        self._inference.cover(source, shaken)
        self._inference.settle_doubts(source)
        self._require_same_types(source)
        settled = self._inference.converters(source)
        if settled != converters:
            raise Reread
        self._inference.check(source)
        converters[:] = settled


def _wanted(converters: Sequence[Converter]) -> dict[str, pa.DataType]:
    wanted: dict[str, pa.DataType] = {}
    for converter in converters:
        for column in filter(None, (converter.column, converter.clock)):
            wanted[column] = (
                converter.parse_as if wanted.get(column, converter.parse_as) == converter.parse_as else TEXT
            )
    return wanted


def _faults(chunk: Chunk, rows: Rows) -> list[Fault]:
    spoilt = (Fault(int(chunk.lines[row]), cause, chunk.text(row)) for row, cause in rows.causes.items())
    return sorted([*chunk.faults, *spoilt])
