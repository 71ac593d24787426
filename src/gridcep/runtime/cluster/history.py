"""A live deployment's last checkpoint and all that has happened since, from which it can be rebuilt."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from gridcep.model.events import SEQ, TIME, Batch, seqs, times
from gridcep.model.state import State
from gridcep.node.messages import Message, Watermark, from_state, to_state
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.cluster.coordinator import Checkpoint
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.share import entry_key
from gridcep.runtime.reach import stages_on_tables

_Identity = tuple[str, int, int]


@dataclass
class History:
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    # By the id of the source: what each table had been given by then, for units that are added later.
    tables: dict[str, list[Message]] = field(default_factory=dict)
    # What has been given since, with the id of its source.
    inputs: list[tuple[str, Message]] = field(default_factory=list)
    # TIME and SEQ of the results that have been delivered since, with a label of their query.
    delivered: list[tuple[str, Batch]] = field(default_factory=list)
    # Results that no incarnation will make again, and that have yet to be handed on, by query.
    ready: list[tuple[str, Batch]] = field(default_factory=list)
    # Those of `delivered` that this incarnation has yet to make again.
    _expected: Counter[_Identity] = field(default_factory=Counter)

    def rewind(self) -> None:
        """A new incarnation is about to be given the inputs again."""
        self._expected = Counter(key for name, batch in self.delivered for key in _identities(name, batch))

    def caught_up(self) -> None:
        """Whatever was not made again by now was shed."""
        self._expected.clear()

    def take(self, query: Query, batch: Batch) -> None:
        """Makes results ready, but for those that an earlier incarnation has made."""
        if (fresh := self._fresh(query, batch)).num_rows:
            self.delivered.append((_label(query), fresh.select([TIME, SEQ])))
            self.ready.append((query.name, fresh))

    def rebase(self, checkpoint: Checkpoint) -> None:
        """The checkpoint must cover all results so far. Those that are still expected lie beyond it."""
        by_label: dict[str, list[dict[str, int]]] = {}
        for label, time, seq in self._expected.elements():
            by_label.setdefault(label, []).append({TIME: time, SEQ: seq})
        self.checkpoint = checkpoint
        self.delivered = [(label, pa.RecordBatch.from_pylist(rows)) for label, rows in by_label.items()]

    def advance_to(self, checkpoint: Checkpoint, plan: Plan) -> None:
        """The checkpoint must cover all the inputs so far."""
        self.tables = {s.id: self.tables.get(s.id, []) for s in plan.sources if s.is_table}
        for source, message in self.inputs:
            if (given := self.tables.get(source)) is not None:
                # Only the last watermark matters.
                if isinstance(message, Watermark):
                    given[:] = [each for each in given if not isinstance(each, Watermark)]
                given.append(message)
        self.inputs = []
        self.rebase(checkpoint)

    def without_tables(self, plan: Plan, layout: Layout) -> tuple[Checkpoint, set[tuple[str, str]]] | None:
        """If a new unit needs a table's rows, all that works on tables alone must be given them again.

        Gives the checkpoint without those units, and the pairs of units that have had the rows already.
        """
        on_tables = stages_on_tables(plan)
        units, saved = layout.wired.units, self.checkpoint.units
        again = {unit.name for unit in units if unit.stage in on_tables}
        pairs = {(s, unit.name) for unit in units for port in unit.inputs for s in port if s in again}
        if not any(self.tables.values()) or {name for pair in pairs for name in pair} | again <= saved.keys():
            return None
        dropped = again | set(map(entry_key, again))
        kept = {name: state for name, state in saved.items() if name not in dropped}
        return Checkpoint(layout, kept, self.checkpoint.consumers), {p for p in pairs if p[1] in kept}

    def to_state(self) -> State:
        return {
            "checkpoint": self.checkpoint.to_state(),
            "tables": {source: list(map(to_state, given)) for source, given in self.tables.items()},
            "inputs": [[source, to_state(message)] for source, message in self.inputs],
            "delivered": self.delivered,
            "ready": self.ready,
        }

    @staticmethod
    def from_state(state: State) -> "History":
        return History(
            Checkpoint.from_state(state["checkpoint"]),
            {source: list(map(from_state, given)) for source, given in state["tables"].items()},
            [(source, from_state(message)) for source, message in state["inputs"]],
            [(name, batch) for name, batch in state["delivered"]],
            # Format 1 has none.
            [(name, batch) for name, batch in state.get("ready", ())],
        )

    def _fresh(self, query: Query, batch: Batch) -> Batch:
        if not self._expected:
            return batch
        keep = []
        for identity in _identities(_label(query), batch):
            keep.append(self._expected[identity] <= 0)
            self._expected[identity] -= 1
        self._expected = +self._expected
        return batch.filter(pa.array(keep))


def _label(query: Query) -> str:
    return f"{query.stage.id} {query.name}"


def _identities(label: str, batch: Batch) -> Iterator[_Identity]:
    return ((label, time, seq) for time, seq in zip(times(batch).tolist(), seqs(batch).tolist(), strict=True))
