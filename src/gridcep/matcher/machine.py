# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True, initializedcheck=False
# cython: show_performance_hints=False
# mypy: warn-return-any=False
"""Runs the attempts of every key, and settles them in the order of their first rows.

A key's retained rows are one chain: `behind` rows kept for PREV, `scanned` rows from `head` on that its
attempts have seen, and `ahead` rows from `cursor` on that they have not. Every row before `head` is settled,
and the oldest attempt starts at `head`. With no attempt, `head` is `cursor`.

A narrow key runs only that attempt, and goes back for the next one when it is settled. That is cheapest while
the way back is short. When it is long the key turns wide: every row starts an attempt and equal ones merge,
so that no row is seen again. The key turns narrow when it has caught up and has no attempt.

Attempts that differ in their registers do not merge, so a wide key pays for each of them at every row. Where
the extremes of the rows show that none can move an attempt on, it leaps over them, and the key stays narrow.

Once the work that the caller has allowed is done, a key that has more is `paused` until the next call.

With `by_key`, keys share no time: the heaps stay empty, and the caller asks for each key's `outlook`.
"""

from collections.abc import Callable
from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.matcher import records
from cython.cimports.gridcep.matcher.attempts import Attempts, Found
from cython.cimports.gridcep.matcher.extremes import Extremes
from cython.cimports.gridcep.matcher.records import EMPTY, NONE, AttemptRef, KeyRef, Rules, prefetch
from cython.cimports.gridcep.matcher.threads import Agenda, Seen
from cython.cimports.gridcep.model.native import (
    Bytes,
    ConstInts,
    ConstLongs,
    Hash,
    Int,
    Ints,
    Long,
    Longs,
    LongTable,
)

from gridcep.matcher.failure import KeyFailure
from gridcep.matcher.kernel import enlarge
from gridcep.model import time

_LINKS = ("head", "cursor", "last", "oldest", "newest", "live")
_COUNTS = ("behind", "scanned", "ahead", "covered", "accepted", "end_mark", "seen", "repeated")
_KEY = np.dtype(
    [("number", np.int64), ("accept_time", np.int64)]
    + [(name, np.int32) for name in _LINKS + _COUNTS]
    + [(name, np.uint8) for name in ("wide", "listed", "timed", "floored", "owned", "failed", "paused")],
    align=True,
)
_NEVER = cython.declare(Long, time.FOREVER)
# Getting the GIL back can take longer than the work on fewer rows.
_WORTH_RELEASING = cython.declare(Long, 1024)
_KEYS_IN_CACHE = cython.declare(Long, 2048)
_LONGEST_WAY_BACK = cython.declare(Int, 8)
# After so many attempts or steps, the search for a key's next result settles for a time that is too early.
_FORESIGHT = cython.declare(Long, 1024)
_MOST_LEAPS = cython.declare(Long, 16_384)


class Machine:
    """Holds a record for each key's slot.

    Of a key's rows from `head` on, `covered` lie in a match, and `accepted` reach up to the last row that an
    open attempt accepted. `number` counts its matches. `live` is the first leader of a cohort that has
    threads. Of the rows ahead, earlier attempts have `seen` the first so many, and this one has `repeated` so
    many one by one.
    """

    def __init__(
        self, rules: Rules, found: Found, probes: Any, skips: Bytes, skip_error: Callable[[bool], Exception]
    ) -> None:
        self.extremes = Extremes(probes, found.rows, found.threads) if len(probes.table) else None
        self.work_limit = _NEVER
        self.paused: list[int] = []
        self.rules, self.found, self.rows, self.threads = rules, found, found.rows, found.threads
        self.skips, self.skip_error = skips, skip_error
        self.attempts, self.seen, self.deadlines, self.floors = Attempts(), Seen(), Agenda(), Agenda()
        self.reaches = self.reach_array = np.zeros(64, np.int64)
        self.key_array = np.zeros(0, _KEY)
        self.idle = np.zeros(16, np.int32)
        self.failures: list[tuple[int, str]] = []
        self.idle_count = self.tick = self.passed = self.dropped = 0
        self.ended = self.muted = self.by_key = self.isolating = self.calls_python = False
        self.reporter: Any = None
        self.changed: list[int] | None = None
        self.reserve(1)

    def reserve(self, slots: int) -> None:
        old = len(self.key_array)
        if slots > old:
            enlarge(self.key_array, slots)
            for name in _LINKS:
                self.key_array[name][old:] = NONE
            self.key_array["wide"][old:] = self.rules.always_wide
            self.keys = self.key_array

    def allow(self, work: int | None) -> None:
        """Sets how much more work may be done, and goes on with the keys that were paused."""
        self.work_limit = _NEVER if work is None else self.threads.work + self.passed + work
        slot: Int
        while self.paused and not self.is_spent():
            slot = self.paused.pop()
            if self.keys[slot].paused:
                self.keys[slot].paused = False
                # What time has settled of it, its deadline or its outlook tells anew.
                self.run(slot, -_NEVER)

    def is_paused(self) -> bool:
        return bool(self.paused)

    def push(self, slots: ConstInts, staged: LongTable) -> int:
        """Says how many rows it took."""
        taken: Long
        if self.needs_gil() or slots.shape[0] < _WORTH_RELEASING:
            taken = self.take_rows(slots, staged)
        else:
            with cython.nogil:
                taken = self.take_rows(slots, staged)
        index: Long
        # The caller has made these keys known for rows that were not taken.
        for index in range(taken, slots.shape[0]):
            self.note_if_idle(slots[index])
        return taken

    def advance(self, now: Long) -> None:
        if self.needs_gil() or not self.deadlines.count or self.rows.count < _WORTH_RELEASING:
            self.meet_deadlines(now)
        else:
            with cython.nogil:
                self.meet_deadlines(now)

    def advance_keys(self, slots: ConstInts, times: ConstLongs) -> None:
        index: Long
        for index in range(slots.shape[0]):
            self.run(slots[index], times[index])

    def outlook(self, slots: ConstInts, places: ConstInts, count: Long) -> Any:
        """Rows of due, expiry and floor, as operators give them: the least of the keys in each place."""
        answer = np.full((3, count), _NEVER, np.int64)
        least: LongTable = answer
        index: Long
        for index in range(slots.shape[0]):
            key: KeyRef = cython.address(self.keys[slots[index]])
            at: Int = places[index]
            expiry: Long = self.expiry(key)
            if expiry < least[0, at]:
                least[0, at] = min(least[0, at], self.due(slots[index], expiry))
            least[1, at] = min(least[1, at], expiry)
            least[2, at] = min(least[2, at], self.floor(key))
        return answer

    def take_new(self, slots: ConstInts) -> Any:
        """Those of these keys that have state, each only once until it has been idle."""
        answer = np.empty(slots.shape[0], np.int32)
        new: Ints = answer
        index: Long
        count: Long = 0
        for index in range(slots.shape[0]):
            key: KeyRef = cython.address(self.keys[slots[index]])
            if not key.owned and (key.last != NONE or key.number):
                key.owned, new[count] = True, slots[index]
                count += 1
        return answer[:count]

    def finish(self, slots: ConstInts) -> None:
        index: Long
        self.ended = self.found.ended = True
        self.found.cause = 0
        for index in range(slots.shape[0]):
            if self.keys[slots[index]].head != NONE:
                self.run(slots[index], -_NEVER)

    def report_open(self, slots: ConstInts) -> None:
        index: Long
        for index in range(slots.shape[0]):
            row: Int = self.keys[slots[index]].head
            while row != NONE:
                self.reporter.left(row, self.keys[slots[index]].number + 1)
                row = self.rows.links[row].next

    def next_deadline(self) -> int | None:
        return self.deadlines.entries[0, 0] if self.deadlines.count else None

    def earliest_result(self) -> int:
        """A time that no result from the retained rows lies below."""
        while self.floors.count:
            key: KeyRef = cython.address(self.keys[self.floors.entries[0, 1]])
            floor: Long = self.floor(key)
            if floor <= self.floors.entries[0, 0]:
                return floor
            if floor == _NEVER:
                key.floored = False
                self.floors.remove_first()
            else:
                self.floors.postpone_first(floor)
        return _NEVER

    def take_idle(self) -> Any:
        """The slots of keys that need no state any more."""
        index: Int
        count: Int = 0
        for index in range(self.idle_count):
            key: KeyRef = cython.address(self.keys[self.idle[index]])
            key.listed = False
            if key.last == NONE and not key.number:
                key.owned = key.failed = False
                self.idle[count] = self.idle[index]
                count += 1
        self.idle_count = 0
        return np.array(self.idle[:count]) if count else ()

    def awaiting(self, slots: ConstInts) -> Any:
        """Rows of the labels that each key's oldest and newest attempts await, and its last row's time."""
        answer = np.zeros((2, slots.shape[0]), np.int64)
        table: LongTable = answer
        index: Long
        for index in range(slots.shape[0]):
            if slots[index] != NONE and self.keys[slots[index]].oldest != NONE:
                key: KeyRef = cython.address(self.keys[slots[index]])
                table[0, index] = self.awaited(key.oldest) | self.awaited(key.newest)
                table[1, index] = self.time_of(key.last)
        return answer

    def reached(self, slots: ConstInts) -> Any:
        """For each key, the labels that its oldest attempt has reached."""
        answer = np.zeros(slots.shape[0], np.int64)
        labels: Longs = answer
        index: Long
        for index in range(slots.shape[0]):
            if self.keys[slots[index]].oldest != NONE:
                labels[index] = self.attempts.records[
                    self.attempts.leader(self.keys[slots[index]].oldest)
                ].reached
        return answer.view(np.uint64)

    def abandon(self, slots: ConstInts, rows: Long, now: Long) -> int:
        """Goes from key to key until it has freed so many rows, and says how many keys it came to.

        A key gives up its oldest attempts, as far as half of its rows. One that has none gives up all else.
        """
        goal: Long = self.rows.count - rows
        index: Long
        for index in range(slots.shape[0]):
            key: KeyRef = cython.address(self.keys[slots[index]])
            half: Int = (key.scanned + key.ahead) // 2
            if key.head == NONE and (key.last != NONE or key.number):
                goal += key.last == NONE
                self.forget(key)
                self.run(slots[index], now)
            while key.head != NONE and key.scanned + key.ahead > half and self.rows.count > goal:
                key.covered = max(1, key.covered)
                self.move_head(slots[index], 1)
                self.run(slots[index], now)
            if self.rows.count <= goal:
                return index + 1
        return len(slots)

    def chains(self, slots: ConstInts) -> Any:
        """The ids of the keys' rows, key after key."""
        answer = np.zeros(self.rows.count, np.int32)
        ids: Ints = answer
        index: Long
        count: Long = 0
        for index in range(slots.shape[0]):
            key: KeyRef = cython.address(self.keys[slots[index]])
            row: Int = self.rows.shift(key.last, 1 - key.behind - key.scanned - key.ahead)
            while row != NONE:
                ids[count], row = row, self.rows.links[row].next
                count += 1
        return answer

    def restore(self, slots: ConstInts, staged: LongTable, counts: LongTable) -> None:
        """Takes each key's rows, `counts[index]` being (settled, unsettled), and runs its attempts again."""
        index: Long
        at: Long = 0
        self.muted = True
        for index in range(slots.shape[0]):
            key: KeyRef = cython.address(self.keys[slots[index]])
            key.behind = counts[index, 0]
            for _ in range(key.behind):
                key.last = self.rows.add(staged, at, key.last)
                at += 1
            for _ in range(counts[index, 1]):
                self.append(slots[index], self.rows.add(staged, at, key.last))
                at += 1
            self.run(slots[index], -_NEVER)
        self.muted = False

    def needs_gil(self) -> cython.bint:
        """Whether most rows would have to get it back."""
        return self.calls_python or self.isolating or self.reporter is not None or self.changed is not None

    def take_rows(self, slots: ConstInts, staged: LongTable) -> Long:
        index: Long
        many_keys: cython.bint = self.keys.shape[0] > _KEYS_IN_CACHE
        for index in range(slots.shape[0]):
            if many_keys and index + 12 < slots.shape[0]:
                self.warm_up(slots[index + 12], slots[index + 8], slots[index + 4])
            if index and self.is_spent():
                return index
            slot: Int = slots[index]
            now: Long = staged[self.rules.time_column, index]
            self.found.cause = index
            if self.isolating and self.has_failed(slot, now):
                self.dropped += 1
                continue
            self.append(slot, self.rows.add(staged, index, self.keys[slot].last))
            self.run(slot, now)
        return slots.shape[0]

    def meet_deadlines(self, now: Long) -> Int:
        while self.deadlines.count and self.deadlines.entries[0, 0] <= now and not self.is_spent():
            slot: Int = self.deadlines.entries[0, 1]
            self.found.cause = self.deadlines.entries[0, 0]
            self.deadlines.remove_first()
            self.keys[slot].timed = False
            self.run(slot, now)
        return 0

    def warm_up(self, far: Int, middle: Int, near: Int) -> Int:
        """Fetches the state of coming keys into the cache, one link deeper at each distance."""
        prefetch(cython.address(self.keys[far].number))
        prefetch(cython.address(self.keys[far].wide))
        key: KeyRef = cython.address(self.keys[middle])
        if key.last != NONE:
            prefetch(cython.address(self.rows.cells[key.last, 0]))
            prefetch(cython.address(self.rows.links[key.last]))
        if key.live != NONE:
            prefetch(cython.address(self.attempts.records[key.live].threads))
            prefetch(cython.address(self.attempts.records[key.live].end))
        key = cython.address(self.keys[near])
        if key.live != NONE:
            prefetch(cython.address(self.threads.records[self.attempts.records[key.live].threads]))
        return 0

    def time_of(self, row: Int) -> Long:
        return self.rows.cells[row, self.rules.time_column]

    def awaited(self, attempt: Int) -> Hash:
        return self.threads.awaited(self.attempts.records[self.attempts.leader(attempt)].threads)

    def is_spent(self) -> cython.bint:
        return self.threads.work + self.passed >= self.work_limit

    def append(self, slot: Int, row: Int) -> Int:
        key: KeyRef = cython.address(self.keys[slot])
        if self.extremes is not None:
            self.extremes.add(slot, row)
        key.last = row
        key.ahead += 1
        if key.cursor == NONE:
            key.cursor = key.last
        if key.head == NONE:
            key.head = key.last
        return 0

    def forget(self, key: KeyRef) -> Int:
        """Frees all that is known of the key, even in the middle of a step."""
        while key.oldest != NONE:
            self.threads.discard(self.attempts.records[key.oldest].threads)
            self.attempts.close(key, key.oldest)
        while key.last != NONE:
            previous: Int = self.rows.links[key.last].previous
            self.rows.release(key.last)
            key.last = previous
        key.head = key.cursor = key.live = NONE
        key.behind = key.scanned = key.ahead = key.covered = key.accepted = key.number = 0
        key.seen = key.repeated = 0
        return 0

    def has_failed(self, slot: Int, now: Long) -> cython.bint:
        """Lets time pass first, so that it makes no difference whether a watermark came before the row."""
        key: KeyRef = cython.address(self.keys[slot])
        if key.head != NONE and self.rules.within and self.time_of(key.head) + self.rules.within <= now:
            self.run(slot, now)
        return key.failed

    def run(self, slot: Int, now: Long) -> Int:
        is_plain: cython.bint = self.changed is None and not self.isolating
        return self.run_key(slot, now) if is_plain else self.run_live(slot, now)

    def run_live(self, slot: Int, now: Long) -> Int:
        if self.changed is not None:
            self.changed.append(slot)
        try:
            return self.run_key(slot, now)
        except KeyFailure as failure:
            if not self.isolating:
                raise
            self.failures.append((slot, failure.message))
        self.forget(cython.address(self.keys[slot]))
        self.keys[slot].failed = True
        return self.run_key(slot, now)

    def run_key(self, slot: Int, now: Long) -> Int:
        """Does all that the key's rows and the time allow."""
        key: KeyRef = cython.address(self.keys[slot])
        pauses: cython.bint = False
        while not pauses:
            is_settled: cython.bint = key.oldest != NONE and self.is_settled(key, now)
            if not is_settled and key.ahead <= (0 if self.ended else self.rules.lookahead):
                break
            # A restored key takes all its rows to have been seen by the attempts that settle out of turn.
            if self.is_spent() and not self.rules.eager:
                pauses = True
            elif is_settled:
                self.settle(slot)
            elif key.seen and not key.wide:
                self.catch_up(slot)
            else:
                self.step(slot)
        if pauses and not key.paused:
            self.pause(slot)
        key.paused = pauses
        if key.oldest == NONE:
            key.wide = key.wide if pauses else self.rules.always_wide
        elif self.rules.within and not key.timed and key.cursor == NONE and not self.by_key:
            deadline: Long = self.time_of(key.head) + self.rules.within
            if deadline > now:
                key.timed = True
                self.deadlines.add(deadline, slot)
        floor: Long = _NEVER if key.floored or self.by_key else self.floor(key)
        if floor != _NEVER:
            key.floored = True
            self.floors.add(floor, slot)
        return self.note_if_idle(slot)

    def note_if_idle(self, slot: Int) -> Int:
        key: KeyRef = cython.address(self.keys[slot])
        if key.last == NONE and not key.listed:
            if self.idle_count == self.idle.shape[0]:
                self.grow_idle()
            key.listed = True
            self.idle[self.idle_count] = slot
            self.idle_count += 1
        return 0

    def is_settled(self, key: KeyRef, now: Long) -> cython.bint:
        """Whether the oldest attempt's `end` is final."""
        leader: Int = key.oldest if key.oldest == key.live else self.attempts.leader(key.oldest)
        threads: Int = self.attempts.records[leader].threads
        if threads == NONE:
            return True
        if key.cursor != NONE:
            now = self.time_of(key.cursor)
        elif self.rules.anchored_at_end and self.threads.waits_for_end(threads):
            # The key's last row may yet prove to be its last, however late.
            if self.ended:
                self.attempts.records[key.oldest].end = key.last
            return self.ended
        elif self.ended:
            return True
        return self.rules.within != 0 and self.time_of(key.head) + self.rules.within <= now

    def expiry(self, key: KeyRef) -> Long:
        """When time alone settles the oldest attempt."""
        if key.oldest == NONE or not self.rules.within or key.cursor != NONE:
            return _NEVER
        return self.limit_of(key.head, self.attempts.records[self.attempts.leader(key.oldest)].threads)

    def limit_of(self, row: Int, threads: Int) -> Long:
        """When time ends the attempt that starts at this row and has these threads left."""
        if threads == NONE:
            return -_NEVER
        if self.rules.anchored_at_end and self.threads.waits_for_end(threads):
            return _NEVER
        return self.time_of(row) + self.rules.within

    def due(self, slot: Int, expiry: Long) -> Long:
        """When time will have ended the first attempt that has a match, and all before it. Never too late."""
        key: KeyRef = cython.address(self.keys[slot])
        if self.rules.shows_unmatched:
            return expiry
        if not key.wide:
            return expiry if self.attempts.records[key.oldest].end != NONE else self.due_untried(slot, expiry)
        if not key.accepted:
            return _NEVER
        due: Long = expiry
        attempt: Int = key.oldest
        for _ in range(_FORESIGHT):
            threads: Int = self.attempts.records[self.attempts.leader(attempt)].threads
            due = max(due, self.limit_of(self.attempts.records[attempt].row, threads))
            if self.attempts.records[attempt].end != NONE:
                break
            attempt = self.attempts.records[attempt].younger
            if attempt == NONE:
                return _NEVER
        return due

    def due_untried(self, slot: Int, due: Long) -> Long:
        """As `due`, for the attempts that a narrow key has yet to go back for. Keeps nothing of them."""
        key: KeyRef = cython.address(self.keys[slot])
        work: Long = self.threads.work
        # An attempt that ends in a leap is not counted.
        steps: Long = 0
        leaps: Long = 0
        first: Int = key.head
        threads: Int = NONE
        try:
            for _ in range(key.scanned - self.rules.shortest):
                first = self.rows.links[first].next
                row: Int = first
                threads = self.threads.start(False)
                accepted: cython.bint = self.threads.may_be_empty(False)
                steps_before: Long = steps
                while row != NONE and threads != NONE:
                    if steps > _FORESIGHT or leaps > _MOST_LEAPS:
                        return due
                    may_leap: cython.bint = row != first and self.may_leap(slot, row, threads)
                    steps -= self.threads.work
                    self.threads.look_at(row, key.number + 1)
                    threads = self.threads.advance(threads)
                    steps += self.threads.work
                    accepted |= self.threads.accepted
                    row = self.rows.links[row].next
                    if may_leap and not self.threads.accepted and self.threads.is_unchanged():
                        row, steps, leaps = NONE, min(steps, max(steps_before, steps - 32)), leaps + 1
                due = max(due, self.limit_of(first, threads))
                if accepted:
                    return due
                threads = self.threads.discard(threads)
            return _NEVER
        except KeyFailure:
            return due
        finally:
            self.threads.discard(threads)
            self.threads.work = work

    def floor(self, key: KeyRef) -> Long:
        if key.head == NONE:
            return _NEVER
        if not self.rules.one_row or self.rules.anchored_at_end:
            return self.time_of(key.head)
        floor: Long = _NEVER if key.cursor == NONE else self.time_of(key.cursor)
        if key.accepted:
            floor = min(floor, max(key.accept_time, self.time_of(key.head)))
        if not key.wide and key.scanned > self.rules.shortest:
            # An attempt that has not been started could end here.
            floor = min(floor, self.time_of(self.rows.shift(key.head, self.rules.shortest)))
        return floor

    def may_leap(self, slot: Int, row: Int, threads: Int) -> cython.bint:
        """Whether these threads, if this row leaves them as they are, stay so on all the key's later rows."""
        self.threads.look_at(row, self.keys[slot].number + 1)
        return self.extremes is not None and self.extremes.are_decisive(
            slot, row, self.keys[slot].last, threads
        )

    def catch_up(self, slot: Int) -> Int:
        """Shows a narrow key's attempt a row that an earlier one has seen. All those lie within its limit."""
        key: KeyRef = cython.address(self.keys[slot])
        attempt: Int = key.oldest
        may_leap: cython.bint = attempt != NONE and self.may_leap(
            slot, key.cursor, self.attempts.records[attempt].threads
        )
        key.seen, key.repeated = key.seen - 1, key.repeated + 1
        self.step(slot)
        if may_leap and key.seen and not self.threads.accepted and self.threads.is_unchanged():
            # The rows keep the marks of an earlier attempt.
            self.rows.links[key.cursor].mark = records.SEVERAL
            unseen: Int = key.ahead - key.seen
            key.cursor = self.rows.shift(key.last, 1 - unseen) if unseen else NONE
            key.scanned, key.ahead, key.seen = key.scanned + key.seen, unseen, 0
        return 0

    def step(self, slot: Int) -> Int:
        """Shows the row at the cursor to every cohort, and to a new attempt."""
        key: KeyRef = cython.address(self.keys[slot])
        row: Int = key.cursor
        key.cursor = self.rows.links[row].next
        key.scanned += 1
        key.ahead -= 1
        self.tick += 1
        self.threads.look_at(row, key.number + 1)
        if key.wide:
            self.seen.clear()
        work: Long = self.threads.work
        starts: cython.bint = key.wide or key.oldest == NONE
        thinned: cython.bint = False
        previous: Int = NONE
        leader: Int = key.live
        while leader != NONE:
            thinned |= self.record(
                key, leader, row, self.threads.advance(self.attempts.records[leader].threads)
            )
            previous, leader = leader, self.attempts.records[leader].next_live
        if starts:
            at_start: cython.bint = self.rows.links[row].previous == NONE
            empty: cython.bint = self.threads.may_be_empty(at_start)
            threads: Int = self.threads.advance(self.threads.start(at_start))
            if empty or self.threads.accepted or threads != NONE:
                leader = self.attempts.open(key, row)
                self.attempts.link(key, previous, leader)
                if empty:
                    self.attempts.records[leader].end = EMPTY
                    self.note_acceptance(key, row, threads)
                thinned |= self.record(key, leader, row, threads)
        if self.threads.work - work > self.threads.limit:
            self.threads.overflow()
        if thinned:
            self.thin_out(slot)
        return self.pass_failures(slot) if starts else 0

    def record(self, key: KeyRef, leader: Int, row: Int, threads: Int) -> cython.bint:
        """Keeps the outcome of a cohort's step, and says whether it or an older one now has no threads."""
        attempt: AttemptRef = cython.address(self.attempts.records[leader])
        if self.threads.accepted:
            attempt.end, attempt.accepted_at, key.end_mark = row, self.tick, self.threads.end_mark
            self.note_acceptance(key, row, threads)
        self.rows.links[row].mark = self.threads.mark
        news: Hash = self.threads.taken & ~attempt.reached
        attempt.reached |= news
        label: Int = 0
        while news:
            self.reaches[label] += attempt.members * (news & 1)
            news, label = news >> 1, label + 1
        attempt.threads = threads
        if threads == NONE or not key.wide:
            return threads == NONE
        older: Int = self.seen.swap(self.threads.fingerprint(threads) ^ attempt.reached, leader)
        if older == NONE:
            return False
        twin: AttemptRef = cython.address(self.attempts.records[older])
        if twin.reached != attempt.reached or not self.threads.equals(twin.threads, threads):
            return False
        twin.threads = self.threads.discard(twin.threads)
        self.attempts.merge(older, leader, self.tick)
        return True

    def note_acceptance(self, key: KeyRef, row: Int, threads: Int) -> Int:
        if threads != NONE or not self.rules.eager:
            if not key.accepted:
                key.accept_time = self.time_of(row)
            key.accepted = key.scanned
        return 0

    def thin_out(self, slot: Int) -> Int:
        """Takes the attempts without threads off the live list."""
        key: KeyRef = cython.address(self.keys[slot])
        previous: Int = NONE
        leader: Int = key.live
        while leader != NONE:
            following: Int = self.attempts.records[leader].next_live
            if self.attempts.records[leader].threads != NONE:
                previous = leader
            else:
                self.attempts.link(key, previous, following)
                if self.rules.eager and self.attempts.records[leader].parent == NONE:
                    self.settle_cohort(slot, leader)
            leader = following
        return 0

    def settle_cohort(self, slot: Int, leader: Int) -> Int:
        """Gives the matches of a cohort that has ended, without waiting for older attempts."""
        key: KeyRef = cython.address(self.keys[slot])
        left: Int = self.attempts.records[leader].members
        member: Int = leader
        while left > 1:
            member = self.attempts.records[member].older
            left -= self.attempts.leader(member) == leader
        while member != NONE:
            attempt: AttemptRef = cython.address(self.attempts.records[member])
            following: Int = NONE if member == leader else attempt.younger
            if self.attempts.leader(member) == leader:
                if attempt.end != NONE and not self.muted:
                    self.report(slot, attempt.row, attempt.end, NONE)
                self.attempts.close(key, member)
            member = following
        return 0

    def report(self, slot: Int, first: Int, last: Int, end_mark: Int) -> Long:
        key: KeyRef = cython.address(self.keys[slot])
        key.number += self.rules.numbered
        if last == EMPTY and not self.rules.shows_empty:
            return 0
        return self.found.add(slot, max(1, key.number), first, last, end_mark)

    def settle(self, slot: Int) -> Int:
        """Gives the oldest attempt's result, and goes where AFTER MATCH SKIP says."""
        key: KeyRef = cython.address(self.keys[slot])
        last: Int = self.attempts.records[key.oldest].end
        if last == NONE:
            return self.move_head(slot, 1)
        # Only the single attempt of a narrow key can note its marks in the rows.
        end_mark: Int = NONE if key.wide or self.rules.anchored_at_end else key.end_mark
        length: Long = self.report(slot, key.head, last, end_mark)
        key.covered = max(key.covered, length, 1)
        if last == EMPTY or self.rules.skip == records.TO_NEXT_ROW:
            return self.move_head(slot, 1)
        if self.rules.skip == records.PAST_LAST_ROW:
            return self.move_head(slot, length)
        target: Long = self.found.find_row(self.skips, self.rules.skip == records.TO_LAST)
        if target <= 0:
            self.refuse_skip(target == NONE)
        return self.move_head(slot, target)

    def move_head(self, slot: Int, skipped: Long) -> Int:
        """Closes the attempts at so many rows. A narrow key goes back to the row after them."""
        key: KeyRef = cython.address(self.keys[slot])
        if self.reporter is not None and skipped > 1:
            self.report_skip(key.head, skipped - 1)
        for _ in range(skipped):
            if key.oldest != NONE and self.attempts.records[key.oldest].row == key.head:
                self.attempts.close_oldest(key, self.threads)
            self.pass_row(slot)
        if key.wide:
            return self.pass_failures(slot)
        # Where attempts may leap, the way back counts as long only once one has had to walk it.
        way_back: Int = key.scanned if self.extremes is None else min(key.scanned, key.repeated)
        key.wide = way_back > _LONGEST_WAY_BACK and not self.rules.never_wide
        key.seen = 0 if key.wide or self.extremes is None else key.seen + key.scanned
        key.repeated = 0
        key.cursor, key.ahead = key.head, key.ahead + key.scanned
        key.scanned = key.accepted = 0
        return 0

    def pass_failures(self, slot: Int) -> Int:
        """Moves the head over rows that were tried as starts and have no attempt."""
        key: KeyRef = cython.address(self.keys[slot])
        key.repeated = 0
        while key.scanned and (key.oldest == NONE or self.attempts.records[key.oldest].row != key.head):
            self.pass_row(slot)
        return 0

    def pass_row(self, slot: Int) -> Int:
        key: KeyRef = cython.address(self.keys[slot])
        row: Int = key.head
        if self.reporter is not None:
            self.report_left(row, key.number + 1)
        if self.rules.shows_unmatched and not key.covered:
            self.found.add(slot, 0, row, EMPTY, NONE)
        key.head = self.rows.links[row].next
        if key.scanned:
            key.scanned -= 1
        else:
            key.cursor, key.ahead = key.head, key.ahead - 1
            key.seen -= key.seen > 0
        self.passed += 1
        key.covered -= key.covered > 0
        key.accepted -= key.accepted > 0
        if key.behind < self.rules.lookback:
            key.behind += 1
        else:
            row = self.rows.shift(row, -key.behind)
            if row == key.last:
                key.last = NONE
            self.rows.release(row)
        return 0

    # What takes the GIL stands apart, so that its callers need none.

    def pause(self, slot: Int) -> Int:
        self.paused.append(slot)
        return 0

    def grow_idle(self) -> Int:
        self.idle = np.resize(self.idle, 2 * self.idle_count)
        return 0

    def refuse_skip(self, is_absent: cython.bint) -> Int:
        raise self.skip_error(is_absent)

    def report_skip(self, row: Int, count: Long) -> Int:
        self.reporter.skipped(row, count)
        return 0

    def report_left(self, row: Int, number: Long) -> Int:
        self.reporter.left(row, number)
        return 0
