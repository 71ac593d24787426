"""The driver's pipeline, which keeps the counts of the streams that it has lent to readers."""

from collections.abc import Mapping, Sequence
from functools import partial

import msgspec
import pyarrow as pa

from gridcep.model.events import CLOCK_FAULTS
from gridcep.model.state import State
from gridcep.model.time import FOREVER
from gridcep.node.clocks import Clocks
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.live.hosts import Subscription, position_key
from gridcep.runtime.cluster.readers.engine import ReadersEngine
from gridcep.runtime.cluster.readers.recovery import restore
from gridcep.runtime.cluster.readers.steps import Entry, Summary
from gridcep.runtime.live.contract import REJECTS
from gridcep.runtime.live.intake import SIDE_SCHEMA, Admission
from gridcep.runtime.live.pipeline import LENT, Parts, Pipeline
from gridcep.runtime.live.reader import Reader
from gridcep.runtime.live.records import Arrival, Change, Step
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing
from gridcep.state.changes import Changes

READERS = "$readers"


class ReadersPipeline(Pipeline):
    def __init__(self, rules: Rules, timing: Timing, parts: Parts) -> None:
        super().__init__(rules, timing, parts)
        # For a stream that had several readers, the state of each one's fleet.
        self._fleets: dict[str, dict[str, State]] = {}

    @classmethod
    def restore(cls, state: State, parts: Parts) -> "ReadersPipeline":
        pipeline = super().restore(state | {LENT: ()}, parts)
        assert isinstance(pipeline, ReadersPipeline)
        pipeline.elsewhere, pipeline._fleets = set(state.get(LENT, ())), state.get("fleets", {})
        return pipeline

    def snapshot(self) -> State:
        return super().snapshot() | {LENT: sorted(self.elsewhere), "fleets": self._fleets}

    def declare(self, plan: Plan, sources: Mapping[str, Source]) -> None:
        super().declare(plan, sources)
        if isinstance(self.engine, ReadersEngine):
            for name, intake in self.intakes.items():
                intake.recall = partial(self.engine.recall, name)

    def admit(self, arrival: Arrival, clock: int) -> Admission:
        if arrival.stream.casefold() in self.elsewhere:
            return Admission(arrival, clock)
        return super().admit(arrival, clock)

    def process(self, step: Step, admissions: Sequence[Admission], clocks: Mapping[str, Clocks]) -> None:
        self._clock = step.clock
        self._repeat_readers(step.clock)
        for arrival in (arrival for arrival in step.arrivals if arrival.stream == READERS):
            for payload in (payload for messages in arrival.messages for payload in messages.payloads):
                for summary in msgspec.msgpack.decode(payload, type=list[Summary]):
                    self._note(summary, arrival)
        super().process(step, [each for each in admissions if each.arrival.stream != READERS], clocks)

    def change(self, change: Change, plan: Plan) -> Changes:
        self._repeat_readers(FOREVER)
        return super().change(change, plan)

    def go_live(self) -> None:
        self._repeat_readers(FOREVER)
        if isinstance(self.engine, ReadersEngine):
            self.engine.is_recovering = False
        super().go_live()

    def _repeat_readers(self, until: int) -> None:
        if isinstance(self.engine, ReadersEngine):
            self.engine.repeat_until(until)

    def seed(self, wanted: Subscription, *, is_first: bool) -> State:
        """The first reader of a stream takes over its fleet."""
        name = wanted.stream
        time = self.generator.snapshot()[name]
        if name in self._fleets or not is_first:
            time = self._fleets.get(name, {}).get(wanted.node, time | {"fleet": None, "lanes": {}})
        return {"time": time, "intake": self.intakes[name].snapshot(), "positions": {}}

    def take_back(self, stream: str, histories: Mapping[str, Sequence[Entry]]) -> None:
        """From each of its readers' entries in the journal."""
        intake, watermark, fleets = self.intakes[stream], self.generator.watermark(stream), {}
        for node, history in histories.items():
            reader = Reader(self.generator.timing)
            reader.declare(self.plan, {stream: intake.source})
            is_first = restore(reader, stream, history)
            fleets[node] = reader.generator.snapshot()[stream]
            for key, position in reader.positions.items():
                own = {
                    at if is_first.get(key, True) else position_key(node, at): value
                    for at, value in position.items()
                }
                self.positions.setdefault(key, {}).update(own)
            for event_id in reader.intakes[stream].snapshot()["ids"]:
                intake.is_fresh(event_id)
        if len(fleets) > 1 or stream in self._fleets:
            self._fleets[stream] = self._fleets.get(stream, {}) | fleets
        if fleets:
            self.generator.restore({stream: next(iter(fleets.values())) | {"watermark": watermark}})

    def _note(self, summary: Summary, arrival: Arrival) -> None:
        intake = self.intakes[summary.stream]
        intake.counts.add(summary.counts)
        if summary.span is not None:
            intake.next_seq = max(intake.next_seq, summary.span[-1] + 1)
        if summary.rejects:
            self._emit(REJECTS, pa.RecordBatch.from_pylist(summary.rejects, SIDE_SCHEMA))
        self.engine.report(CLOCK_FAULTS, summary.faults)
        admission = Admission(arrival, summary.clock, [], summary.counts, summary.rejects, [], summary.ahead)
        self.loss_monitor.note_step([admission], summary.faults, self._clock)
