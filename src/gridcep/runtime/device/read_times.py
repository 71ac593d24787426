"""When the input behind a node's results was read, by the clock of the node that read it.

Latency counts from there. An event's own time would not do, since its device's clock may be off.
"""

from collections import defaultdict
from collections.abc import Callable

import pyarrow as pa

from gridcep.model.events import Batch
from gridcep.node.clocks import Clocks
from gridcep.node.messages import Message
from gridcep.runtime.device.region import Flow, Region

# In the metadata of a batch that goes to another node.
_READ_AT = b"read_at"


class ReadTimes:
    def __init__(self, region: Region, clock: Callable[[], int]) -> None:
        self._clock = clock
        # For each unit, and then for each stream and incoming channel: the ways out that it leads to.
        units: dict[str, set[Flow]] = defaultdict(set)
        marked = [flow for flow in region.outgoing if flow.is_marked]
        for flow in (*region.outgoing, *region.consumed):
            units[flow.sender] |= {flow, *(onward for onward in marked if onward.query == flow.query)}
        for flow in reversed(region.onward):
            if flow.receiver is not None and flow.destination in region.here:
                units[flow.sender] |= units[flow.receiver]
        reached = {flow.name: units[flow.receiver or flow.sender] for flow in region.incoming}
        for stream, ingress in region.sources.items():
            reached[stream] = {flow for unit in ingress.units for flow in units[unit]}
        self._reached = {way: {flow.name: flow for flow in flows} for way, flows in reached.items()}
        self._times: dict[str, int] = {}
        # The ways out for which some of the input is still being worked on.
        self._busy: dict[str, Flow] = {}

    def note(self, way_in: str, message: Message) -> Message:
        """`way_in` is a stream in lower case, or a channel. Gives the message as the units should get it."""
        read_at = self._clock()
        if isinstance(message, Clocks) and message.serial > 0:
            read_at = message.serial
        elif isinstance(message, pa.RecordBatch) and message.schema.metadata:
            if (stamp := message.schema.metadata.get(_READ_AT, b"")[:18]).isdigit():
                read_at = int(stamp)
            message = message.replace_schema_metadata(None)
        for name in self._reached[way_in]:
            self._times[name] = min(read_at, self._times[name]) if name in self._busy else read_at
        self._busy |= self._reached[way_in]
        return message

    def rest(self, is_busy: Callable[[Flow], bool]) -> None:
        """The results to come are of later input, but for the ways out that are busy."""
        self._busy = {name: flow for name, flow in self._busy.items() if is_busy(flow)}

    def of(self, way_out: str) -> int:
        return self._times.get(way_out) or self._clock()

    def stamped(self, way_out: str, batch: Batch) -> Batch:
        return batch.replace_schema_metadata({_READ_AT: b"%d" % self.of(way_out)})
