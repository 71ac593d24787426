"""Whether each policy is met: the marks on results, and the nearest policy where one cannot be."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gridcep.compute.columns import Vector, column, numbers
from gridcep.model.events import Batch, times
from gridcep.model.qos import BELOW_QUALITY
from gridcep.model.time import FOREVER
from gridcep.model.types import BIGINT, BOOLEAN, TEXT
from gridcep.plan.graph import Query, upstream
from gridcep.quality.knowledge import Feed, Kind, Knowledge, Stream
from gridcep.quality.policies import Demand, failures, is_upper_bound, raw_streams, spell
from gridcep.quality.wording import loosened

_REMEMBERED_SPANS = 100


@dataclass(frozen=True)
class Proposal:
    cause: str
    # None where no source delivers at all, so that no policy would help. Empty for having no policy.
    policy: str | None


class Verdicts:
    def __init__(self, knowledge: Knowledge, queries: Iterable[Query]) -> None:
        self._knowledge = knowledge
        self.queries = {query.name: query for query in queries if query.quality}
        self._streams = {
            name: [knowledge.streams[source.name] for source in raw_streams(query)]
            for name, query in self.queries.items()
        }
        self._horizons = {
            name: sum(stage.horizon or 0 for stage in upstream([query.stage]))
            for name, query in self.queries.items()
        }
        # By query, the feeds for which no choice meets its policy.
        self._unmet: dict[str, dict[tuple[str, str], Feed]] = {name: {} for name in self.queries}

    def review(self, feed: Feed, since: int | None = None) -> None:
        """After a change, which holds from the event time `since` or else from the feed's next event."""
        since = feed.lane.latest + 1 if since is None else since
        stream = self._knowledge.streams[feed.stream]
        serving = self._metrics(feed, (feed.owner or "", feed.lane.turn.configuration))
        if serving is not None:
            serving |= {metric: feed.measured[metric] for metric in feed.lapses}
        chosen = self._chosen(feed)
        for demand in stream.demands:
            if demand.terms:
                query = demand.query
                is_below = serving is None or bool(failures(demand, feed.limits[query], serving))
                _note(feed.below.setdefault(query, []), since, is_below=is_below)
                if chosen is None or failures(demand, feed.held_limits[query], chosen):
                    self._unmet[query][feed.key] = feed
                else:
                    self._unmet[query].pop(feed.key, None)

    def forget(self, feed: Feed) -> None:
        for unmet in self._unmet.values():
            unmet.pop(feed.key, None)

    def is_met(self, query: str) -> bool:
        return not self._unmet[query] and any(stream.feeds for stream in self._streams[query])

    def proposal(self, name: str) -> Proposal | None:
        if self.is_met(name):
            return None
        query, cause = self.queries[name], ""
        offers: dict[int, float | None] = {}
        for _, feed in sorted(self._unmet[name].items()):
            demand = _demand(self._knowledge.streams[feed.stream], name)
            if (metrics := self._chosen(feed)) is None or feed.choice is None:
                return Proposal(f"no source can observe {feed.label}", None)
            for term, limit in failures(demand, feed.held_limits[name], metrics):
                index, offer = query.quality.index(term), metrics.get(term.metric)
                gives = "does not advertise it" if offer is None else f"gives {offer:g}"
                cause = (
                    cause
                    or f"{feed.label} needs {spell(term, limit)}; the nearest, {feed.choice[0]}, {gives}"
                )
                earlier = offers.get(index, offer)
                worst = max if is_upper_bound(term) else min
                offers[index] = None if offer is None or earlier is None else worst(earlier, offer)
        if not offers:
            return Proposal(f"no source is advertised for {self._streams[name][0].source.name}", None)
        return Proposal(cause, loosened(query, offers))

    def mark(self, query: Query, batch: Batch) -> Batch:
        """A result that does not name its target is below quality if any target's input was."""
        streams = self._streams[query.name]
        time, horizon = times(batch), self._horizons[query.name]
        below = np.full(batch.num_rows, not any(stream.feeds for stream in streams))
        for stream in streams:
            for feed, rows in _rows_by_feed(stream, batch, query.name, int(time.min()) - horizon):
                for start, end in feed.below[query.name]:
                    below |= rows & (start <= time) & (time - horizon < end)
        return batch.append_column(BELOW_QUALITY, column(below, BOOLEAN))

    def _chosen(self, feed: Feed) -> dict[str, float] | None:
        """None also for a source that is kept on only because there is no other."""
        if feed.choice is None:
            return None
        distrust = feed.distrust.get(feed.choice[0])
        if distrust is not None and (distrust.kind == Kind.UNREACHABLE or feed.lost):
            return None
        return self._metrics(feed, feed.choice)

    def _metrics(self, feed: Feed, setting: tuple[str, str]) -> dict[str, float] | None:
        source, name = setting
        sensor = self._knowledge.sensors.get(source)
        if sensor is None or name not in sensor.advert.configurations:
            return None
        return feed.believed(source, sensor.advert.configurations[name])


def _demand(stream: Stream, query: str) -> Demand:
    return next(demand for demand in stream.demands if demand.query == query)


def _note(spans: list[tuple[int, int]], time: int, *, is_below: bool) -> None:
    if is_below == (bool(spans) and spans[-1][1] == FOREVER):
        return
    if is_below:
        spans.append((time, FOREVER))
        del spans[:-_REMEMBERED_SPANS]
    elif (start := spans.pop()[0]) < time:
        spans.append((start, time))


def _rows_by_feed(stream: Stream, batch: Batch, query: str, since: int) -> Iterable[tuple[Feed, Vector]]:
    """For the feeds that have been below quality since then."""

    def was_below(feed: Feed | None) -> bool:
        spans = feed.below.get(query) if feed else None
        return bool(spans and spans[-1][1] > since)

    key = next(
        (name for name in batch.schema.names if name.casefold() == (stream.key or "$").casefold()), None
    )
    if key is None or batch.schema.field(key).type not in (TEXT, BIGINT):
        return [(feed, np.ones(batch.num_rows, bool)) for feed in stream.feeds.values() if was_below(feed)]
    targets = batch.column(key).cast(TEXT).dictionary_encode("encode")
    codes = numbers(targets.indices.cast(BIGINT))
    return [
        (stream.feeds[target], codes == code)
        for code, target in enumerate(targets.dictionary.to_pylist())
        if was_below(stream.feeds.get(target))
    ]
