"""An application's stages, expanded to units and placed on nodes."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gridcep.compute.checksums import crc32s
from gridcep.model.errors import Place, ProgramError
from gridcep.model.events import Batch, seqs
from gridcep.state.manifest import Manifest

FORMAT_VERSION = 2
_SIEVE = 2**14 - 1


@dataclass(frozen=True)
class PlacedUnit:
    name: str
    stage: str
    node: str
    # For each input of the stage, the units that feed it. Each of them sends it all of its output.
    inputs: tuple[tuple[str, ...], ...]
    # The events that it is expected to hold, in its state and its queues.
    memory: int
    # What it may hold: `memory` and a part of what its node has to spare, within its queries' bounds.
    memory_limit: int | None
    # On the reference node: the time for an event that comes alone, and for each further one of a batch.
    time_ms: float
    busy_ms: float
    # For a source, or a copy of a stage: the producers whose events it takes.
    producers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Routing:
    """Which source unit each event of a stream belongs to.

    Every one of them must get the whole stream's watermark, or a quiet producer would stop time.
    """

    stream: str
    # The producers as the topology names them, and the unit of each.
    producers: tuple[str, ...]
    units: tuple[str, ...]
    key: str | None = None
    assign: dict[str, str] = field(default_factory=dict)

    def owners(self, batch: Batch) -> NDArray[np.int64]:
        """For each event, an index into `units`. Without a key the producers take turns."""
        if len(self.units) == 1:
            return np.zeros(batch.num_rows, np.int64)
        if self.key is None:
            return np.asarray(seqs(batch) % len(self.units))
        keys = batch.column(self.key).cast(pa.string())
        sums, (names, places, may_be_named) = crc32s(keys), self._named
        owners = (sums.astype(np.uint32) % np.uint32(len(self.units))).astype(np.int64)
        if len(rows := np.flatnonzero(may_be_named[sums & _SIEVE])):
            found = np.asarray(pc.index_in(keys.take(rows), names).fill_null(-1))
            owners[rows] = np.where(found < 0, owners[rows], places[found])
        return owners

    def owner(self, value: str | None) -> int:
        """The assigned producer, else the one of that name, else one chosen by a stable hash."""
        if value in self._known:
            return self._known[value]
        return zlib.crc32((value or "").encode()) % len(self.units)

    def split(self, batch: Batch) -> list[tuple[str, Batch]]:
        """The units that get events, each with its own in their order."""
        if not batch.num_rows:
            return []
        if len(self.units) == 1:
            return [(self.units[0], batch)]
        owners = self.owners(batch)
        if owners.min() == owners.max():
            return [(self.units[owners[0]], batch)]
        # Small numbers are sorted by counting.
        grouped = batch.take(np.argsort(owners.astype(np.min_scalar_type(len(self.units))), kind="stable"))
        counts = np.bincount(owners)
        starts = np.cumsum(counts) - counts
        return [(self.units[i], grouped.slice(starts[i], counts[i])) for i in np.flatnonzero(counts)]

    @cached_property
    def _named(self) -> tuple[pa.Array, NDArray[np.int64], NDArray[np.bool_]]:
        """The keys that go by name, their owners, and a sieve of the low bits of their checksums."""
        names, sieve = pa.array(list(self._known), pa.string()), np.zeros(_SIEVE + 1, np.bool_)
        sieve[crc32s(names) & _SIEVE] = True
        return names, np.array(list(self._known.values())), sieve

    @cached_property
    def _known(self) -> Mapping[str | None, int]:
        index: dict[str | None, int] = {name: i for i, name in enumerate(self.producers)}
        return index | {value: index[node] for value, node in self.assign.items()}


@dataclass(frozen=True)
class Endpoint:
    """A consumer: the node that receives a query's results from `units`."""

    query: str
    node: str
    units: tuple[str, ...]
    # Expected, on the slowest path from a producer.
    latency_ms: float


@dataclass(frozen=True)
class Deployment:
    """Units stand after those that feed them."""

    units: tuple[PlacedUnit, ...]
    # One for each stream and table of the plan.
    routings: tuple[Routing, ...]
    consumers: tuple[Endpoint, ...]
    # For every query, consumed or not, the units whose outputs together are its results.
    outputs: dict[str, tuple[str, ...]]
    status: str
    cost: float
    bound: float
    # What the stages that the units name compute. `fitting` needs it, to find them in a later plan.
    manifest: Manifest | None = None

    @cached_property
    def by_name(self) -> Mapping[str, PlacedUnit]:
        return {unit.name: unit for unit in self.units}

    @cached_property
    def latency_ms(self) -> Mapping[str, float]:
        """Of each consumed query, to its farthest consumer."""
        return {end.query: end.latency_ms for end in sorted(self.consumers, key=lambda end: end.latency_ms)}

    def units_on(self, node: str) -> tuple[PlacedUnit, ...]:
        return tuple(unit for unit in self.units if unit.node == node)

    def routing(self, stream: str) -> Routing:
        return next(routing for routing in self.routings if routing.stream.casefold() == stream.casefold())

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(_Saved(FORMAT_VERSION, self))).decode() + "\n"

    @staticmethod
    def from_json(text: str | bytes, file: str = "placement") -> "Deployment":
        try:
            version = msgspec.json.decode(text, type=_Versioned).gridcep_placement
            if not 1 <= version <= FORMAT_VERSION:
                message = f"This placement has format {version}; this gridcep reads {FORMAT_VERSION}."
                raise ProgramError(message, Place(file))
            deployment = msgspec.json.decode(text, type=_Saved).deployment
            deployment._check_references()
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise ProgramError(
                f'This is not a placement from "place --save": {error}.', Place(file)
            ) from None
        return deployment

    def _check_references(self) -> None:
        groups = [port for unit in self.units for port in unit.inputs]
        groups += [*self.outputs.values(), *(end.units for end in self.consumers)]
        for routing in self.routings:
            groups.append(routing.units)
            matched = 0 < len(routing.units) == len(routing.producers)
            if not matched or set(routing.assign.values()) - set(routing.producers):
                raise ValueError(f"the producers of {routing.stream} do not match its units")
        if unknown := {name for group in groups for name in group} - self.by_name.keys():
            raise ValueError(f"it has no unit {min(unknown)}")
        if self.manifest is not None:
            self.manifest.check_references()


@dataclass(frozen=True)
class _Versioned:
    gridcep_placement: int


@dataclass(frozen=True)
class _Saved(_Versioned):
    deployment: Deployment
