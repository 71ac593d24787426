"""MATCH_RECOGNIZE."""

from collections.abc import Collection
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import Vector, flags, list_lengths, lists
from gridcep.compute.evaluate import holds
from gridcep.matcher.attempts import Found
from gridcep.matcher.bytecode import Cell
from gridcep.matcher.cells import Layout
from gridcep.matcher.failure import KeyFailure
from gridcep.matcher.kernel import Rows
from gridcep.matcher.machine import Machine
from gridcep.matcher.measures import END, SLOT, START, Matches, Measures, marks_of
from gridcep.matcher.observer import Observer
from gridcep.matcher.pattern_reporter import PatternReporter
from gridcep.matcher.program import compile_pattern
from gridcep.matcher.rules import choose_rules
from gridcep.matcher.tables import Tables
from gridcep.matcher.threads import Threads
from gridcep.model.events import Batch, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.operators.contract import Multiplier, Outlook
from gridcep.operators.key_faults import Isolating, KeyFaults
from gridcep.operators.keyed import key_table, slots_of
from gridcep.operators.owners import Owners
from gridcep.plan.match import Match
from gridcep.plan.prefilters import gaps
from gridcep.state.tables import Columns, by_key, enter, number_columns, numbers_in, value_columns, values_in
from gridcep.state.tracking import PART_SLOTS, Slots, Tracker

if TYPE_CHECKING:
    from gridcep.shedding.worth import Worth

MAX_THREADS = 250_000

# A condition that is not compiled may make a text or a list for each row, and only a push's end frees them.
_ROWS_PER_SLOW_PUSH = 1024
# The steps of threads in one slice of work, and in one where conditions are not compiled.
_SLICE, _SLOW_SLICE = 32_768, 128
# The machine tells this many labels apart when it counts progress.
_COUNTED_LABELS = 63
# Room for this many rows is not worth giving back.
_SPARE_ROWS = 16_384
# What is saved of a key, by the machine's names for it: its rows before the oldest attempt, how many of the
# others lie in a match, how many matches it has had, and whether it runs wide.
_KEY = {"behind": "settled", "covered": "covered", "number": "matches", "wide": "wide"}


class MatchOperator(Isolating, Multiplier):
    def __init__(self, stage: Match) -> None:
        super().__init__()
        self._stage = stage
        self._isolating = False
        self.key_names = stage.partition_by
        self._start_empty()

    def _start_empty(self) -> None:
        stage = self._stage
        self._program = program = compile_pattern(stage.pattern, stage.place)
        self._layout = layout = Layout()
        self._measures = Measures(stage, program, layout)
        self._tables = tables = Tables(stage, program, layout)
        self._rules = choose_rules(stage, program, tables, self._measures)
        self._rows = Rows(len(layout.columns))
        self._threads = Threads(tables, tables.assembler.evaluator(self._rows), MAX_THREADS, self._too_many)
        self._found = Found(asdict(self._rules), self._rows, self._threads, self._deliver)
        skips = marks_of(program, stage.skip_variables).view(np.uint8)
        self._machine = Machine(asdict(self._rules), self._found, tables.probes, skips, self._cannot_skip)
        self._machine.by_key, self._machine.isolating = self.owners is not None, self._isolating
        self._faults = KeyFaults(stage.input_schema, stage.partition_by, stage.place)
        self._keys = key_table(stage.input_schema, stage.partition_by)
        self._machine.calls_python = tables.assembler.calls_python
        self._falls_back = tables.assembler.falls_back
        self._relevance = stage.prefilter
        # The variables whose rows are dropped ahead of the machine, so that it cannot count them.
        self._gaps = set() if self._relevance is None else gaps(stage.pattern)
        self._needed = sorted(
            {*stage.partition_by, *(name for expr in layout.columns for name in expr.columns())}
        )
        # For each variable whose condition is one stored column: that column, and how many events fitted.
        self._verdicts = {
            program.variables[label]: test.column
            for label, test in tables.conditions.items()
            if isinstance(test, Cell) and not test.offset
        }
        self._fitted = dict.fromkeys(self._verdicts, 0)
        self._ready: list[Batch] = []
        self._promised = BEGINNING
        self._tracker = Tracker()
        # The keys to shed next, the least promising first.
        self._victims = np.empty(0, np.int32)

    @property
    def work(self) -> int:
        """How often a thread has been shown a row."""
        return int(self._threads.work)

    @property
    def behind(self) -> bool:
        due = self._machine.next_deadline()
        is_due = bool(self._ready) or (due is not None and due <= self.now)
        return self._machine.is_paused() or (is_due and self.owners is None)

    def push_some(self, batch: Batch) -> tuple[list[Batch], int]:
        if self._falls_back:
            batch = batch.slice(0, _ROWS_PER_SLOW_PUSH)
        self._allow_a_slice()
        wanted = None if self._relevance is None else flags(holds(self._relevance, batch))
        rows = batch if wanted is None else batch.select(self._needed).filter(wanted)
        if (set_aside := self._faults.concern(rows)) is not None:
            rows = rows.filter(~set_aside)
        taken = batch.num_rows
        if (
            rows.num_rows
            and (fed := self._feed(rows, slots_of(self._keys, rows, self._stage.partition_by)))
            < rows.num_rows
        ):
            fed = fed if set_aside is None else int(np.flatnonzero(~set_aside)[fed])
            taken = fed if wanted is None else int(np.flatnonzero(wanted)[fed])
            set_aside = None if set_aside is None else set_aside[:fed]
        if set_aside is not None:
            self._faults.dropped += int(np.count_nonzero(set_aside))
        if self.lossy:
            self._worth.note_events(batch.slice(0, taken))
        if self.owners is None:
            self.now = max(self.now, int(times(batch)[taken - 1]))
            self._machine.advance(self.now)
        return self._results(), taken

    def advance(self, watermark: int) -> list[Batch]:
        self.now = max(self.now, watermark)
        self._allow_a_slice()
        self._machine.advance(self.now)
        return self._results()

    def finish(self) -> list[Batch]:
        self._machine.allow(None)
        self._machine.finish(self._keys.live())
        return self._results()

    def watermark(self) -> int:
        if not self._ready:
            self._promised = max(self._promised, min(self.now, self._machine.earliest_result()))
        return self._promised

    def deadline(self) -> int | None:
        return self.now if self._ready else self._machine.next_deadline()

    def keep_time_by_device(self, owners: Owners) -> None:
        super().keep_time_by_device(owners)
        self._machine.by_key = True

    def advance_devices(self, devices: NDArray[np.int32], times: NDArray[np.int64]) -> list[Batch]:
        assert self.owners is not None
        self._allow_a_slice()
        slots, places = self.owners.slots(devices)
        self._machine.advance_keys(slots, times[places])
        return self._results()

    def outlook(self, devices: NDArray[np.int32]) -> Outlook:
        assert self.owners is not None
        slots, places = self.owners.slots(devices)
        moments = self._machine.outlook(slots, places, len(devices))
        if self._ready:
            # Shedding has settled results. Their keys may be gone, so any device's turn is to bring them out.
            np.minimum(moments, min(int(times(batch).min()) for batch in self._ready), out=moments)
        return Outlook(*moments)

    def isolate_keys(self) -> None:
        self._isolating = self._machine.isolating = True

    def observe(self, observer: Observer) -> None:
        self._machine.reporter = PatternReporter(self._found, observer, self._measures.seq_column)
        # An observer wants to know of the rows in gaps too.
        self._relevance = None

    def report_open(self) -> None:
        if self._machine.reporter is not None:
            self._machine.report_open(self._keys.live())

    def held(self) -> int:
        """Every attempt holds the row that it starts at, and a key without rows counts as one."""
        return max(int(self._rows.count), len(self._keys))

    def shed(self, count: int) -> int:
        """Gives up attempts. What PREV, ^ and MATCH_NUMBER need of a key goes only when none is left."""
        before, lost = self.held(), []
        self._allow_a_slice()
        while (excess := count - before + self.held()) > 0:
            if not len(self._victims):
                self._victims = self._least_promising(excess)
            if not len(self._victims):
                break
            visited = self._machine.abandon(
                self._victims, excess, self.now if self.owners is None else BEGINNING
            )
            slots, self._victims = self._victims[:visited], self._victims[visited:]
            lost.append(self._keys.keys(slots))
            self._tidy()
        if lost and self._stage.partition_by:
            self.shed_keys = pa.concat_batches(
                [pa.record_batch(keys, names=self._stage.partition_by) for keys in lost]
            )
        return before - self.held()

    @property
    def rated_by(self) -> Collection[str]:
        return self._worth.outline.columns

    def usefulness(self, batch: Batch) -> NDArray[np.float64]:
        return self._worth.of_events(
            batch, lambda keys, count: self._machine.awaiting(self._keys.find(keys, count))
        )

    def progress(self) -> list[tuple[str, int]]:
        steps = []
        for label, name in enumerate(self._program.variables[:_COUNTED_LABELS]):
            if name in self._gaps:
                continue
            if name in self._fitted:
                steps.append((f"events that fit {name}", self._fitted[name]))
            steps.append((f"attempts that reached {name}", int(self._machine.reach_array[label])))
        return steps

    def snapshot(self) -> State:
        """Holds no threads: they follow from the rows, and `restore` runs each key's attempts again."""
        # Arrays grow by an eighth and never shrink, so room for twice the state is what a past burst left.
        if len(self._rows.cell_array) > max(2 * self.held(), _SPARE_ROWS) and not self.behind:
            self._shrink()
        return self._state()

    def restore(self, state: State) -> None:
        super().restore(state)
        counts, machine = state["counts"], self._machine
        self._promised, self._ready, self._fitted = (
            state["promised"],
            list(state["results"]),
            dict(counts["fitted"]),
        )
        for rows in state["tables"]["keys"]:
            slots, values = self._reserved(enter(self._keys, rows)), values_in(rows)
            settled, *others = numbers_in(rows, list(_KEY.values())).T
            for field, saved in zip(list(_KEY)[1:], others, strict=True):
                machine.key_array[field][slots] = saved
            sizes = np.column_stack([settled, list_lengths(values[0]) - settled])
            machine.restore(slots, self._layout.load([each.flatten() for each in values]), sizes)
        machine.reach_array[: len(counts["reached"])] = counts["reached"]
        if self.owners is not None:
            self.owners.clear()
            live = self._keys.live()
            for first in range(0, len(live), PART_SLOTS):
                self._name_owners(live[first : first + PART_SLOTS])
        # A key that was saved between two slices may have come to results now.
        self._found.flush()
        if machine.failures:
            self._tidy()

    def _state(self) -> State:
        state: State = super().snapshot() | {"promised": self._promised, "results": self._ready}
        state["tables"]["keys"] = by_key(self._tracker, self._keys, self._saved, self.held())
        reached = self._machine.reach_array[: len(self._program.variables)].tolist()
        state["counts"] |= {"fitted": self._fitted, "reached": reached}
        return state

    def _saved(self, slots: Slots) -> Columns:
        """The values are lists of the key's rows, one for each column of the layout."""
        machine = self._machine
        if machine.changed is None:
            machine.changed = []
        keys = machine.key_array.take(slots)
        sizes = keys["behind"] + keys["scanned"] + keys["ahead"]
        cells = self._rows.cell_array.take(machine.chains(slots)[: sizes.sum()], axis=0)
        records = number_columns(list(_KEY.values()), np.column_stack([keys[field] for field in _KEY]))
        return records | value_columns([lists(sizes, values) for values in self._layout.save(cells)])

    def _shrink(self) -> None:
        """Moves to arrays of the state's own size, by the way of a recovery."""
        before, state = dict(vars(self)), self._state()
        state["tables"]["keys"] = list(state["tables"]["keys"])
        try:
            self._start_empty()
            self.restore(state)
        except Exception:
            # A pattern that has failed fails again on the same rows, which must not stop a checkpoint.
            vars(self).update(before)

    @cached_property
    def _worth(self) -> "Worth":
        from gridcep.shedding.outline import outline_pattern
        from gridcep.shedding.worth import Worth

        return Worth(outline_pattern(self._stage, self._program, self._tables, self._layout))

    def _allow_a_slice(self) -> None:
        self._machine.allow((_SLOW_SLICE if self._falls_back else _SLICE) if self.sliced else None)

    def _feed(self, rows: Batch, slots: Vector) -> int:
        """Says how many the machine took."""
        staged = self._layout.stage(rows)
        taken: int = self._machine.push(self._reserved(slots), staged)
        self._name_owners(slots[:taken])
        for name, index in self._verdicts.items():
            self._fitted[name] += int(np.count_nonzero(staged[index, :taken] == 1))
        return taken

    def _reserved(self, slots: Vector) -> Vector:
        self._machine.reserve(int(slots.max()) + 1)
        return slots

    def _name_owners(self, slots: Vector) -> None:
        if self.owners is not None and len(new := self._machine.take_new(slots)):
            self.owners.assign(new, pa.record_batch(self._keys.keys(new), names=self._stage.partition_by))

    def _deliver(self, cells: Vector, marks: Vector, matches: Vector) -> None:
        # Results may share memory with `matches`, which the machine fills again.
        found = Matches(cells, marks, matches.copy(), self._rules.one_row)
        if len(found.shown):
            self._ready.append(self._measured(found))
        if self.lossy:
            self._learn(cells, marks, matches)

    def _measured(self, found: Matches) -> Batch:
        columns = [*self._keys.keys(found.matches[:, SLOT]), *self._measures.compute(found)]
        return pa.RecordBatch.from_arrays(columns, schema=self._stage.schema)

    def _learn(self, cells: Vector, marks: Vector, matches: Vector) -> None:
        matches = matches[matches[:, END] > matches[:, START]]
        rows, time = np.flatnonzero(marks >= 0), cells[:, self._rules.time_column]
        slots = np.repeat(matches[:, SLOT], matches[:, END] - matches[:, START])
        roles = np.minimum(marks[rows] >> 1, len(self._worth.outline.follows) - 1)
        durations = time[matches[:, END] - 1] - time[matches[:, START]]
        self._worth.note_matches(roles, self._described(slots, cells[rows]), durations)

    def _described(self, slots: Vector, cells: Vector) -> list[pa.Array]:
        """Rows as `Worth` takes them."""
        layout, features = self._layout, self._worth.outline.features
        values = (layout.pool.decode(cells[:, layout.column(each)], each.type) for each in features)
        return [*self._keys.keys(slots), *values]

    def _results(self) -> list[Batch]:
        self._tidy()
        results, self._ready = self._ready, []
        return results

    def _tidy(self) -> None:
        self._found.flush()
        if changed := self._machine.changed:
            self._tracker.touch(np.array(changed))
            changed.clear()
        if self._machine.failures:
            self._note_failures()
        if len(idle := self._machine.take_idle()):
            # In order, so that the slots of later keys are the same on any number of threads.
            self._keys.release(np.sort(idle))
            if len(self._victims):
                self._victims = self._victims[~np.isin(self._victims, idle)]
            if self.owners is not None:
                self.owners.release(idle)
        self._layout.pool.tidy(self._cells_in_use)

    def _note_failures(self) -> None:
        machine = self._machine
        slots, causes = zip(*machine.failures, strict=True)
        self._faults.dropped += machine.dropped
        machine.failures, machine.dropped = [], 0
        self._faults.add(self._keys.keys(slots), list(causes))

    def _cells_in_use(self) -> Vector:
        """Registers go in whatever their type or use, which at worst keeps a text for longer."""
        stored = self._rows.cell_array[np.ix_(self._rows.ids(), self._layout.pooled())]
        return np.concatenate([stored.ravel(), self._threads.register_array.ravel()])

    def _least_promising(self, count: int) -> Vector:
        """Keys by what their oldest attempt is worth for the rows that they hold, and then by its age."""
        records = self._machine.key_array
        slots = np.flatnonzero(records["head"] >= 0).astype(np.int32)
        if not len(slots):
            return np.flatnonzero((records["last"] >= 0) | (records["number"] > 0)).astype(np.int32)[:count]
        slots = np.ascontiguousarray(self._worth.sample(slots, count))
        keys = records.take(slots)
        starts = self._rows.cell_array[keys["head"]]
        began, done = (
            starts[:, self._rules.time_column],
            np.maximum(1, np.bitwise_count(self._machine.reached(slots))),
        )
        worth = self._worth.of_attempts(
            self._described(slots, starts), done.astype(np.int64), self.now - began
        )
        crowding = np.maximum(1, (keys["scanned"] + keys["ahead"]) / done)
        return np.asarray(slots[np.lexsort((began, worth / crowding))[: max(count, len(slots) // 16)]])

    def _too_many(self) -> KeyFailure:
        return KeyFailure(
            f"The pattern has more than {MAX_THREADS:,} ways to go on for one key. Add or shorten WITHIN, or "
            "write the conditions so that fewer variables fit the same row.",
            self._stage.place,
        )

    def _cannot_skip(self, is_absent: bool) -> KeyFailure:
        target = " or ".join(self._stage.skip_variables)
        cause = f"a match has no row of {target}" if is_absent else "that is the first row of the match"
        return KeyFailure(
            f"AFTER MATCH SKIP TO {self._stage.skip.name} {target} failed: {cause}. "
            "Skip to a variable that every match has after its first row, or TO NEXT ROW.",
            self._stage.place,
        )
