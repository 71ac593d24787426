"""Where the events of a stream enter a region of a placement, which may hold only some of its producers."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.events import SEQ, Batch, seqs
from gridcep.node.clocks import Clocks, DeviceTimes
from gridcep.placement.deployment import Routing
from gridcep.plan.basic import Source
from gridcep.runtime.routing import among_producers, divided, routing_keys


@dataclass(frozen=True)
class Ingress:
    source: Source
    routing: Routing
    # Of the routing's units, the numbers of those that are here.
    here: list[int]

    @property
    def units(self) -> list[str]:
        return [self.routing.units[number] for number in self.here]

    def strangers(self, batch: Batch) -> NDArray[np.bool_]:
        """The events whose key the placement gives by name to a producer that is not here."""
        routing = self.routing
        if routing.key is None or len(self.here) == len(routing.units):
            return np.zeros(batch.num_rows, np.bool_)
        keys = batch.column(routing.key).dictionary_encode(null_encoding="encode")
        elsewhere = [
            (key in routing.assign or key in routing.producers) and routing.owner(key) not in self.here
            for key in keys.dictionary.cast(pa.string()).to_pylist()
        ]
        return np.take(np.array(elsewhere, np.bool_), np.asarray(keys.indices))

    def owners(self, batch: Batch) -> NDArray[np.int64]:
        """For each event one of `here`. The first stands in for those that are not here."""
        named = self.routing.owners(batch)
        return np.where(np.isin(named, self.here), named, self.here[0])

    def events_by_unit(self, batch: Batch) -> list[Batch]:
        if len(self.here) == 1 or self.routing.key is None:
            return [batch, *[batch.slice(0, 0)] * (len(self.here) - 1)]
        owners = self.owners(batch)
        return [batch.filter(pa.array(owners == number)) for number in self.here]

    def own_clocks(self, clocks: Clocks) -> Clocks:
        """Without the devices of which other nodes too may have events. Those follow the fleet."""
        if len(self.here) == len(self.routing.units):
            return clocks
        own = []
        for times in clocks.devices:
            if (keys := routing_keys(self.routing, times)) is not None:
                own.append(times.take(np.flatnonzero(~self.strangers(keys))))
            elif times.certain and len(self.here) == 1:
                own.append(times)
        return clocks._replace(devices=tuple(own))

    def clocks_by_unit(self, clocks: Clocks) -> list[Clocks]:
        if len(self.here) == len(self.routing.units):
            return among_producers(clocks, self.routing)

        def owners(times: DeviceTimes) -> NDArray[np.int64]:
            return np.searchsorted(self.here, self.owners(routing_keys(self.routing, times)))

        return divided(self.own_clocks(clocks), len(self.here), owners, aligned=False)

    def position_of(self, seq: int) -> int | None:
        """Undoes `renumbered`, for an event that was read here."""
        position, number = divmod(seq, len(self.routing.units))
        return position if number == self.here[0] else None

    def renumbered(self, batch: Batch) -> Batch:
        """Each process counts its own events, and no two of a stream may have the same position."""
        positions = pa.array(seqs(batch) * len(self.routing.units) + self.here[0])
        return batch.set_column(batch.schema.get_field_index(SEQ), SEQ, positions)
