"""A live deployment's last checkpoint and all that has happened since, from which it can be rebuilt."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, SECOND
from gridcep.node.clocks import Clocks
from gridcep.node.messages import Message, Watermark, from_state, to_state
from gridcep.plan.graph import Plan, Query, stages_on_tables
from gridcep.runtime.cluster.carry import carried_checkpoint
from gridcep.runtime.cluster.checkpoint import Checkpoint, Cut, messages_in
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.names import entry_key
from gridcep.runtime.cluster.share import DRIVER
from gridcep.runtime.deduplicator import Deduplicator, identifying
from gridcep.runtime.refill import starting_afresh
from gridcep.state.transfer import Transfer, label_of

_MARGIN = 10 * SECOND


@dataclass
class History:
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    # By the id of the source: what each table had been given by then, for units that are added later.
    tables: dict[str, list[Message]] = field(default_factory=dict)
    # What has been given since, with the id of its source or the name of its relayed channel.
    inputs: list[tuple[str, Message]] = field(default_factory=list)
    # The results that have been delivered since, with a label of their query. Several may share TIME and SEQ.
    delivered: list[tuple[str, Batch]] = field(default_factory=list)
    # Results that no epoch will make again, and that have yet to be handed on, by query.
    ready: list[tuple[str, Batch]] = field(default_factory=list)
    # The time on the server's clock by which an epoch should have made `delivered` again.
    expected_until: int = BEGINNING
    # Places in `inputs` between the steps in which the workers may have found late events.
    # Given all at once, those events might not be late again, and would change results that have left.
    pauses: list[int] = field(default_factory=list)
    # The ends of the steps since they were last at rest.
    _steps: list[int] = field(default_factory=lambda: [0])
    # Those of `delivered` that this epoch has yet to make again.
    _repeats: dict[str, Deduplicator] = field(default_factory=dict)
    # By label, the columns that `delivered` keeps.
    _known_by: dict[str, Sequence[str]] = field(default_factory=dict)

    def rewind(self) -> None:
        """A new epoch is about to be given the inputs again."""
        by_label = defaultdict(list)
        for label, batch in self.delivered:
            by_label[label].append(batch)
        self._repeats = {label: Deduplicator(batches) for label, batches in by_label.items()}
        if (until := self.repeated_by()) is not None:
            self.expected_until = until

    def repeated_by(self) -> int | None:
        """When the results of `inputs` should all be out, if these are given at once.

        Such input seems to have arrived at its end, so an event may wait that much longer.
        """
        serials = [mark.serial for _, mark in self.inputs if isinstance(mark, Clocks) and mark.serial > 0]
        return 2 * max(serials) - min(serials) + _MARGIN if serials else None

    def has_told(self, moment: int) -> bool:
        told = (mark.serial for _, mark in reversed(self.inputs) if isinstance(mark, Clocks))
        return next(told, BEGINNING) >= moment

    def caught_up(self) -> None:
        """Whatever was not made again by now was shed."""
        if self._repeats and self.has_told(self.expected_until):
            self._repeats.clear()

    def note_step(self, place: int, *, at_rest: bool, found_late: bool) -> None:
        if place > self._steps[-1]:
            self._steps.append(place)
        if found_late:
            self.pauses = sorted({*self.pauses, *self._steps})
        if at_rest:
            self._steps = [place]

    def take(self, query: Query, batch: Batch) -> None:
        """Makes results ready, but for those that an earlier epoch has made."""
        label = _label(query)
        fresh = self._repeats[label].new_among(batch) if label in self._repeats else batch
        if fresh.num_rows:
            if label not in self._known_by:
                self._known_by[label] = identifying(query.stage)
            self.delivered.append((label, fresh.select(self._known_by[label])))
            self.ready.append((query.name, fresh))

    def advance_to(self, cut: Cut, plan: Plan, place: int) -> None:
        """The cut must cover the inputs before that place."""
        self.tables = {s.id: self.tables.get(s.id, []) for s in plan.sources if s.is_table}
        for source, message in self.inputs[:place]:
            if (given := self.tables.get(source)) is not None:
                # Only the last watermark matters.
                if isinstance(message, Watermark):
                    given[:] = [each for each in given if not isinstance(each, Watermark)]
                given.append(message)
        self.inputs, self._known_by = self.inputs[place:], {}
        self._steps = [0, *(end - place for end in self._steps if end > place)]
        self.pauses = [pause - place for pause in self.pauses if pause > place]
        beyond = (
            (plan.query(channel.partition(">")[2]), message)
            for channel, messages in messages_in(cut.beyond).items()
            for message in messages
            if channel in cut.checkpoint.consumers and isinstance(message, pa.RecordBatch)
        )
        # Those that are still expected lie beyond it too.
        self.delivered = [(label, b) for label, repeats in self._repeats.items() for b in repeats.expected()]
        self.delivered += [(_label(query), batch.select(identifying(query.stage))) for query, batch in beyond]
        self.checkpoint = cut.checkpoint

    def refill(self, plan: Plan, layout: Layout) -> tuple[Checkpoint, set[str], list[tuple[str, Message]]]:
        """What an epoch starts from, which units start afresh, and the rows of tables to feed it first."""
        wired, on_tables, tables = layout.wired, stages_on_tables(plan), set[str]()
        senders = {unit.name: [name for port in unit.inputs for name in port] for unit in wired.units}
        for unit in wired.units:
            # A device sends its table's rows only once.
            if unit.node != DRIVER and unit.stage in on_tables and tables.issuperset(senders[unit.name]):
                tables.add(unit.name)
        elsewhere = {unit.name for unit in wired.units if unit.node == DRIVER}
        afresh = starting_afresh(senders, tables, self.checkpoint.units.keys() | elsewhere)
        refilled = [routing for routing in wired.routings if tables & afresh & set(routing.units)]
        sources = {name for routing in refilled for name in routing.units}
        waiting = set(map(entry_key, sources))
        units = {name: state for name, state in self.checkpoint.units.items() if name not in waiting}
        rows = [(r.stream, given) for r in refilled for given in self.tables.get(label_of(r.units[0]), ())]
        replicated = set(map(label_of, afresh)).intersection(layout.keyed)
        return replace(self.checkpoint, units=units), afresh | sources | replicated, rows

    def carried(self, transfer: Transfer) -> "History":
        """For the transfer's plan. Call `rewind` before it takes results."""
        if transfer.is_identity:
            return self
        checkpoint = carried_checkpoint(self.checkpoint, transfer)
        kept = transfer.changes().kept
        delivered = []
        for label, batch in self.delivered:
            earlier = label.partition(" ")[2]
            if earlier in transfer.old.queries and (query := transfer.query(earlier)) in kept:
                delivered.append((f"{transfer.new.queries[query]} {query}", transfer.results(earlier)(batch)))
        return History(
            checkpoint,
            {heir: given for source, given in self.tables.items() for heir in transfer.names(source)},
            [(heir, message) for source, message in self.inputs for heir in transfer.names(source)],
            delivered,
            [(now, transfer.results(name)(b)) for name, b in self.ready if (now := transfer.query(name))],
            self.expected_until,
        )

    def to_state(self) -> State:
        return {
            "checkpoint": self.checkpoint.to_state(),
            "tables": {source: list(map(to_state, given)) for source, given in self.tables.items()},
            "inputs": [[source, to_state(message)] for source, message in self.inputs],
            "delivered": self.delivered,
            "ready": self.ready,
            "expected_until": self.expected_until,
        }

    @staticmethod
    def from_state(state: State) -> "History":
        return History(
            Checkpoint.from_state(state["checkpoint"]),
            {source: list(map(from_state, given)) for source, given in state["tables"].items()},
            [(source, from_state(message)) for source, message in state["inputs"]],
            [(name, batch) for name, batch in state["delivered"]],
            [(name, batch) for name, batch in state["ready"]],
            state.get("expected_until", BEGINNING),
        )


def _label(query: Query) -> str:
    return f"{query.stage.id} {query.name}"
