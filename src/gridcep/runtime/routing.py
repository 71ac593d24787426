"""Sends the news of each device the way that its events go, or where that cannot be told, every way."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gridcep.model.events import Batch
from gridcep.node.clocks import Clocks, DeviceTimes
from gridcep.placement.deployment import Routing

Owners = NDArray[np.integer]


def divided(
    clocks: Clocks, ways: int, owners: Callable[[DeviceTimes], Owners | None], *, aligned: bool
) -> list[Clocks]:
    """One for each way. `owners` gives the way of each device, or None if its events take several."""
    parts: list[list[DeviceTimes]] = [[] for _ in range(ways)]
    for times in clocks.devices:
        if ways == 1:
            parts[0].append(times)
        elif (own := owners(times)) is None:
            for part in parts:
                part.append(replace(times, broadcast=True, aligned=times.aligned or aligned))
        else:
            for way in np.unique(own).tolist():
                parts[way].append(times.take(np.flatnonzero(own == way)))
    return [clocks._replace(devices=tuple(part)) for part in parts]


def routing_keys(routing: Routing, times: DeviceTimes) -> Batch | None:
    """The column by which the devices' events are routed, if it is one of those that name them."""
    names = times.key.split(", ")
    if routing.key not in names or len(names) != len(times.devices):
        return None
    return pa.record_batch([times.devices[names.index(routing.key)]], names=[routing.key])


def among_producers(clocks: Clocks, routing: Routing) -> list[Clocks]:
    """For each of the routing's units, if one process feeds them all."""

    def owners(times: DeviceTimes) -> Owners | None:
        keys = routing_keys(routing, times)
        return None if keys is None else routing.owners(keys)

    return divided(clocks, len(routing.units), owners, aligned=True)
