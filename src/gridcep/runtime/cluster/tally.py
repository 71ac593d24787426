"""Tells the driver that the supervised stages have done their work, while others may still be at theirs.

Reports are of different moments, but the stages form no cycle. If a worker's units are idle and have heard
all that their senders count as sent, and those counts are final, then so are its own.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from gridcep.placement.deployment import Deployment
from gridcep.runtime.cluster.names import entry_key, in_channel_channels, result_channel


@dataclass(frozen=True)
class Tally:
    """Of a worker or the driver: the number of messages, by channel."""

    idle: bool
    sent: Mapping[str, int]
    heard: Mapping[str, int]


def channels_of(stages: Collection[str], deployment: Deployment) -> set[str]:
    """Those that may lead to the units of these stages, or bring their results to the driver."""
    units = {unit.name: unit for unit in deployment.units if unit.stage in stages}
    outputs = ((query, name) for query, names in deployment.outputs.items() for name in names)
    return {
        *map(entry_key, units),
        *(channel for unit in units.values() for channel in in_channel_channels(unit)),
        *(result_channel(query, name) for query, name in outputs if name in units),
    }


def is_balanced(tallies: Iterable[Tally | None]) -> bool:
    """None stands for a worker that has not reported yet."""
    sent: dict[str, int] = {}
    heard: dict[str, int] = {}
    for tally in tallies:
        if tally is None or not tally.idle:
            return False
        sent |= tally.sent
        heard |= tally.heard
    return sent == heard
