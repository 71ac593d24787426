# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# cython: show_performance_hints=False
# mypy: warn-return-any=False
"""The threads of one attempt, which advance together in order of preference, and two small containers."""

from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.matcher.kernel import Evaluator
from cython.cimports.gridcep.matcher.records import (
    ACCEPT,
    FIRST_REGISTER,
    LEARNT,
    NONE,
    NULL_CELL,
    NUMBER_SLOT,
    PATH,
    REGISTERS,
    ROW_SLOT,
    SEVERAL,
    STATE,
    UNSHARED,
    UNTRIED,
    MoveRef,
    StepRef,
)
from cython.cimports.gridcep.model.native import Hash, Int, Long, Longs

from gridcep.matcher.kernel import enlarge

_THREAD = np.dtype([("state", np.int32), ("next", np.int32), ("moves", np.int32)])
_MOVE = np.dtype(
    [("taken", np.uint64)]
    + [(name, np.int32) for name in ("knowledge", "following", "work", "accepted", "mark", "end_mark")]
)
_LONGEST_SHARED = cython.declare(Int, 6)
_MOST_MOVES = cython.declare(Int, 1 << 14)
_RUN = np.dtype([("mark", np.int32), ("start", np.int32), ("previous", np.int32)])


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _mix(fingerprint: Hash, value: Hash) -> Hash:
    fingerprint = (fingerprint ^ value) * cython.cast(Hash, 0x5851F42D4C957F2D) + 1
    return fingerprint ^ (fingerprint >> 31)


@cython.final
@cython.cclass
class Seen:
    """A map from fingerprints to numbers that is cleared in no time. An entry is (round, key, value)."""

    def __init__(self) -> None:
        self.entries: Any = np.zeros((16, 3), np.int64)
        self.round = 1
        self.count = 0

    def clear(self) -> cython.void:
        self.round += 1
        self.count = 0

    def swap(self, fingerprint: Hash, value: Int) -> Int:
        """Puts the value in, and gives the one that it replaces or NONE."""
        if 2 * self.count >= self.entries.shape[0]:
            self.grow()
        key: Long = cython.cast(Long, fingerprint)
        mask: Long = self.entries.shape[0] - 1
        at: Long = key & mask
        old: Int = NONE
        while self.entries[at, 0] == self.round and self.entries[at, 1] != key:
            at = (at + 1) & mask
        if self.entries[at, 0] == self.round:
            old = self.entries[at, 2]
        else:
            self.count += 1
        self.entries[at, 0], self.entries[at, 1], self.entries[at, 2] = self.round, key, value
        return old

    def grow(self) -> Int:
        old = np.asarray(self.entries)
        self.entries = np.zeros((4 * len(old), 3), np.int64)
        self.count = 0
        for _, key, value in old[old[:, 0] == self.round].tolist():
            self.swap(cython.cast(Hash, cython.cast(Long, key)), value)
        return 0


@cython.final
@cython.cclass
class Threads:
    """Works on one list of threads at a time, and stores the lists of waiting attempts as chains of records.

    The list in hand is every second row of `threads`, from `side` on; a step writes the other rows. Paths,
    which say what variable took each row, are recorded only while `position` is not NONE.

    A short list without registers is stored once and shared. Its next list depends only on its threads'
    verdicts, so each such move is worked out once.
    """

    def __init__(
        self, tables: Any, evaluator: Evaluator, limit: Long, too_many: Callable[[], Exception]
    ) -> None:
        self.evaluator = evaluator
        self.limit, self.too_many = limit, too_many
        self.steps, self.keeps = tables.steps, tables.keeps
        self.targets, self.updates = tables.targets, tables.updates
        self.registers = tables.registers if tables.has_registers else 0
        self.at_end = len(tables.steps) - 3
        self.seen = Seen()
        self.visits = np.zeros(len(tables.steps), np.int64)
        self.verdicts = np.zeros(tables.steps["label"].max() + 1, np.int64)
        self.fresh = np.zeros(self.registers, np.int64)
        self.threads = self.thread_array = np.zeros((2, REGISTERS + self.registers), np.int64)
        self.records = self.record_array = np.zeros(1, _THREAD)
        self.stored = self.register_array = np.zeros((1, max(1, self.registers)), np.int64)
        self.runs = self.run_array = np.zeros(1, _RUN)
        self.work = self.visit = self.row_stamp = self.taken = 0
        self.side = self.count = self.count_before = self.used = self.run_count = 0
        self.free: Int = NONE
        self.position: Int = NONE
        self.accepted_path: Int = NONE
        self.mark: Int = NONE
        self.end_mark: Int = NONE
        self.accepted = False
        self.shared: dict[tuple[int, ...], int] = {}
        self.moves = self.move_array = np.zeros(1, _MOVE)
        self.move_count = 0
        self.first_start: Int = NONE
        self.other_start: Int = NONE

    def look_at(self, row: Int, number: Long) -> Int:
        self.evaluator.slots[ROW_SLOT] = row
        self.evaluator.slots[NUMBER_SLOT] = number
        self.row_stamp += 2
        return 0

    def start(self, at_start: cython.bint) -> Int:
        """The stored list of a new attempt."""
        first: Int = self.first_start if at_start else self.other_start
        if first == NONE:
            self.begin(at_start)
            first = self.share() if self.can_share() else NONE
            if first == NONE:
                return self.store(NONE)
            if at_start:
                self.first_start = first
            else:
                self.other_start = first
        return first

    def may_be_empty(self, at_start: cython.bint) -> cython.bint:
        step: StepRef = cython.address(self.steps[self.at_end + 1 + at_start])
        return step.follow < step.follow_end and self.targets[step.follow_end - 1] == ACCEPT

    def advance(self, first: Int) -> Int:
        """Steps a stored list, and gives the one in its place. Sets `accepted`, and what `step` sets."""
        at: Int = NONE if first == NONE else self.records[first].moves
        if at == NONE:
            self.load(first)
            self.accepted = self.step()
            return self.store(first)
        record: Int = first
        bit: Int = 1
        while record != NONE:
            step: StepRef = cython.address(self.steps[self.records[record].state])
            at += bit * (step.label != NONE and self.fits(step, 0))
            record, bit = self.records[record].next, 2 * bit
        move: MoveRef = cython.address(self.moves[at])
        if move.knowledge != LEARNT:
            return self.learn(first, at)
        self.work += move.work
        self.taken, self.accepted = move.taken, move.accepted
        self.mark, self.end_mark = move.mark, move.end_mark
        return move.following

    def learn(self, first: Int, at: Int) -> Int:
        self.load(first)
        self.moves[at].work = self.count
        self.accepted = self.step()
        following: Int = self.share() if self.moves[at].knowledge == UNTRIED and self.can_share() else NONE
        move: MoveRef = cython.address(self.moves[at])
        if following == NONE and self.count:
            move.knowledge = UNSHARED
            return self.store(NONE)
        move.knowledge, move.following = LEARNT, following
        move.taken, move.accepted = self.taken, self.accepted
        move.mark, move.end_mark = self.mark, self.end_mark
        return following

    def can_share(self) -> cython.bint:
        return not self.registers and 0 < self.count <= _LONGEST_SHARED and self.move_count < _MOST_MOVES

    def share(self) -> Int:
        """The shared copy of the list in hand."""
        states = tuple(self.thread_array[self.side : 2 * self.count : 2, STATE].tolist())
        if states not in self.shared:
            first: Int = self.store(NONE)
            self.shared[states] = first
            self.records[first].moves = self.move_count
            self.move_count += 1 << self.count
            if self.move_count > self.moves.shape[0]:
                enlarge(self.move_array, self.move_count)
                self.moves = self.move_array
        return self.shared[states]

    def begin(self, at_start: cython.bint) -> cython.bint:
        """Takes the threads of a new attempt in hand, and says whether it may match no rows."""
        register: Int
        for register in range(self.registers):
            self.fresh[register] = NULL_CELL
        self.count = self.run_count = 0
        self.visit += 1
        self.seen.clear()
        return self.branch(cython.address(self.steps[self.at_end + 1 + at_start]), NONE)

    def step(self) -> cython.bint:
        """Offers the row to each thread, and says whether a match may end with it.

        `taken` gets the labels that took it. `mark` is that of the threads which go on, if they agree, and
        `end_mark` that of the one which accepted.
        """
        step: StepRef
        thread: Int = self.side
        end: Int = self.side + 2 * self.count
        path: Int = NONE
        self.work += self.count
        self.side ^= 1
        self.count_before = self.count
        self.count = self.taken = 0
        self.mark = NONE
        self.visit += 1
        self.seen.clear()
        while thread < end:
            step = cython.address(self.steps[self.threads[thread, STATE]])
            if step.label != NONE and self.fits(step, thread):
                self.taken |= cython.cast(Hash, 1) << min(step.label, 63)
                if self.registers:
                    self.compute_registers(step, thread)
                if self.position != NONE:
                    path = self.extend_path(self.threads[thread, PATH], step.mark)
                before: Int = self.count
                accepted: cython.bint = self.branch(step, path)
                if self.count > before:
                    self.mark = step.mark if self.mark in (NONE, step.mark) else SEVERAL
                # The remaining threads could only give a match that is less preferred.
                if accepted:
                    self.accepted_path, self.end_mark = path, step.mark
                    return True
            thread += 2
        return False

    def step_back(self) -> Int:
        """Takes the list from before the last step in hand again."""
        self.side ^= 1
        self.count = self.count_before
        return 0

    def is_unchanged(self) -> cython.bint:
        """Whether the last step gave the list that it was taken from."""
        thread: Int
        column: Int
        if self.count != self.count_before:
            return False
        for thread in range(0, 2 * self.count, 2):
            for column in range(self.threads.shape[1]):
                if column != PATH and self.threads[thread, column] != self.threads[thread + 1, column]:
                    return False
        return True

    def fits(self, step: StepRef, thread: Int) -> cython.bint:
        register: Int
        for register in range(self.registers):
            self.evaluator.slots[FIRST_REGISTER + register] = self.threads[thread, REGISTERS + register]
        if step.condition == NONE:
            return True
        verdict: Long = self.verdicts[step.label] - self.row_stamp
        if verdict < 0 or not step.shareable:
            verdict = self.evaluator.run(step.condition) == 1
            self.verdicts[step.label] = self.row_stamp + verdict
        return verdict == 1

    def compute_registers(self, step: StepRef, thread: Int) -> Int:
        at: Int
        for at in range(self.registers):
            self.fresh[at] = self.threads[thread, REGISTERS + at]
        for at in range(step.update, step.update_end, 2):
            self.fresh[self.updates[at]] = self.evaluator.run(self.updates[at + 1])
        return 0

    def branch(self, step: StepRef, path: Int) -> cython.bint:
        """Adds a thread for each successor, unless an equal one is ahead of it. Says whether one accepts."""
        at: Int
        register: Int
        for at in range(step.follow, step.follow_end):
            state: Int = self.targets[at]
            if state == ACCEPT:
                return True
            thread: Int = self.side + 2 * self.count
            if thread >= self.threads.shape[0]:
                if self.count > self.limit:
                    self.overflow()
                self.make_room()
            self.threads[thread, STATE] = state
            self.threads[thread, PATH] = path
            for register in range(self.registers):
                kept: Long = self.fresh[register] if self.keeps[state, register] else NULL_CELL
                self.threads[thread, REGISTERS + register] = kept
            if self.registers:
                self.count += self.is_new(thread)
            elif self.visits[state] != self.visit:
                self.visits[state] = self.visit
                self.count += 1
        return False

    def is_new(self, thread: Int) -> cython.bint:
        fingerprint: Hash = self.hash_thread(thread)
        twin: Int = self.seen.swap(fingerprint, thread)
        column: Int
        if twin == NONE or self.threads[twin, STATE] != self.threads[thread, STATE]:
            return True
        for column in range(REGISTERS, REGISTERS + self.registers):
            if self.threads[twin, column] != self.threads[thread, column]:
                return True
        self.seen.swap(fingerprint, twin)
        return False

    def extend_path(self, path: Int, mark: Int) -> Int:
        if path != NONE and self.runs[path].mark == mark:
            return path
        run: Int = self.run_count
        if run == self.runs.shape[0]:
            self.make_room()
        self.runs[run].mark, self.runs[run].start, self.runs[run].previous = mark, self.position, path
        self.run_count += 1
        return run

    def hash_thread(self, thread: Int) -> Hash:
        fingerprint: Hash = _mix(0, self.threads[thread, STATE])
        column: Int
        for column in range(REGISTERS, REGISTERS + self.registers):
            fingerprint = _mix(fingerprint, self.threads[thread, column])
        return fingerprint

    def fingerprint(self, first: Int) -> Hash:
        fingerprint: Hash = 0
        register: Int
        while first != NONE:
            fingerprint = _mix(fingerprint, self.records[first].state)
            for register in range(self.registers):
                fingerprint = _mix(fingerprint, self.stored[first, register])
            first = self.records[first].next
        return fingerprint

    def load(self, first: Int) -> Int:
        """Takes a stored list in hand. It was in hand before, so there is room."""
        register: Int
        self.count = 0
        while first != NONE:
            thread: Int = self.side + 2 * self.count
            self.threads[thread, STATE] = self.records[first].state
            for register in range(self.registers):
                self.threads[thread, REGISTERS + register] = self.stored[first, register]
            first = self.records[first].next
            self.count += 1
        return 0

    def store(self, first: Int) -> Int:
        """Writes the list in hand over a stored one, and gives its first record."""
        index: Int
        register: Int
        record: Int = first
        previous: Int = NONE
        if self.count == 0:
            return self.discard(first)
        for index in range(self.count):
            if record == NONE:
                record = self.new_record()
                if previous == NONE:
                    first = record
                else:
                    self.records[previous].next = record
            self.records[record].state = self.threads[self.side + 2 * index, STATE]
            for register in range(self.registers):
                self.stored[record, register] = self.threads[self.side + 2 * index, REGISTERS + register]
            previous, record = record, self.records[record].next
        if record != NONE:
            self.records[previous].next = self.discard(record)
        return first

    def new_record(self) -> Int:
        record: Int = self.free
        if record != NONE:
            self.free = self.records[record].next
        else:
            record = self.used
            self.used += 1
            if record == self.records.shape[0]:
                self.make_room()
        self.records[record].next = self.records[record].moves = NONE
        return record

    def make_room(self) -> Int:
        """Enlarges the tables that are full."""
        if self.side + 2 * self.count >= self.threads.shape[0]:
            enlarge(self.thread_array, 2 * len(self.thread_array))
            self.threads = self.thread_array
        if self.run_count == self.runs.shape[0]:
            enlarge(self.run_array)
            self.runs = self.run_array
        if self.used > self.records.shape[0]:
            enlarge(self.record_array)
            if self.registers:
                enlarge(self.register_array)
            self.records, self.stored = self.record_array, self.register_array
        return 0

    def overflow(self) -> Int:
        raise self.too_many()

    def discard(self, first: Int) -> Int:
        """Frees a stored list, unless it is shared, and gives NONE."""
        while first != NONE and self.records[first].moves == NONE:
            following: Int = self.records[first].next
            self.records[first].next = self.free
            self.free, first = first, following
        return NONE

    def equals(self, first: Int, other: Int) -> cython.bint:
        register: Int
        while first != other:
            if first == NONE or other == NONE or self.records[first].state != self.records[other].state:
                return False
            for register in range(self.registers):
                if self.stored[first, register] != self.stored[other, register]:
                    return False
            first, other = self.records[first].next, self.records[other].next
        return True

    def waits_for_end(self, first: Int) -> cython.bint:
        while first != NONE and self.records[first].state != self.at_end:
            first = self.records[first].next
        return first != NONE

    def awaited(self, first: Int) -> Hash:
        """The labels that a stored list can take next, as bits."""
        labels: Hash = 0
        while first != NONE:
            label: Int = self.steps[self.records[first].state].label
            if label != NONE:
                labels |= cython.cast(Hash, 1) << min(label, 63)
            first = self.records[first].next
        return labels

    def write_marks(self, marks: Longs, start: Long, at_end: cython.bint) -> Int:
        """Ends the recording, and writes the preferred path of the match that ends here."""
        path: Int = self.accepted_path
        index: Int
        for index in range(self.count if at_end else 0):
            if self.threads[self.side + 2 * index, STATE] == self.at_end:
                path = self.threads[self.side + 2 * index, PATH]
        self.write_path(path, self.position, marks, start)
        self.position = NONE
        return 0

    def write_path(self, path: Int, length: Int, marks: Longs, start: Long) -> Int:
        index: Int
        for index in range(length - 1, -1, -1):
            if index < self.runs[path].start:
                path = self.runs[path].previous
            marks[start + index] = self.runs[path].mark
        return 0


@cython.final
@cython.cclass
class Agenda:
    """A binary heap of (time, slot). Equal times go by slot, whatever else is in the heap."""

    def __init__(self) -> None:
        self.entries = self.array = np.zeros((1, 2), np.int64)
        self.count = 0

    def add(self, time: Long, slot: Int) -> Int:
        at: Long = self.count
        if at == self.entries.shape[0]:
            self.grow()
        self.count += 1
        while at and not self.precedes((at - 1) // 2, time, slot):
            parent: Long = (at - 1) // 2
            self.entries[at, 0], self.entries[at, 1] = self.entries[parent, 0], self.entries[parent, 1]
            at = parent
        self.entries[at, 0], self.entries[at, 1] = time, slot
        return 0

    def grow(self) -> Int:
        enlarge(self.array)
        self.entries = self.array
        return 0

    def precedes(self, at: Long, time: Long, slot: Long) -> cython.bint:
        return self.entries[at, 0] < time or (self.entries[at, 0] == time and self.entries[at, 1] < slot)

    def postpone_first(self, time: Long) -> Int:
        slot: Long = self.entries[0, 1]
        at: Long = 0
        while 2 * at + 1 < self.count:
            child: Long = 2 * at + 1
            if child + 1 < self.count:
                child += self.precedes(child + 1, self.entries[child, 0], self.entries[child, 1])
            if not self.precedes(child, time, slot):
                break
            self.entries[at, 0], self.entries[at, 1] = self.entries[child, 0], self.entries[child, 1]
            at = child
        self.entries[at, 0], self.entries[at, 1] = time, slot
        return 0

    def remove_first(self) -> Int:
        self.count -= 1
        self.entries[0, 1] = self.entries[self.count, 1]
        return self.postpone_first(self.entries[self.count, 0])
