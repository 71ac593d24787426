"""Learns from a running pattern what its events and attempts are worth. None of this is saved."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.compute.columns import Vector
from gridcep.compute.evaluate import evaluate
from gridcep.compute.hashing import hash_keys
from gridcep.compute.keys import KeyTable
from gridcep.model.events import Batch, concat, times
from gridcep.model.types import TEXT
from gridcep.shedding.lookahead import Lookahead
from gridcep.shedding.outline import Outline
from gridcep.shedding.rates import Rates

# For keys that are given as columns: rows of the roles that they await, and of when the latest began.
Awaiting: TypeAlias = Callable[[list[pa.Array], int], Vector]

# Events are counted in lots of this size. All counts are halved whenever this many have come.
_LOT = 512
_MEMORY = 1 << 16
_MOST_UNDECIDED = 8192
# The parts of the time limit by which attempts are told apart.
_AGES = 16
# A ranking of attempts looks at no more than this many, unless far more must go.
_CANDIDATES = 2048


class Worth:
    """An event is described by columns: those of its key, and then the values of the outline's features."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        roles = len(outline.follows)
        self._lookahead = Lookahead(outline)
        # A key's starts stand for all its events, or it could keep them and lose what completes them.
        self._by_key = [Rates(1, is_number=False, only=outline.starts)] if outline.keys else []
        self._rates = self._by_key + [
            Rates(roles, is_number=value.type != TEXT) for value in outline.features
        ]
        self._seen, self._won = np.zeros((2, roles))
        self._durations = np.zeros(_AGES)
        self._events: list[Batch] = []
        # Lots whose matches may be yet to come.
        self._undecided: deque[Batch] = deque()
        self._matched: list[tuple[Vector, list[pa.Array]]] = []
        self._uncounted = self._since_halving = self._rankings = 0

    def describe(self, batch: Batch) -> list[pa.Array]:
        return [*map(batch.column, self.outline.keys), *(evaluate(f, batch) for f in self.outline.features)]

    def note_events(self, batch: Batch) -> None:
        """Those that the operator has taken."""
        self._events.append(batch)
        self._uncounted += batch.num_rows
        if self._uncounted >= _LOT:
            self._count()

    def note_matches(self, roles: Vector, events: list[pa.Array], durations: Vector) -> None:
        """Takes all events of some matches, and for each match the time from its first event to its last."""
        self._matched.append((roles, events))
        np.add.at(self._durations, self._age(durations), 1.0)

    def of_events(self, batch: Batch, awaiting: Awaiting) -> NDArray[np.float64]:
        """From 0 to 1. The events may be in any order; they are taken to come in order of time."""
        outline, columns = self.outline, self.describe(batch)
        keys = columns[: len(outline.keys)]
        slots = KeyTable([key.type for key in keys]).slots(keys, batch.num_rows)
        order = np.lexsort((times(batch), slots))
        ends = np.cumsum(np.bincount(slots))
        awaited, since = awaiting([key.take(order[ends - 1]) for key in keys], len(ends))
        fits = outline.fits(batch)
        chances = self._chances(columns, len(fits)) if outline.is_exact else self._merits(columns, fits)
        events = times(batch)[order], fits[order], chances[:, order].ravel()
        scores = np.empty(batch.num_rows)
        scores[order] = self._lookahead.rate(events, (ends, awaited, since), self._usual())
        return np.where(scores > 0, self._of_runs(keys), 0.0) if outline.needs_runs else scores

    def sample(self, attempts: Vector, count: int) -> Vector:
        """Those to rank when `count` must go. Each ranking looks at others."""
        self._rankings += 1
        stride = max(1, len(attempts) // max(_CANDIDATES, 8 * count))
        return attempts[self._rankings % stride :: stride]

    def of_attempts(self, starts: list[pa.Array], done: Vector, ages: Vector) -> NDArray[np.float64]:
        """Matches for the time that they take room, by their first events, their length and their age."""
        outline = self.outline
        roles = [role for role in range(len(outline.follows)) if outline.starts >> role & 1]
        chance = np.minimum(self._chances(starts, len(done))[roles].max(axis=0, initial=0), 0.99)
        chance **= np.clip((outline.shortest - done) / max(1, outline.shortest - 1), 0.1, 1)
        if not (outline.within and self._durations.any()):
            return np.asarray(chance)
        # Of the matches, the share that is still open at each age, and the sum of that up to each age.
        open_share = np.append(np.cumsum(self._durations[::-1] + 0.1)[::-1], 0.0)
        open_share /= open_share[0]
        held = np.append(0.0, np.cumsum(open_share[:-1]))
        age, best = self._age(ages), np.zeros(len(done))
        # An attempt can be given up at any later age too, so the best of them counts.
        for until in range(1, _AGES + 1):
            room = chance * (held[until] - held[age]) + (1 - chance) * (until - age)
            gain = chance * (open_share[age] - open_share[until])
            best = np.maximum(best, np.divide(gain, room, out=np.zeros_like(best), where=until > age))
        return best

    def _age(self, spans: Vector) -> Vector:
        return np.asarray(np.clip(spans // max(1, self.outline.within // _AGES), 0, _AGES - 1))

    def _means(self) -> Vector:
        return np.asarray((self._won + 0.5) / (self._seen + 1))

    def _usual(self) -> float:
        starts = self.outline.starts >> np.arange(len(self._seen)) & 1 == 1
        return float(self._means().max(where=starts, initial=0))

    def _chances(self, columns: list[pa.Array], count: int) -> Vector:
        """By role and event. The key and each value are taken to tell something of their own."""
        return np.asarray(self._means()[:, None] * self._lifts(columns, count))

    def _lifts(self, columns: list[pa.Array], count: int) -> Vector:
        lifts = np.ones((len(self._seen), count))
        for rates, own in self._by_rates(columns):
            lifts *= rates.lifts(own)
        return lifts

    def _merits(self, columns: list[pa.Array], fits: Vector) -> Vector:
        """No role is preferred, and some keys are. So where values tell nothing, whole keys stay or go."""
        lifts, in_role = self._lifts(columns, len(fits)), self._in_roles(fits)
        lifts /= ((lifts * in_role).sum(axis=1, keepdims=True) + 1) / (in_role.sum(axis=1, keepdims=True) + 1)
        if self.outline.keys:
            lifts *= 1 + hash_keys(columns[: len(self.outline.keys)]) / 2.0**64
        return np.asarray(lifts / (1 + lifts))

    def _in_roles(self, fits: Vector) -> Vector:
        return np.asarray(fits >> np.arange(len(self._seen))[:, None] & 1)

    def _of_runs(self, keys: list[pa.Array]) -> Vector | float:
        """Where a hole breaks a match, a key's events are all worth the same, and no two keys are alike."""
        if not keys:
            return 0.5
        lift = self._by_key[0].lifts(keys)[0] * (1 + hash_keys(keys) / 2.0**74)
        return np.asarray(lift / (1 + lift))

    def _by_rates(self, columns: Sequence[pa.Array]) -> Iterator[tuple[Rates, list[pa.Array]]]:
        keys = len(self.outline.keys)
        groups = [list(columns[:keys])] * bool(keys) + [[column] for column in columns[keys:]]
        return zip(self._rates, groups, strict=True)

    def _count(self) -> None:
        self._undecided.append(concat(self._events))
        # Counted sooner, a key that has just been let in would seem never to match, and be shut out again.
        shares = np.cumsum(self._durations)
        wait = int(shares.searchsorted(0.9 * shares[-1]) + bool(shares[-1])) * self.outline.within // _AGES
        settled = int(times(self._undecided[-1]).max()) - wait
        while self._undecided and (
            times(self._undecided[0]).max() <= settled or sum(map(len, self._undecided)) > _MOST_UNDECIDED
        ):
            batch = self._undecided.popleft()
            roles, rows = np.nonzero(self._in_roles(self.outline.fits(batch)))
            self._seen += np.bincount(roles, minlength=len(self._seen))
            for rates, own in self._by_rates(self.describe(batch)):
                rates.fit(own)
                rates.count(rates.seen, roles, own, rows)
        if self._matched:
            all_roles, events = zip(*self._matched, strict=True)
            roles = np.concatenate(all_roles).astype(np.int64)
            self._won += np.bincount(roles, minlength=len(self._won))
            for rates, own in self._by_rates(
                [pa.concat_arrays(parts) for parts in zip(*events, strict=True)]
            ):
                rates.count(rates.won, roles, own, slice(None))
        self._since_halving += self._uncounted
        self._events, self._matched, self._uncounted = [], [], 0
        if self._since_halving >= _MEMORY:
            self._since_halving = 0
            for counts in (
                self._seen,
                self._won,
                self._durations,
                *(c for r in self._rates for c in (r.seen, r.won)),
            ):
                counts /= 2
        for rates in self._rates:
            rates.settle()
