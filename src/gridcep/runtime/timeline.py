"""Turns several finite inputs, each in order of time, into one series of rounds."""

import queue
import threading
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from gridcep.model.events import Batch, times
from gridcep.model.time import FOREVER
from gridcep.plan.basic import Source

_Item = TypeVar("_Item")
_ROUNDS_AHEAD = 2


@dataclass(frozen=True)
class Arrival:
    """Events of one input, if it has any in this round, and the watermark that follows them."""

    source: Source
    batch: Batch | None
    watermark: int


def rounds(inputs: Mapping[Source, Iterator[Batch]]) -> Generator[list[Arrival], None, None]:
    """Tables come first and whole. Streams then move in step, so that none has to wait long for another."""
    streams = {}
    for source, batches in inputs.items():
        if source.is_table:
            yield [*(Arrival(source, batch, int(times(batch)[-1])) for batch in batches if batch.num_rows)]
            yield [Arrival(source, None, FOREVER)]
        else:
            streams[source] = (batch for batch in batches if batch.num_rows)
    current: dict[Source, Batch | None] = dict.fromkeys(streams)
    while True:
        current = {
            source: next(streams[source], None) if batch is None else batch
            for source, batch in current.items()
        }
        ends = [int(times(batch)[-1]) for batch in current.values() if batch is not None]
        if not ends:
            return
        horizon = min(ends)
        arrivals = []
        for source, batch in current.items():
            due = 0 if batch is None else int(times(batch).searchsorted(horizon, side="right"))
            current[source] = rest = batch.slice(due) if batch is not None and due < batch.num_rows else None
            watermark = horizon if rest is None else int(times(rest)[0])
            arrivals.append(
                Arrival(source, batch.slice(0, due) if batch is not None and due else None, watermark)
            )
        yield arrivals


def read_ahead(items: Generator[_Item, None, None]) -> Generator[_Item, None, None]:
    """Produces the items in a thread of their own, so that reading and matching use a core each."""
    ready: queue.Queue[tuple[_Item] | BaseException | None] = queue.Queue(_ROUNDS_AHEAD)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item,))
                if abandoned.is_set():
                    break
            items.close()
        except BaseException as error:
            ready.put(error)
        else:
            ready.put(None)

    reader = threading.Thread(target=produce, name="gridcep-reader", daemon=True)
    reader.start()
    entry: tuple[_Item] | BaseException | None = None
    try:
        while isinstance(entry := ready.get(), tuple):
            yield entry[0]
    finally:
        abandoned.set()
        while isinstance(entry, tuple):
            entry = ready.get()
    if entry is not None:
        raise entry
