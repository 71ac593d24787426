"""The `faults` of a topology file: slow links, cut links and bursts."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gridcep.model.document import MILLISECONDS, Entry
from gridcep.model.events import SEQ, Batch, seqs, times
from gridcep.model.time import MILLISECOND
from gridcep.model.topology import Topology
from gridcep.plan.graph import Plan

_KINDS = ("slow", "cut", "burst")
MOST_COPIES = 100


@dataclass(frozen=True)
class Fault:
    """Holds from `start` to `end`, in microseconds after the first event."""

    kind: str
    subject: str
    start: int
    end: int
    factor: float = 1.0
    link: int = -1


def read_faults(topology: Topology, plan: Plan) -> list[Fault]:
    section = topology.sections.get("faults")
    return [_read_fault(entry, topology, plan) for entry in section.items()] if section else []


def duration(entry: Entry) -> int:
    return round(entry.amount(MILLISECONDS) * MILLISECOND)


def with_bursts(stream: str, batch: Batch, bursts: list[Fault], origin: int) -> Batch:
    """Repeats the events that fall in a burst. SEQ is spread out to make room for the copies."""
    own = [burst for burst in bursts if burst.subject == stream]
    if not own:
        return batch
    elapsed = times(batch) - origin
    copies = np.ones(batch.num_rows, np.int64)
    for burst in own:
        inside = (burst.start <= elapsed) & (elapsed < burst.end)
        copies[inside] = np.maximum(copies[inside], int(burst.factor))
    rows = np.repeat(np.arange(batch.num_rows), copies)
    copy_number = np.arange(len(rows)) - (np.cumsum(copies) - copies)[rows]
    spread = pa.array(seqs(batch)[rows] * (MOST_COPIES + 1) + copy_number)
    return batch.take(rows).set_column(batch.schema.get_field_index(SEQ), SEQ, spread)


def _read_fault(entry: Entry, topology: Topology, plan: Plan) -> Fault:
    given = entry.fields([*_KINDS, "at", "for", "factor"], required=["for"])
    kinds = [kind for kind in _KINDS if kind in given]
    if len(kinds) != 1:
        raise entry.error('A fault has one of "slow: [NODE, NODE]", "cut: [NODE, NODE]" and "burst: STREAM".')
    kind = kinds[0]
    if (kind == "cut") == ("factor" in given):
        raise entry.error('A cut has no "factor".' if kind == "cut" else '"factor" is missing here.')
    start = duration(given["at"]) if "at" in given else 0
    end = start + duration(given["for"])
    if kind == "burst":
        stream = given[kind].one_of([source.name for source in plan.sources if not source.is_table], "stream")
        if not 1 <= (copies := given["factor"].count()) <= MOST_COPIES:
            raise given["factor"].error(f"A burst's factor is from 1 to {MOST_COPIES}.")
        return Fault(kind, stream, start, end, copies)
    ends = [end_node.one_of(topology.by_name, "node") for end_node in given[kind].items()]
    for number, link in enumerate(topology.links):
        if sorted(ends) == sorted((link.a, link.b)):
            factor = given["factor"].positive() if kind == "slow" else 1.0
            return Fault(kind, f"{link.a} to {link.b}", start, end, factor, number)
    raise given[kind].error(f"No link joins {' and '.join(ends)}. Name the two ends of one link.")
