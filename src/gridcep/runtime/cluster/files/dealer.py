"""Merges a stream's portions into one order on the driver, without their events leaving the readers.

A reader offers the times of the events that it has read. In each turn the dealer gives those that nothing
can precede any more their SEQ, the one that a run on one machine gives them, and the readers let them in.
So all readers keep pace in event time, and ties fall by file and then by line.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridcep.model.events import Reject
from gridcep.model.time import FOREVER
from gridcep.node.messages import Mark, Watermark
from gridcep.runtime.cluster.files.readers import Progress
from gridcep.runtime.cluster.files.share import Offer, Take, Turn

# With two orders on their way, a worker need not wait for the driver between them.
_UNDER_WAY = 2
# The reads that one worker may hold. Where files follow each other in time, only this lets readers overlap.
_MOST_AHEAD, _LEAST_AHEAD = 10, 3


@dataclass
class _Hand:
    """What a reader has offered and not yet let in."""

    worker: str
    progress: Progress
    offers: deque[Offer] = field(default_factory=deque)
    # Of the first offer.
    taken: int = 0
    asked: int = 0
    heard: int = 0
    early: dict[int, Offer] = field(default_factory=dict)
    is_read: bool = False

    def window(self) -> list[Offer] | None:
        """Enough for a full turn, or None if that has yet to be read."""
        size = 2 if self.taken else 1
        return list(self.offers)[:size] if len(self.offers) >= size or self.is_read else None


class Dealer:
    def __init__(
        self,
        stream: str,
        readers: Sequence[str],
        units: Mapping[str, str],
        saved: Sequence[Progress],
        *,
        sparing: bool,
    ) -> None:
        """`readers` has the worker of each portion, and `units` that of each source unit, in their order.

        If `sparing`, a worker that has no part in a turn is told the time only now and then.
        """
        self._sparing, self._takes_untold = sparing, 0
        self._stream, self._units, self._unit_names = stream, units, list(units)
        self._hands = [_Hand(worker, at, is_read=at.done) for worker, at in zip(readers, saved, strict=True)]
        crowd = max(map(readers.count, readers))
        self._ahead = _LEAST_AHEAD if len(readers) == 1 else max(_LEAST_AHEAD, _MOST_AHEAD // crowd)
        self._unanswered = self._last_turn = 0

    @property
    def portions(self) -> list[Progress]:
        return [hand.progress for hand in self._hands]

    def reads(self) -> Iterator[tuple[str, int]]:
        """The workers that should read on, each with the portion."""
        for number, hand in enumerate(self._hands):
            while not hand.is_read and hand.asked - hand.heard < min(
                _UNDER_WAY, self._ahead - len(hand.offers)
            ):
                hand.asked += 1
                yield hand.worker, number

    def hear(self, offer: Offer) -> list[Reject]:
        """Gives the rejects that now count as read."""
        hand, rejects = self._hands[offer.portion], []
        hand.early[offer.number] = offer
        while (due := hand.early.pop(hand.heard, None)) is not None:
            hand.heard += 1
            if not hand.is_read:
                hand.offers.append(due)
                hand.is_read = due.following is None
                rejects += due.rejects
        hand.progress = replace(hand.progress, rejects=hand.progress.rejects + len(rejects))
        return rejects

    def note_answer(self) -> None:
        self._unanswered -= 1

    def deal(self) -> dict[str, Turn]:
        """By worker. Empty if a reader or the workers must be waited for."""
        hands = {number: hand for number, hand in enumerate(self._hands) if not hand.progress.done}
        windows = {number: window for number, hand in hands.items() if (window := hand.window()) is not None}
        if not hands or len(windows) < len(hands) or self._unanswered > (_UNDER_WAY - 1) * self._last_turn:
            return {}
        first = sum(hand.progress.rows for hand in self._hands)
        takes = self._rank(windows, first)
        for number, take in takes.items():
            self._advance(hands[number], take.rows)
        marks = [Watermark(total(self.portions).watermark)]
        takes = {number: take for number, take in takes.items() if take.rows}
        self._takes_untold += len(takes)
        spared = self._sparing and takes and self._takes_untold < len(self._units)
        return self._turns(takes, marks, to_all=not spared)

    def mark(self, marks: list[Mark]) -> dict[str, Turn]:
        """A turn without events."""
        return self._turns({}, marks, to_all=True)

    def _rank(self, windows: Mapping[int, list[Offer]], first: int) -> dict[int, Take]:
        units = {n: sorted(frozenset[int]().union(*(o.units for o in w))) for n, w in windows.items()}
        if len(self._hands) == 1:
            return {0: Take(windows[0][0].rows, first, None, units[0])}
        limit = min((w[-1].following for w in windows.values() if w[-1].following), default=(FOREVER, 0))
        due = {n: _up_to(window, self._hands[n].taken, limit) for n, window in windows.items()}
        ranks = _ranks([keys for keys in due.values() if len(keys[0])])
        return {
            number: Take(len(moments), first, next(ranks) if len(moments) else None, units[number])
            for number, (moments, _) in due.items()
        }

    def _advance(self, hand: _Hand, rows: int) -> None:
        progress = replace(hand.progress, rows=hand.progress.rows + rows)
        hand.taken += rows
        while hand.offers and hand.taken >= hand.offers[0].rows:
            offer = hand.offers.popleft()
            hand.taken -= offer.rows
            time = max(offer.last, progress.watermark) if offer.following is None else offer.following[0]
            progress = replace(
                progress, watermark=time, done=offer.following is None, fraction=offer.fraction
            )
        if hand.offers and len(hand.offers[0].times):
            progress = replace(progress, watermark=int(hand.offers[0].times[hand.taken]))
        hand.progress = progress

    def _turns(self, takes: Mapping[int, Take], marks: Sequence[Mark], *, to_all: bool) -> dict[str, Turn]:
        readers = [self._hands[number].worker for number in takes]
        fed = [self._unit_names[index] for take in takes.values() for index in take.units]
        told = [self._units[unit] for unit in (self._units if to_all else fed)]
        turns = {worker: Turn(self._stream, {}, {}, marks) for worker in [*readers, *told]}
        self._takes_untold = 0 if to_all else self._takes_untold
        for (number, take), reader in zip(takes.items(), readers, strict=True):
            turns[reader].takes[number] = take
            for unit in (self._unit_names[index] for index in take.units):
                turns[self._units[unit]].senders.setdefault(unit, []).append(reader)
        self._unanswered, self._last_turn = self._unanswered + len(turns), len(turns)
        return turns


def total(portions: Sequence[Progress]) -> Progress:
    waiting = [each.watermark for each in portions if not each.done]
    return Progress(
        sum(each.rows for each in portions),
        sum(each.rejects for each in portions),
        min(waiting) if waiting else max(each.watermark for each in portions),
        not waiting,
        sum(each.fraction for each in portions) / len(portions),
    )


def _up_to(window: Sequence[Offer], taken: int, limit: tuple[int, int]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The times and pieces of the events that are left and do not come after the limit."""
    moments, pieces = [], []
    for offer in window:
        tied, after = offer.times.searchsorted(limit[0]), offer.times.searchsorted(limit[0], side="right")
        end = tied + np.count_nonzero(offer.pieces[tied:after].astype(np.int64) <= limit[1])
        moments.append(offer.times[taken:end])
        pieces.append(offer.pieces[taken:end])
        taken = 0
    return np.concatenate(moments), np.concatenate(pieces)


def _ranks(parts: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> Iterator[NDArray[np.uint32] | None]:
    """For each part, the places of its events among those of all. None stands for 0, 1, 2 and so on."""
    if len(parts) < 2:
        return iter([None])
    moments, pieces = (np.concatenate(keys) for keys in zip(*parts, strict=True))
    in_order = not (pieces[1:] < pieces[:-1]).any()
    order = np.argsort(moments, kind="stable") if in_order else np.lexsort((pieces, moments))
    ranks = np.empty(len(order), np.uint32)
    ranks[order] = np.arange(len(order), dtype=np.uint32)
    return iter(np.split(ranks, np.cumsum([len(part[0]) for part in parts])[:-1]))
