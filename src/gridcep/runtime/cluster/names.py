"""The names of a deployment's channels. Saved state is kept under them, so they must never change."""

from gridcep.placement.deployment import PlacedUnit


def result_channel(query: str, unit: str) -> str:
    return f"{unit}>{query}"


def sender_of(results: str) -> str:
    """The unit of a channel of results."""
    return results.partition(">")[0]


def entry_key(source_unit: str) -> str:
    """Names the events that wait to enter a source unit, as a channel and in a snapshot."""
    return f">{source_unit}"


def call_channel(origin: str, destination: str) -> str:
    """Stands for all calls from one worker, or the driver, to another."""
    return f"{origin}>>{destination}"


def in_channel_of(channel: str) -> tuple[str, int]:
    """The unit to which a channel between workers leads, and its input channel."""
    unit, _, in_channel = channel.rpartition("/")
    if channel.startswith(entry_key("")) or not in_channel.isdecimal():
        return channel.removeprefix(entry_key("")), 0
    return unit, int(in_channel)


def feed_channel(worker: str) -> str:
    """Stands for all that the driver feeds to a worker."""
    return f">>{worker}"


def in_channel_channels(unit: PlacedUnit) -> dict[str, str]:
    """The channels that lead to a unit, each with its sender."""
    senders = (name for port in unit.inputs for name in port)
    return {f"{unit.name}/{in_channel}": sender for in_channel, sender in enumerate(senders)}
