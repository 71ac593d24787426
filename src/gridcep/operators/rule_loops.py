# cython: language_level=3, boundscheck=True, wraparound=False, cdivision=True
# mypy: warn-return-any=False
"""The per-event loops of lookups, contexts, throttles and alarms.

They see only numbers: keys are slots of a KeyTable, and rows are positions in a RowShelf.
"""

from typing import Any

import cython
import numpy as np
from cython.cimports.gridcep.model.native import (
    Bytes,
    ConstBytes,
    ConstInts,
    ConstLongs,
    Long,
    Longs,
    LongTable,
)

from gridcep.model.time import FOREVER

NONE = cython.declare(Long, -1)
NEVER = cython.declare(Long, FOREVER)


@cython.final
@cython.cclass
class Table:
    """Rows of integers that grow on demand; a new row is all NONE."""

    cells: LongTable
    size: Long

    def __init__(self, width: int) -> None:
        self.cells = np.full((4, width), NONE, np.int64)
        self.size = 0

    @cython.ccall
    def reserve(self, size: Long) -> cython.void:
        if size > self.cells.shape[0]:
            grown = np.full((max(size, 2 * self.size), self.cells.shape[1]), NONE, np.int64)
            grown[: self.size] = self.view()
            self.cells = grown
        self.size = max(size, self.size)

    @cython.cfunc
    def add(self) -> Long:
        self.reserve(self.size + 1)
        return self.size - 1

    def view(self) -> Any:
        return np.asarray(self.cells)[: self.size]

    def drain(self) -> Any:
        """Empties the table, and gives what it held column by column."""
        columns = self.view().T.copy()
        self.size = 0
        return columns


@cython.final
@cython.cclass
class Chains:
    """Doubly linked lists of numbered items. An item is in at most one."""

    links: Table  # for each item: previous, next, chain
    ends: Table  # for each chain: first, last

    def __init__(self) -> None:
        self.links = Table(3)
        self.ends = Table(2)

    @cython.ccall
    def first(self, chain: Long) -> Long:
        return self.ends.cells[chain, 0] if chain < self.ends.size else NONE

    @cython.cfunc
    def last(self, chain: Long) -> Long:
        return self.ends.cells[chain, 1] if chain < self.ends.size else NONE

    @cython.cfunc
    def after(self, item: Long) -> Long:
        return self.links.cells[item, 1]

    @cython.cfunc
    def chain_of(self, item: Long) -> Long:
        return self.links.cells[item, 2] if item < self.links.size else NONE

    @cython.cfunc
    def append(self, chain: Long, item: Long) -> cython.void:
        self.links.reserve(item + 1)
        self.ends.reserve(chain + 1)
        last: Long = self.ends.cells[chain, 1]
        self.links.cells[item, 0] = last
        self.links.cells[item, 1] = NONE
        self.links.cells[item, 2] = chain
        if last == NONE:
            self.ends.cells[chain, 0] = item
        else:
            self.links.cells[last, 1] = item
        self.ends.cells[chain, 1] = item

    @cython.cfunc
    def remove(self, item: Long) -> cython.void:
        chain: Long = self.chain_of(item)
        if chain == NONE:
            return
        before: Long = self.links.cells[item, 0]
        after: Long = self.links.cells[item, 1]
        if before == NONE:
            self.ends.cells[chain, 0] = after
        else:
            self.links.cells[before, 1] = after
        if after == NONE:
            self.ends.cells[chain, 1] = before
        else:
            self.links.cells[after, 0] = before
        self.links.cells[item, 2] = NONE

    def reorder(self, items: ConstLongs) -> None:
        """Moves each to the end of its chain."""
        at: Long
        for at in range(items.shape[0]):
            chain: Long = self.chain_of(items[at])
            self.remove(items[at])
            self.append(chain, items[at])

    def lengths(self, chains: ConstInts) -> Any:
        counts: Longs = np.zeros(chains.shape[0], np.int64)
        at: Long
        for at in range(chains.shape[0]):
            item: Long = self.first(chains[at])
            while item != NONE:
                counts[at] += 1
                item = self.after(item)
        return np.asarray(counts)

    def empty(self, chains: Any) -> Any:
        """A mask of those among `chains` that have no item."""
        self.ends.reserve(int(chains.max(initial=NONE)) + 1)
        return self.ends.view()[chains, 0] == NONE


@cython.final
@cython.cclass
class Pool:
    """Hands out small numbers, and takes them back."""

    spare: Table
    count: Long  # of the numbers handed out so far

    def __init__(self) -> None:
        self.spare = Table(1)
        self.count = 0

    @cython.cfunc
    def take(self) -> Long:
        if self.spare.size:
            self.spare.size -= 1
            return self.spare.cells[self.spare.size, 0]
        self.count += 1
        return self.count - 1

    @cython.cfunc
    def give(self, number: Long) -> cython.void:
        row: Long = self.spare.add()
        self.spare.cells[row, 0] = number

    @cython.cfunc
    def in_use(self) -> Long:
        return self.count - self.spare.size


@cython.final
@cython.cclass
class RowIndex:
    """The current row of each key, chained by the bucket under which events look for it."""

    rows: Table  # for each key: its row's position, and how many changes came before it
    changes: Long
    buckets: Chains
    pairs: Table
    vacated: Table

    def __init__(self) -> None:
        self.rows = Table(2)
        self.changes = 0
        self.buckets = Chains()
        self.pairs = Table(2)
        self.vacated = Table(1)

    def run(self, steps: ConstLongs, keys: ConstInts, buckets: ConstInts, start: Long, limit: Long) -> Any:
        """Applies changes and answers events from `start`, until there are about `limit` pairs.

        An event has NONE as its key. A change has its row's position as its step, or NONE to withdraw.
        Gives where it stopped, and the pairs: events, and the positions of their rows.
        """
        at: Long = start
        while at < keys.shape[0] and self.pairs.size < limit:
            if keys[at] != NONE:
                self._put(keys[at], buckets[at], steps[at])
            elif buckets[at] != NONE:
                self._answer(at, buckets[at])
            at += 1
        return at, *self.pairs.drain()

    @cython.cfunc
    def _put(self, key: Long, bucket: Long, position: Long) -> cython.void:
        self.rows.reserve(key + 1)
        self.rows.cells[key, 0], self.rows.cells[key, 1] = position, self.changes
        self.changes += 1
        if self.buckets.chain_of(key) != NONE:
            row: Long = self.vacated.add()
            self.vacated.cells[row, 0] = self.buckets.chain_of(key)
            self.buckets.remove(key)
        if position != NONE and bucket != NONE:
            self.buckets.append(bucket, key)

    @cython.cfunc
    def _answer(self, event: Long, bucket: Long) -> cython.void:
        key: Long = self.buckets.first(bucket)
        while key != NONE:
            pair: Long = self.pairs.add()
            self.pairs.cells[pair, 0] = event
            self.pairs.cells[pair, 1] = self.rows.cells[key, 0]
            key = self.buckets.after(key)

    def positions(self) -> Any:
        """A view, by key."""
        return self.rows.view()[:, 0]

    def listed(self, keys: Any) -> Any:
        """The keys, buckets, positions and order of arrival of these keys' rows."""
        self.buckets.links.reserve(self.rows.size)
        positions, arrivals = self.rows.view()[keys].T
        return keys, self.buckets.links.view()[keys, 2], positions, arrivals

    def drain_vacated(self) -> Any:
        """The buckets that have lost a row."""
        return self.vacated.drain()[0]

    def empty(self, buckets: Any) -> Any:
        return self.buckets.empty(buckets)


@cython.final
@cython.cclass
class Instances:
    """The open instances of a context. All last equally long, so the oldest is the first to expire.

    Where time goes by key, that holds only within a key.
    """

    duration: Long  # 0 for no limit
    overlapping: cython.bint
    pool: Pool
    facts: Table  # for each instance: start, number, seq, how many opened before it
    arrivals: Long
    by_key: Chains
    by_age: Chains
    opened: Table  # event, number
    closed: Table  # key, start, number, seq, end

    def __init__(self, duration: int, overlapping: bool) -> None:
        self.duration = duration
        self.overlapping = overlapping
        self.pool = Pool()
        self.facts = Table(4)
        self.arrivals = 0
        self.by_key = Chains()
        self.by_age = Chains()
        self.opened = Table(2)
        self.closed = Table(5)

    def __len__(self) -> int:
        return self.pool.in_use()

    def run(
        self, times: ConstLongs, seqs: ConstLongs, keys: ConstInts, closes: ConstBytes, by_key: cython.bint
    ) -> Any:
        """Gives the events that opened an instance, and the numbers of those instances."""
        at: Long
        for at in range(times.shape[0]):
            if by_key:
                self._expire_key(keys[at], times[at])
            else:
                self.expire(times[at])
            if closes[at]:
                while self.by_key.first(keys[at]) != NONE:
                    self._close(self.by_key.first(keys[at]), times[at])
            elif self.overlapping or self.by_key.first(keys[at]) == NONE:
                self._open(at, keys[at], times[at], seqs[at])
        return self.opened.drain()

    @cython.ccall
    def expire(self, now: Long) -> cython.void:
        while self.duration:
            oldest: Long = self.by_age.first(0)
            if oldest == NONE or self.facts.cells[oldest, 0] + self.duration > now:
                break
            self._close(oldest, self.facts.cells[oldest, 0] + self.duration)

    def expire_keys(self, keys: ConstInts, times: ConstLongs) -> None:
        at: Long
        for at in range(keys.shape[0]):
            self._expire_key(keys[at], times[at])

    def deadlines(self, keys: ConstInts) -> Any:
        """When each key's oldest instance expires, or FOREVER."""
        ends: Longs = np.empty(keys.shape[0], np.int64)
        at: Long
        for at in range(keys.shape[0]):
            ends[at] = self._first_end(keys[at])
        return np.asarray(ends)

    def counts(self, keys: Any) -> Any:
        return self.by_key.lengths(keys)

    def listed(self, keys: ConstInts) -> Any:
        """The facts of these keys' instances, key after key."""
        instances: Table = Table(1)
        at: Long
        for at in range(keys.shape[0]):
            instance: Long = self.by_key.first(keys[at])
            while instance != NONE:
                row: Long = instances.add()
                instances.cells[row, 0] = instance
                instance = self.by_key.after(instance)
        return self.facts.view()[instances.view()[:, 0]]

    def load(self, keys: ConstInts, facts: Any) -> None:
        """Takes back what `listed` gave, before any event. Then `sort_timers`."""
        first: Long = self.facts.size
        self.facts.reserve(first + keys.shape[0])
        self.facts.view()[first:] = facts
        at: Long
        for at in range(keys.shape[0]):
            instance: Long = self.pool.take()
            self.by_key.append(keys[at], instance)
            self.by_age.append(0, instance)

    def sort_timers(self, by_key: bool) -> None:
        """Where time goes by key, the order serves only shedding, which takes the first to have come."""
        starts, _, _, arrivals = self.facts.view().T
        self.by_age.reorder(np.lexsort((arrivals,) if by_key else (arrivals, starts)))
        self.arrivals = arrivals.max(initial=NONE) + 1

    @cython.cfunc
    def _first_end(self, key: Long) -> Long:
        oldest: Long = self.by_key.first(key)
        return self.facts.cells[oldest, 0] + self.duration if self.duration and oldest != NONE else NEVER

    @cython.cfunc
    def _expire_key(self, key: Long, now: Long) -> cython.void:
        while self._first_end(key) <= min(now, NEVER - 1):
            self._close(self.by_key.first(key), self._first_end(key))

    def close_oldest(self, count: Long, now: Long) -> None:
        for _ in range(min(count, len(self))):
            self._close(self.by_age.first(0), now)

    def deadline(self) -> int | None:
        oldest: Long = self.by_age.first(0)
        return self.facts.cells[oldest, 0] + self.duration if self.duration and oldest != NONE else None

    @cython.cfunc
    def _open(self, event: Long, key: Long, time: Long, seq: Long) -> cython.void:
        number: Long = 0
        latest: Long = self.by_key.last(key)
        if latest != NONE and self.facts.cells[latest, 0] == time:
            number = self.facts.cells[latest, 1] + 1
        instance: Long = self.pool.take()
        self.facts.reserve(instance + 1)
        self.facts.cells[instance, 0] = time
        self.facts.cells[instance, 1] = number
        self.facts.cells[instance, 2] = seq
        self.facts.cells[instance, 3] = self.arrivals
        self.arrivals += 1
        self.by_key.append(key, instance)
        self.by_age.append(0, instance)
        row: Long = self.opened.add()
        self.opened.cells[row, 0] = event
        self.opened.cells[row, 1] = number

    @cython.cfunc
    def _close(self, instance: Long, time: Long) -> cython.void:
        row: Long = self.closed.add()
        fact: Long
        self.closed.cells[row, 0] = self.by_key.chain_of(instance)
        for fact in range(3):
            self.closed.cells[row, 1 + fact] = self.facts.cells[instance, fact]
        self.closed.cells[row, 4] = time
        self.by_key.remove(instance)
        self.by_age.remove(instance)
        self.pool.give(instance)

    def drain_closed(self) -> Any:
        """The keys, starts, numbers, SEQs and ends of the instances that have closed."""
        return self.closed.drain()

    def idle(self, keys: Any) -> Any:
        return self.by_key.empty(keys)


# The two sides of an alarm, which number its timer chains and the bits of a reading.
RAISING = cython.declare(Long, 0)
CLEARING = cython.declare(Long, 1)
# What an alarm keeps for a key. SIDE is the one it waits for, and NONE when all is quiet. An episode lasts
# from when the raising condition becomes true until it fails early or the alarm clears.
SIDE = cython.declare(Long, 0)
EPISODE = cython.declare(Long, 1)
DUE = cython.declare(Long, 2)
ROW = cython.declare(Long, 3)
RAISED = cython.declare(Long, 4)
# Two cells, one for each side: the number of members that decide its quorum, less one.
VOTES = cython.declare(Long, 5)


@cython.final
@cython.cclass
class Alarms:
    """An alarm for each key. A side's hold time is fixed, so its timers fall due in the order of setting.

    Where time goes by key they do not, but a key has only one.
    """

    holds: ConstLongs
    quorums: ConstLongs  # for each side: 0 the latest reading, 1 any member, 2 every member
    keys: Table
    members: Table  # for each member and side: 1 if it is counted in VOTES
    timers: Chains
    episodes: Pool
    changes: Table  # key, side, time, row, raised at, episode
    ended: Table  # key, episode

    def __init__(self, holds: list[int], quorums: list[int]) -> None:
        self.holds = np.array(holds, np.int64)
        self.quorums = np.array(quorums, np.int64)
        self.keys = Table(7)
        self.members = Table(2)
        self.timers = Chains()
        self.episodes = Pool()
        self.changes = Table(6)
        self.ended = Table(2)

    def poll(self, keys: ConstInts, members: ConstInts, readings: ConstBytes) -> Any:
        """Turns readings, which have a bit for each side's condition, into what the quorums make of them."""
        verdicts: Bytes = np.array(readings)
        at: Long
        side: Long
        for at in range(keys.shape[0]):
            self.keys.reserve(keys[at] + 1)
            self.members.reserve(members[at] + 1)
            for side in range(2):
                if self.quorums[side] and self._vote(keys[at], members[at], side, readings[at] >> side & 1):
                    verdicts[at] |= 1 << side
                elif self.quorums[side]:
                    verdicts[at] &= ~(1 << side)
        return np.asarray(verdicts)

    @cython.cfunc
    def _vote(self, key: Long, member: Long, side: Long, holds: cython.bint) -> cython.bint:
        # ANY counts the members for the condition and EVERY those against, so the others need no state.
        every: cython.bint = self.quorums[side] == 2
        counts: Long = holds != every
        self.keys.cells[key, VOTES + side] += counts - (self.members.cells[member, side] == 1)
        self.members.cells[member, side] = counts
        return (self.keys.cells[key, VOTES + side] != NONE) != every

    def run(
        self, times: ConstLongs, keys: ConstInts, verdicts: ConstBytes, first_row: Long, by_key: cython.bint
    ) -> Any:
        """Gives each event's episode or NONE, and the side that its alarm was waiting for."""
        seen: LongTable = np.empty((2, times.shape[0]), np.int64)
        at: Long
        for at in range(times.shape[0]):
            key: Long = keys[at]
            if by_key:
                self._expire_key(key, times[at])
            else:
                self.expire(times[at])
            self.keys.reserve(key + 1)
            if self.keys.cells[key, SIDE] == NONE and verdicts[at] >> RAISING & 1:
                self.keys.cells[key, SIDE] = RAISING
                self.keys.cells[key, EPISODE] = self.episodes.take()
            side: Long = self.keys.cells[key, SIDE]
            seen[0, at] = self.keys.cells[key, EPISODE]
            seen[1, at] = side
            if side != NONE and verdicts[at] >> side & 1:
                self._hold(key, times[at], first_row + at)
            elif side != NONE:
                self._interrupt(key)
        return np.asarray(seen)

    @cython.cfunc
    def _hold(self, key: Long, time: Long, row: Long) -> cython.void:
        side: Long = self.keys.cells[key, SIDE]
        if self.timers.chain_of(key) == NONE:
            self.keys.cells[key, ROW] = row
            self.keys.cells[key, DUE] = time + self.holds[side]
            if self.holds[side]:
                self.timers.append(side, key)
            else:
                self._change(key)

    @cython.cfunc
    def _interrupt(self, key: Long) -> cython.void:
        self.timers.remove(key)
        self.keys.cells[key, ROW] = NONE
        if self.keys.cells[key, SIDE] == RAISING:
            self._end(key)

    @cython.cfunc
    def _change(self, key: Long) -> cython.void:
        side: Long = self.keys.cells[key, SIDE]
        if side == RAISING:
            self.keys.cells[key, RAISED] = self.keys.cells[key, DUE]
        row: Long = self.changes.add()
        self.changes.cells[row, 0] = key
        self.changes.cells[row, 1] = side
        self.changes.cells[row, 2] = self.keys.cells[key, DUE]
        self.changes.cells[row, 3] = self.keys.cells[key, ROW]
        self.changes.cells[row, 4] = self.keys.cells[key, RAISED]
        self.changes.cells[row, 5] = self.keys.cells[key, EPISODE]
        self.timers.remove(key)
        self.keys.cells[key, ROW] = NONE
        self.keys.cells[key, SIDE] = CLEARING
        if side == CLEARING:
            self._end(key)

    @cython.cfunc
    def _end(self, key: Long) -> cython.void:
        row: Long = self.ended.add()
        self.ended.cells[row, 0] = key
        self.ended.cells[row, 1] = self.keys.cells[key, EPISODE]
        self.keys.cells[key, SIDE] = NONE
        self.keys.cells[key, EPISODE] = NONE

    @cython.ccall
    def expire(self, now: Long) -> cython.void:
        side: Long
        for side in range(2):
            key: Long = self.timers.first(side)
            while key != NONE and self.keys.cells[key, DUE] <= now:
                self._change(key)
                key = self.timers.first(side)

    def deadline(self) -> int | None:
        key: Long
        dues = []
        for key in (self.timers.first(RAISING), self.timers.first(CLEARING)):
            if key != NONE:
                dues.append(self.keys.cells[key, DUE])
        return min(dues, default=None)

    def expire_keys(self, keys: ConstInts, times: ConstLongs) -> None:
        at: Long
        for at in range(keys.shape[0]):
            self._expire_key(keys[at], times[at])

    def deadlines(self, keys: Any) -> Any:
        """When each key's timer falls due, or FOREVER."""
        cells = self.keys.view()
        return np.where(cells[keys, ROW] == NONE, NEVER, cells[keys, DUE])

    def listed(self, keys: Any) -> Any:
        """For each key: side, due time, time of raising and two numbers of votes. Then episodes and rows."""
        cells = self.keys.view().take(keys, axis=0)
        records = cells[:, [SIDE, DUE, RAISED, VOTES, VOTES + 1]]
        records[:, 3:] += 1
        return records, cells[:, EPISODE], cells[:, ROW]

    def load(self, keys: Any, records: Any, rows: Any) -> Any:
        """Takes back what `listed` gave, before any event. Gives new episodes. Then `sort_timers`."""
        self.keys.reserve(int(keys.max()) + 1)
        cells = self.keys.view()
        cells[keys[:, None], [SIDE, DUE, RAISED, VOTES, VOTES + 1]] = records - [0, 0, 0, 1, 1]
        cells[keys, ROW] = rows
        own: ConstInts = keys
        at: Long
        for at in range(own.shape[0]):
            if self.keys.cells[own[at], SIDE] != NONE:
                self.keys.cells[own[at], EPISODE] = self.episodes.take()
            if self.keys.cells[own[at], ROW] != NONE:
                self.timers.append(self.keys.cells[own[at], SIDE], own[at])
        return cells[keys, EPISODE]

    def sort_timers(self, seqs: Any, by_key: bool) -> None:
        """As for Instances. `seqs` are those of the rows that started them, in the order of the keys."""
        timed = np.flatnonzero(self.positions() != NONE)
        self.timers.reorder(timed[np.lexsort((seqs,) if by_key else (seqs, self.keys.view()[timed, DUE]))])

    def votes(self, count: Long) -> Any:
        """A view of what the first `count` members count for on each side."""
        self.members.reserve(count)
        return self.members.view()

    @cython.cfunc
    def _expire_key(self, key: Long, now: Long) -> cython.void:
        if self.timers.chain_of(key) != NONE and self.keys.cells[key, DUE] <= now:
            self._change(key)

    def abandon(self, count: Long) -> int:
        """Ends the oldest episodes that have not raised yet, and says how many."""
        done: Long = 0
        while done < count and self.timers.first(RAISING) != NONE:
            self._interrupt(self.timers.first(RAISING))
            done += 1
        return done

    def drain_changes(self) -> Any:
        """The keys, sides, times, rows, times of raising and episodes of the alarms that have changed."""
        return self.changes.drain()

    def drain_ended(self) -> Any:
        """The keys and numbers of the episodes that are over. Only now may their numbers be used again."""
        row: Long
        for row in range(self.ended.size):
            self.episodes.give(self.ended.cells[row, 1])
        return self.ended.drain()

    def positions(self) -> Any:
        """A view, by key, of the rows that started a running timer."""
        return self.keys.view()[:, ROW]

    def raised(self, among: Any = None) -> Any:
        """The keys whose alarm is raised, and since when."""
        sides = self.keys.view()[:, SIDE]
        keys = np.flatnonzero(sides == CLEARING) if among is None else among[sides[among] == CLEARING]
        return keys, self.keys.view()[keys, RAISED]

    def idle_keys(self, keys: Any) -> Any:
        return (self.keys.view()[keys][:, [SIDE, VOTES, VOTES + 1]] == NONE).all(axis=1)

    def idle_members(self, members: Any) -> Any:
        return (self.members.view()[members] != 1).all(axis=1)
