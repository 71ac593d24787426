"""A reader's state for one stream, as it goes into the journal and comes out again."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from gridcep.fleet.fleet import Tick
from gridcep.fleet.identity import Events
from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.node.ends import fitted
from gridcep.plan.basic import Source
from gridcep.runtime.cluster.readers.steps import Entry, contents, unpack
from gridcep.runtime.live.reader import Reader


def snapshot(reader: Reader, stream: str, keys: Mapping[str, bool]) -> State:
    """`keys` says of each of its inputs whether this is the first producer's reader."""
    return {
        "time": reader.generator.snapshot()[stream],
        "intake": reader.intakes[stream].snapshot(),
        "positions": {key: reader.positions[key] for key in keys},
        "keys": keys,
    }


def restore(reader: Reader, stream: str, history: Sequence[Entry]) -> dict[str, bool]:
    """From a snapshot and the steps after it, of whose events the fleet hears those that passed.

    Gives the `keys` of the snapshot.
    """
    state, intake, generator = unpack(history[0].snapshots[stream]), reader.intakes[stream], reader.generator
    generator.restore({stream: state["time"]})
    intake.restore(state["intake"])
    reader.positions |= state["positions"]
    for entry in history[1:]:
        for part in (part for part in entry.parts if part.stream == stream):
            change, (events, _) = unpack(entry.changes[stream]), contents(part)
            for key, progress in change["progress"].items():
                reader.positions.setdefault(key, {}).update(progress)
            if events is not None:
                _hear_again(reader, stream, fitted(events, intake.source), change["heard"])
            for event_id in (*change["ids"], *_ids_in(events, intake.source)):
                intake.is_fresh(event_id)
            intake.next_seq = change["next_seq"] + part.shift
            generator.advance(stream, part.watermark)
    return dict(state.get("keys", {}))


def _hear_again(reader: Reader, stream: str, events: Batch, heard: Sequence[Sequence[Any]]) -> None:
    generator, first = reader.generator, 0
    for rows, _, clock, lane, spread, senders in heard:
        generator.receive(stream, Events(events.slice(first, rows), senders, lane, spread), clock)
        generator.follow_fleets({stream: Tick()}, clock)
        generator.fleets[stream].take_faults()
        first += rows


def _ids_in(events: Batch | None, source: Source) -> list[str | None]:
    if events is None or source.id_column not in events.schema.names:
        return []
    return list(events.column(source.id_column).cast(pa.string()).to_pylist())
