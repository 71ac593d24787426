"""Where the events of a stream enter a share of a placement, which may hold only some of its producers."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.events import SEQ, Batch, seqs
from gridcep.placement.deployment import Routing
from gridcep.plan.basic import Source


@dataclass(frozen=True)
class Entrance:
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

    def renumbered(self, batch: Batch) -> Batch:
        """Each process counts its own events, and no two of a stream may have the same position."""
        positions = pa.array(seqs(batch) * len(self.routing.units) + self.here[0])
        return batch.set_column(batch.schema.get_field_index(SEQ), SEQ, positions)
