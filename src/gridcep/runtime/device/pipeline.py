"""The work that a journal entry stands for in a region: frames and notes are among its messages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import msgspec
import pyarrow as pa

from gridcep.model.events import Batch, visible
from gridcep.model.state import State
from gridcep.node.clocks import Clocks
from gridcep.plan.basic import Source
from gridcep.plan.graph import Query
from gridcep.runtime.channels import Data
from gridcep.runtime.device.agreement import Pause
from gridcep.runtime.device.engine import RegionEngine
from gridcep.runtime.device.exchange import CHANNELS
from gridcep.runtime.device.packets import journalled
from gridcep.runtime.live.contract import Engine
from gridcep.runtime.live.intake import Admission
from gridcep.runtime.live.pipeline import Parts, Pipeline
from gridcep.runtime.live.records import Arrival, Step


class RegionPipeline(Pipeline):
    @property
    def own(self) -> RegionEngine:
        """A quality controller puts another engine around it."""
        return cast(RegionEngine, getattr(self.engine, "inner", self.engine))

    @classmethod
    def restore(cls, state: State, parts: Parts) -> Pipeline:
        """The checkpoint says which placement its engine is built from."""
        make_engine: Callable[..., Engine] = parts.make_engine
        return super().restore(state, replace(parts, make_engine=partial(make_engine, saved=state)))

    def admit(self, arrival: Arrival, clock: int) -> Admission:
        admission = super().admit(arrival, clock)
        if arrival.stream == CHANNELS:
            for reject in (reject for messages in arrival.messages for reject in messages.unreadable):
                admission.reject(str(reject.place), reject.cause, reject.text.encode())
        admission.batches = [self._own_events(admission, batch) for batch in admission.batches]
        return admission

    def process(self, step: Step, admissions: Sequence[Admission], clocks: Mapping[str, Clocks]) -> None:
        engine = self.own
        polls = (messages for each in step.arrivals if each.stream == CHANNELS for messages in each.messages)
        for item in (
            item for messages in polls for packet in messages.payloads for item in journalled(packet)
        ):
            if isinstance(item, Data):
                engine.receive(item)
            elif isinstance(item, Pause):
                engine.set_pause(item)
            else:
                engine.take_reports(item)
        for admission in (each for each in admissions if each.arrival.stream == CHANNELS):
            # A quality controller would take them for messages of its own.
            admission.arrival = msgspec.structs.replace(admission.arrival, messages=[])
        super().process(step, admissions, clocks)

    def position_of(self, stream: str, seq: int) -> int | None:
        return self.own.region.sources[stream.casefold()].position_of(seq)

    def fed_sources(self) -> dict[str, Source]:
        return {
            name: source for name, source in super().fed_sources().items() if name in self.own.region.sources
        }

    def _deliver(self, query: Query, batch: Batch) -> None:
        if not query.marked or self.own.forward(query, batch):
            super()._deliver(query, batch)

    def _own_events(self, admission: Admission, batch: Batch) -> Batch:
        """A rule that runs beside each producer would give wrong answers for a key of another one."""
        stream = admission.arrival.stream
        ingress = self.own.region.sources[stream.casefold()]
        strangers = ingress.strangers(batch)
        if not (count := int(strangers.sum())):
            return batch
        routing, totals = ingress.routing, self.intakes[stream.casefold()].counts
        misplaced = batch.filter(pa.array(strangers))
        owners = (routing.producers[owner] for owner in routing.owners(misplaced))
        for row, owner in zip(visible(misplaced).to_pylist(), owners, strict=True):
            cause = f"the placement reads the events of this {routing.key} on {owner}"
            admission.reject(admission.arrival.label, cause, msgspec.json.encode(row))
        admission.counts.accepted -= count
        totals.accepted, totals.rejected = totals.accepted - count, totals.rejected + count
        return batch.filter(pa.array(~strangers))
