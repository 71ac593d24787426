"""MATCH_RECOGNIZE."""

import heapq
from dataclasses import asdict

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
from gridcep.matcher.measures import SLOT, Matches, Measures, marks_of
from gridcep.matcher.observer import Observer
from gridcep.matcher.pattern_reporter import PatternReporter
from gridcep.matcher.program import ACCEPT, compile_pattern
from gridcep.matcher.rules import choose_rules
from gridcep.matcher.tables import Tables
from gridcep.matcher.threads import Threads
from gridcep.model.events import Batch, times
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.operators.contract import Outlook
from gridcep.operators.key_faults import Isolating, KeyFaults
from gridcep.operators.keyed import key_table, known_slots, slots_of
from gridcep.operators.owners import Owners
from gridcep.plan.match import Match
from gridcep.plan.prefilters import gaps, prefilters
from gridcep.state.tables import Columns, by_key, enter, number_columns, numbers_in, value_columns, values_in
from gridcep.state.tracking import PART_SLOTS, Slots, Tracker

MAX_THREADS = 250_000

# A condition that is not compiled may make a text or a list for each row, and only a push's end frees them.
_ROWS_PER_SLOW_PUSH = 1024
# The machine tells this many labels apart when it counts progress.
_COUNTED_LABELS = 63
# Room for this many rows is not worth giving back.
_SPARE_ROWS = 16_384
# What is saved of a key, by the machine's names for it: its rows before the oldest attempt, how many of the
# others lie in a match, how many matches it has had, and whether it runs wide.
_KEY = {"behind": "settled", "covered": "covered", "number": "matches", "wide": "wide"}


class MatchOperator(Isolating):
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
        tables = Tables(stage, program, layout)
        self._rules = choose_rules(stage, program, tables, self._measures)
        self._rows = Rows(len(layout.columns))
        self._threads = Threads(tables, tables.assembler.evaluator(self._rows), MAX_THREADS, self._too_many)
        self._found = Found(asdict(self._rules), self._rows, self._threads, self._deliver)
        skips = marks_of(program, stage.skip_variables).view(np.uint8)
        self._machine = Machine(asdict(self._rules), self._found, skips, self._cannot_skip)
        self._machine.by_key, self._machine.isolating = self.owners is not None, self._isolating
        self._faults = KeyFaults(stage.input_schema, stage.partition_by, stage.place)
        self._keys = key_table(stage.input_schema, stage.partition_by)
        self._falls_back = tables.assembler.falls_back
        self._relevance = stage.prefilter
        self._prefilters = prefilters(stage.definitions)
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

    @property
    def work(self) -> int:
        """How often a thread has been shown a row."""
        return int(self._threads.work)

    def push(self, batch: Batch) -> list[Batch]:
        if self._falls_back and batch.num_rows > _ROWS_PER_SLOW_PUSH:
            starts = range(0, batch.num_rows, _ROWS_PER_SLOW_PUSH)
            return [result for at in starts for result in self.push(batch.slice(at, _ROWS_PER_SLOW_PUSH))]
        latest = int(times(batch)[-1])
        if self._relevance is not None:
            batch = batch.select(self._needed).filter(holds(self._relevance, batch))
        if (set_aside := self._faults.concern(batch)) is not None:
            self._faults.dropped += int(np.count_nonzero(set_aside))
            batch = batch.filter(pa.array(~set_aside))
        if batch.num_rows:
            staged = self._layout.stage(batch)
            for name, index in self._verdicts.items():
                self._fitted[name] += int(np.count_nonzero(staged[index] == 1))
            slots = self._reserved(slots_of(self._keys, batch, self._stage.partition_by))
            self._machine.push(slots, staged)
            self._name_owners(slots)
        return self.advance(latest) if self.owners is None else self._results()

    def advance(self, watermark: int) -> list[Batch]:
        self.now = max(self.now, watermark)
        self._machine.advance(self.now)
        return self._results()

    def finish(self) -> list[Batch]:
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
        before = self.held()
        while before - self.held() < count and (queue := self._by_promise(self._keys.live(), count)):
            last = queue[-1]
            # Beyond `last`, a key that was left out of the queue could come first.
            while queue and before - self.held() < count and (queue[0] <= last or len(self._keys) <= count):
                slot = heapq.heappop(queue)[-1]
                self._machine.abandon(slot, self.now if self.owners is None else BEGINNING)
                self._tidy()
                for entry in self._by_promise(np.array([slot], np.int32), 1):
                    heapq.heappush(queue, entry)
        return before - self.held()

    def usefulness(self, batch: Batch) -> NDArray[np.float64]:
        """Most for an event that an attempt awaits, the more so near the pattern's end; less for a start."""
        slots = known_slots(self._keys, batch, self._stage.partition_by)
        awaited = np.where(slots >= 0, self._machine.prospects(np.maximum(slots, 0))[:, 1], 0)
        program = self._program
        starts = {program.labels[state] for state in program.start if state not in (ACCEPT, program.at_end)}
        # Unless the pattern passes over it, the loss of any event can break an open attempt.
        scores = np.where(awaited != 0, 0.1 * (self._relevance is None), 0.0)
        for label, depth in program.depths.items():
            name = program.variables[label]
            prefilter = self._prefilters.get(name)
            if name in self._gaps:
                continue
            nearness = min(1.0, (depth + 1) / self._rules.shortest)
            is_awaited = awaited >> min(label, _COUNTED_LABELS) & 1
            score = np.where(is_awaited, 0.5 + nearness / 2, 0.4 * nearness * (label in starts))
            scores = np.maximum(
                scores, score if prefilter is None else score * flags(holds(prefilter, batch))
            )
        return scores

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
        if len(self._rows.cell_array) > max(2 * self.held(), _SPARE_ROWS):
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
            columns = [*self._keys.keys(found.matches[:, SLOT]), *self._measures.compute(found)]
            self._ready.append(pa.RecordBatch.from_arrays(columns, schema=self._stage.schema))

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
            self._keys.release(idle)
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

    def _by_promise(self, slots: Vector, most: int) -> list[tuple[bool, int, int, int]]:
        """A heap of the least promising keys: (has no attempt, variables reached, start, slot)."""
        keys = self._machine.key_array
        slots = slots[(keys["last"][slots] >= 0) | (keys["number"][slots] > 0)]
        reached, _, began = self._machine.prospects(slots).T
        columns = (keys["head"][slots] < 0, np.bitwise_count(reached.view(np.uint64)), began, slots)
        order = np.lexsort(columns[::-1])[:most]
        return list(zip(*(values[order].tolist() for values in columns), strict=True))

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
