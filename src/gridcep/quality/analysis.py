"""The analysis: turns the agents' readings into control events, and into what is believed of each source."""

from gridcep.model.qos import QualityTerm
from gridcep.quality.adverts import Configuration
from gridcep.quality.agents import Reading
from gridcep.quality.knowledge import Distrust, Feed, Kind, Knowledge, Sensor, Stream
from gridcep.quality.policies import Demand, Limits, is_upper_bound, meets, spell, stricter

# An interval this near the promised one is jitter.
_JITTER = 0.1
# Noise is estimated from few events, so it counts only well above the promised accuracy.
_NOISE_MARGIN = 2.0
# A source is degraded when it is this much worse than it promised, even while every policy is met.
_TOLERANCE = 0.25
# A threshold that moves smoothly is announced each time it has moved this far.
_NOTABLE_CHANGE = 0.1


def analyse(knowledge: Knowledge, stream: Stream, reading: Reading) -> None:
    feed = stream.feeds.get(reading.target)
    if feed is None:
        return
    turn, expected = feed.lane.turn, feed.lane.expected
    is_current = reading.source == turn.source and reading.turn == max(0, turn.start)
    sensor = stream.sensors.get(reading.source) if is_current else None
    if reading.silent:
        # A source that is being reconfigured owes its next event by the new interval.
        if sensor is not None and not (expected and expected.source == turn.source):
            lose(knowledge, feed, reading.source, f"its events for {feed.label} have stopped")
        return
    _follow_thresholds(knowledge, stream, feed, reading)
    _follow_coverage(knowledge, stream, feed, reading)
    if sensor is not None:
        if "battery" in reading.measured:
            note_battery(knowledge, sensor, reading.measured["battery"])
        if (configuration := sensor.advert.configurations.get(turn.configuration)) is not None:
            _judge(knowledge, feed, configuration, reading)


def lose(knowledge: Knowledge, feed: Feed, source: str, cause: str) -> None:
    feed.lost = feed.lost or source == feed.owner
    knowledge.raise_event(Kind.UNREACHABLE, source, cause)
    knowledge.distrust(feed, source, Distrust(Kind.UNREACHABLE, f"is unreachable: {cause}"))


def note_battery(knowledge: Knowledge, sensor: Sensor, percent: float) -> None:
    before = knowledge.is_low(sensor), sensor.battery == 0
    sensor.battery = min(100.0, max(0.0, percent))
    if before != (knowledge.is_low(sensor), sensor.battery == 0):
        kind = Kind.BATTERY_LOW if knowledge.is_low(sensor) else Kind.HEALED
        knowledge.raise_event(kind, sensor.advert.source, f"its battery is at {sensor.battery:.0f}%")
        for feed in knowledge.streams[sensor.advert.stream].feeds_of(sensor.advert):
            knowledge.touch(feed)


def _follow_thresholds(knowledge: Knowledge, stream: Stream, feed: Feed, reading: Reading) -> None:
    """A stricter threshold counts at once, and a looser one when it has lasted."""
    for demand in stream.demands:
        query, coming = demand.query, reading.coming_limits[demand.query]
        is_first = query not in feed.announced_limits
        if feed.limits[query] != reading.limits[query] or is_first:
            feed.limits[query] = reading.limits[query]
            _announce(knowledge, feed, demand)
            knowledge.touch(feed)
        held = feed.held_limits[query]
        if held == coming:
            feed.looser_since.pop(query, None)
            continue
        feed.threshold_hold.notice_change(reading.time)
        merged = [stricter(*each) for each in zip(demand.terms, held, coming, strict=True)]
        waited = reading.time - feed.looser_since.setdefault(query, reading.time)
        if merged == coming or is_first or waited >= feed.threshold_hold.micros:
            merged = coming
            del feed.looser_since[query]
        if merged != held:
            feed.held_limits[query] = merged
            knowledge.touch(feed)


def _announce(knowledge: Knowledge, feed: Feed, demand: Demand) -> None:
    limits = feed.limits[demand.query]
    if _is_notable(feed.announced_limits.setdefault(demand.query, limits), limits):
        feed.announced_limits[demand.query] = limits
        wanted = " AND ".join(map(spell, demand.terms, limits))
        knowledge.raise_event(
            Kind.THRESHOLD_CHANGED, feed.owner, f"{feed.label} needs {wanted}", demand.query
        )


def _is_notable(before: Limits, after: Limits) -> bool:
    return any(
        old != new and (old is None or new is None or abs(new - old) >= _NOTABLE_CHANGE * abs(old))
        for old, new in zip(before, after, strict=True)
    )


def _follow_coverage(knowledge: Knowledge, stream: Stream, feed: Feed, reading: Reading) -> None:
    """A source is relied on where it covers both the target and the place that it is heading for."""
    if reading.position is None or reading.heading_for is None:
        return
    in_use = feed.owner, feed.choice and feed.choice[0]
    before = feed.covered_since
    feed.covered_since = {
        advert.source: feed.covered_since.get(advert.source, reading.time)
        for sensor in stream.candidates(feed.target)
        if (advert := sensor.advert).coverage
        and advert.covers(reading.heading_for)
        and (advert.source == feed.owner or advert.covers(reading.position))
    }
    holds = feed.coverage_holds
    for source in (before.keys() ^ feed.covered_since.keys()) & holds.keys():
        holds[source].notice_change(reading.time)
    covered_by = [
        source
        for source, since in feed.covered_since.items()
        if source not in holds
        or reading.time - since >= holds[source].micros
        or source in in_use
        or source in feed.covered_by
    ]
    if feed.owner in feed.covered_by and feed.owner not in covered_by:
        knowledge.raise_event(Kind.OUT_OF_COVERAGE, feed.owner, f"{feed.label} is leaving its coverage")
    if covered_by != feed.covered_by or feed.lost or not feed.located:
        feed.covered_by, feed.located, feed.lost = covered_by, True, False
        knowledge.touch(feed)


def _judge(knowledge: Knowledge, feed: Feed, configuration: Configuration, reading: Reading) -> None:
    source, distrust = reading.source, feed.distrust.get(reading.source)
    if distrust is not None and distrust.kind == Kind.UNREACHABLE:
        feed.lost = False
        knowledge.raise_event(Kind.HEALED, source, f"its events for {feed.label} have come back")
        knowledge.trust(feed, source)
    feed.measured = _measured(configuration, reading)
    findings = {
        term.metric: (promised, feed.measured[term.metric])
        for demand in knowledge.streams[feed.stream].demands
        for term, limit in zip(demand.terms, feed.held_limits[demand.query], strict=True)
        if term.metric in feed.measured
        and (promised := configuration.promise(term.metric)) is not None
        and _falls_short(term, configuration, feed.measured[term.metric], limit)
    }
    if findings or feed.lapses:
        feed.lapses = list(findings)
        knowledge.touch(feed)
    if findings:
        _degrade(knowledge, feed, source, findings)
    elif feed.degraded_since is not None:
        feed.degraded_since = None
        knowledge.raise_event(Kind.HEALED, source, f"it keeps its promise for {feed.label} again")
        if distrust is not None and distrust.kind == Kind.DEGRADED:
            knowledge.trust(feed, source)


def _degrade(knowledge: Knowledge, feed: Feed, source: str, findings: dict[str, tuple[float, float]]) -> None:
    detail = ", ".join(f"{metric} is {seen:.3g}, not {said:g}" for metric, (said, seen) in findings.items())
    if feed.degraded_since is None:
        feed.degraded_since = knowledge.now
        knowledge.raise_event(Kind.DEGRADED, source, f"for {feed.label}, {detail}")
    earlier = feed.distrust.get(source)
    if knowledge.now - feed.degraded_since >= knowledge.tuning.heal and (
        earlier is None or earlier.kind == Kind.DEGRADED
    ):
        knowledge.distrust(feed, source, Distrust(Kind.DEGRADED, f"has not healed: {detail}", findings))


def _measured(configuration: Configuration, reading: Reading) -> dict[str, float]:
    measured = {metric: float(f"{value:.4g}") for metric, value in reading.measured.items()}
    promised = configuration.metrics
    if abs(measured.get("interval", 0) - promised["interval"]) <= _JITTER * promised["interval"]:
        measured["interval"] = promised["interval"]
    # Rounding must not make a source that reports just what it promised look worse.
    measured |= {m: v for m, v in promised.items() if measured.get(m) == float(f"{v:.4g}")}
    claimed = measured.get("accuracy", promised.get("accuracy"))
    if reading.noise is not None and claimed is not None and reading.noise > _NOISE_MARGIN * claimed:
        measured["accuracy"] = float(f"{reading.noise:.3g}")
    return measured


def _falls_short(term: QualityTerm, configuration: Configuration, value: float, limit: float | None) -> bool:
    promised = configuration.promise(term.metric)
    if meets(term, promised, limit) and not meets(term, value, limit):
        return True
    if promised is None or term.metric not in configuration.metrics or term.comparison == "=":
        return False
    return (value - promised if is_upper_bound(term) else promised - value) > _TOLERANCE * abs(promised)
