"""Sources join, change and leave, and the queries come and go."""

from collections.abc import Container
from dataclasses import replace

from gridcep.model.errors import DataError, suggestion
from gridcep.model.events import is_hidden
from gridcep.model.time import MINUTE
from gridcep.model.types import BIGINT, TEXT
from gridcep.quality.adverts import Advert
from gridcep.quality.analysis import note_battery
from gridcep.quality.gate import find_column
from gridcep.quality.knowledge import Feed, Kind, Knowledge, Sensor, Stream, Wait

MOST_SOURCES = 100_000
MOST_TARGETS = 100_000
# So long a target that no source names any more counts as one that lacks a source.
_FORGET_AFTER = 10 * MINUTE


def checked(knowledge: Knowledge, advert: Advert) -> Advert:
    """With its names spelled as the program does. Raises DataError if it does not fit."""
    streams = {name.casefold(): stream for name, stream in knowledge.streams.items()}
    if (stream := streams.get(advert.stream.casefold())) is None:
        hint = suggestion(advert.stream, knowledge.streams)
        raise DataError(
            f'No stream "{advert.stream}" has a column "sensor" or is under a QUALITY clause.{hint}'
        )
    name, key = stream.source.name, _key(stream, advert)
    others = len(stream.sensors) - (advert.source in stream.sensors)
    if others and key != stream.key:
        stated = f'the key "{stream.key}"' if stream.key else "no key"
        raise DataError(f"The other sources of {name} have {stated}, and all must have the same.")
    if advert.coverage and not stream.agent.position:
        raise DataError(f"For a coverage, {name} needs the numeric columns x and y.")
    if advert.budget is not None and advert.budget not in knowledge.tuning.budgets:
        raise DataError(
            f'There is no budget "{advert.budget}".{suggestion(advert.budget, knowledge.tuning.budgets)}'
        )
    if advert.source not in knowledge.sensors and len(knowledge.sensors) >= MOST_SOURCES:
        raise DataError(f"There are {MOST_SOURCES:,} sources already, which is the limit.")
    if len(stream.feeds) + sum(t not in stream.feeds for t in advert.targets or ()) > MOST_TARGETS:
        raise DataError(f"A stream can have at most {MOST_TARGETS:,} targets.")
    return replace(advert, stream=name, key=key, targets=("",) if key is None else advert.targets)


def join(knowledge: Knowledge, advert: Advert) -> None:
    """A source that advertises again may have restarted, so it is trusted and commanded afresh."""
    sensor = knowledge.sensors.get(advert.source)
    is_same = sensor is not None and replace(sensor.advert, battery=advert.battery) == advert
    if sensor is None:
        sensor = Sensor(advert, metered_at=knowledge.now)
        knowledge.raise_event(Kind.JOINED, advert.source, f"it offers {advert.stream}")
    elif not is_same:
        _unlist(knowledge, sensor)
    sensor.meter(knowledge.now)
    sensor.advert, sensor.ordered = advert, None
    for feed in enlist(knowledge, sensor):
        knowledge.touch(feed)
        distrust = feed.distrust.get(advert.source)
        if not is_same or (distrust is not None and distrust.kind != Kind.DEGRADED):
            knowledge.trust(feed, advert.source)
        if not is_same:
            feed.failures.pop(advert.source, None)
    knowledge.unsettled[advert.source] = None
    if advert.battery is not None:
        note_battery(knowledge, sensor, advert.battery)


def leave(knowledge: Knowledge, source: str) -> float:
    """Gives the energy that it has used."""
    sensor = knowledge.sensors[source]
    energy = sensor.energy_at(knowledge.now)
    for feed in _unlist(knowledge, sensor):
        knowledge.trust(feed, source)
        feed.failures.pop(source, None)
    for wait in (Wait.START, Wait.CONFIRMATION):
        knowledge.timers.pop((wait, "", "", source), None)
    knowledge.raise_event(Kind.LEFT, source, f"it no longer offers {sensor.advert.stream}")
    return energy


def forget(knowledge: Knowledge, feed: Feed) -> bool:
    """Unless a source names it again, or one that takes any target still serves it."""
    stream = knowledge.streams[feed.stream]
    if feed.target in stream.observers:
        return False
    if feed.owner is not None or feed.choice is not None:
        knowledge.timers[Wait.RETURN, *feed.key, ""] = knowledge.now + _FORGET_AFTER
        return False
    for source in list(feed.distrust):
        knowledge.trust(feed, source)
    knowledge.changed.pop(feed.key, None)
    del stream.feeds[feed.target], stream.lanes[feed.target]
    return True


def enlist(knowledge: Knowledge, sensor: Sensor) -> list[Feed]:
    """Gives the feeds that it can serve."""
    advert = sensor.advert
    stream = knowledge.streams[advert.stream]
    knowledge.sensors[advert.source] = stream.sensors[advert.source] = sensor
    stream.key = advert.key
    for target in advert.targets or (None,):
        stream.observers.setdefault(target, {})[advert.source] = sensor
        if target is not None and target not in stream.feeds:
            add_feed(stream, Feed(advert.stream, target))
    return stream.feeds_of(advert)


def add_feed(stream: Stream, feed: Feed, unchanged: Container[str] = ()) -> None:
    """It keeps its thresholds only for the queries whose policy is `unchanged`."""
    stream.feeds[feed.target], stream.lanes[feed.target] = feed, feed.lane
    first = {demand.query: demand.first_limits for demand in stream.demands}
    kept = [query for query in first if query in unchanged and query in feed.limits]
    feed.limits = first | {query: feed.limits[query] for query in kept}
    feed.held_limits = first | {query: feed.held_limits[query] for query in kept}
    feed.announced_limits = {query: value for query, value in feed.announced_limits.items() if query in kept}
    feed.looser_since = {query: value for query, value in feed.looser_since.items() if query in kept}
    policed = {demand.query for demand in stream.demands if demand.terms}
    feed.below = {query: spans for query, spans in feed.below.items() if query in policed}


def _unlist(knowledge: Knowledge, sensor: Sensor) -> list[Feed]:
    advert = sensor.advert
    stream = knowledge.streams[advert.stream]
    del knowledge.sensors[advert.source], stream.sensors[advert.source]
    for target in advert.targets or (None,):
        del stream.observers[target][advert.source]
        if not stream.observers[target]:
            del stream.observers[target]
            if target is not None:
                knowledge.timers[Wait.RETURN, advert.stream, target, ""] = knowledge.now + _FORGET_AFTER
    for feed in (feeds := stream.feeds_of(advert)):
        knowledge.touch(feed)
    return feeds


def _key(stream: Stream, advert: Advert) -> str | None:
    if advert.key is None:
        return None
    source = stream.source
    key = None if is_hidden(advert.key) else find_column(source, advert.key)
    if key is None:
        hint = suggestion(advert.key, [column.name for column in stream.agent.attributes])
        raise DataError(f'{source.name} has no column "{advert.key}".{hint}')
    if source.schema.field(key).type not in (TEXT, BIGINT):
        raise DataError(f'The key "{key}" must hold text or whole numbers.')
    return key
