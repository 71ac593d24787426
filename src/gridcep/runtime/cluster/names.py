"""The names of a deployment's channels. Saved state is kept under them, so they must never change."""

from gridcep.placement.deployment import PlacedUnit


def result_channel(query: str, unit: str) -> str:
    return f"{unit}>{query}"


def entry_key(source_unit: str) -> str:
    """Names the events that wait to enter a source unit, as a channel and in a snapshot."""
    return f">{source_unit}"


def feed_channel(worker: str) -> str:
    """Stands for all that the driver feeds to a worker."""
    return f">>{worker}"


def lane_channels(unit: PlacedUnit) -> dict[str, str]:
    """The channels that lead to a unit, each with its sender."""
    senders = (name for port in unit.inputs for name in port)
    return {f"{unit.name}/{lane}": sender for lane, sender in enumerate(senders)}
