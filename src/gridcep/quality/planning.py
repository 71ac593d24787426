"""The plan: each feed's options, and a new choice for just those feeds that a change can reach."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from gridcep.model.events import LEAST_URGENT
from gridcep.quality.knowledge import Feed, FeedKey, Hold, Kind, Knowledge, Sensor
from gridcep.quality.policies import Demand, failures, shortfall, spell
from gridcep.quality.selection import Option, Selector, link_of

# The ranks of a penalty. For each priority, the most urgent first: the queries whose policy is not met, those
# that get no events at all, and how far the policies are missed.
_UNMET, _DARK, _SHORTFALL = range(3)
_PER_PRIORITY = 3
# After those: a source switched off with none to follow it, one that may not cover the target, a low battery.
_IDLE, _DOUBTFUL, _LOW_BATTERY = range(_PER_PRIORITY * LEAST_URGENT, _PER_PRIORITY * LEAST_URGENT + 3)
_RANKS = _LOW_BATTERY + 1


class Planner:
    def __init__(self, knowledge: Knowledge) -> None:
        self.selector = Selector(knowledge.tuning.system_weight, knowledge.tuning.budgets)
        self._knowledge = knowledge
        self._options: dict[FeedKey, list[Option]] = {}
        # The feeds that have an option on each source or budget.
        self._users: dict[tuple[str, str], set[FeedKey]] = defaultdict(set)

    def decide(self, changed: Iterable[FeedKey]) -> list[Feed]:
        """Gives the feeds whose choice is now another."""
        reached: set[FeedKey] = set()
        for key in changed:
            before = self._options.get(key)
            if self._refresh(key) != before:
                reached |= self._reach([key, *self._sharing(before or ())], reached)
        keys = sorted(reached)
        moved = []
        for key, option in zip(keys, self.selector.select([self._options[key] for key in keys]), strict=True):
            feed = self._knowledge.feed(key)
            if (
                choice := None if option.source is None else (option.source, option.configuration)
            ) != feed.choice:
                feed.reason = self._reason(feed, option)
                self._choose(feed, choice)
                self._refresh(key)
                moved.append(feed)
        return moved

    def forget(self, key: FeedKey) -> None:
        for link in set(filter(None, map(link_of, self._options.pop(key, ())))):
            self._users[link].discard(key)
            if not self._users[link]:
                del self._users[link]

    def _refresh(self, key: FeedKey) -> list[Option]:
        self.forget(key)
        options = self._options[key] = self._options_of(self._knowledge.feed(key))
        for link in filter(None, map(link_of, options)):
            self._users[link].add(key)
        return options

    def _choose(self, feed: Feed, choice: tuple[str, str] | None) -> None:
        """A quick return to the choice before is a flap, and lengthens the hold on what caused it."""
        now, first_hold = self._knowledge.now, self._knowledge.tuning.hold
        sensor = self._knowledge.sensors.get(old := feed.choice[0] if feed.choice else "")
        edge = old if sensor is not None and sensor.advert.coverage and old not in feed.covered_by else None
        if feed.choice is not None and choice is not None and choice == feed.earlier_choice:
            crossed = edge or feed.left_edge_of
            hold = feed.coverage_holds.setdefault(crossed, Hold()) if crossed else feed.threshold_hold
            if now - feed.chosen_at <= 2 * first_hold + hold.micros:
                hold.lengthen(first_hold, feed.lane.latest)
        feed.left_edge_of = edge
        feed.earlier_choice, feed.choice, feed.chosen_at = feed.choice, choice, now

    def _sharing(self, options: Iterable[Option]) -> set[FeedKey]:
        return set().union(*(self._users.get(link, ()) for link in set(map(link_of, options)) if link))

    def _reach(self, keys: list[FeedKey], known: set[FeedKey]) -> set[FeedKey]:
        """The first key's options are new, so it may lead further even if it has been reached already."""
        found: set[FeedKey] = set()
        links: set[tuple[str, str] | None] = {None}
        pending = [keys[0], *(key for key in keys[1:] if key not in known)]
        while pending:
            if (key := pending.pop()) not in found:
                found.add(key)
                for link in map(link_of, self._options[key]):
                    if link is not None and link not in links:
                        links.add(link)
                        pending += self._users[link] - known
        return found

    def _options_of(self, feed: Feed) -> list[Option]:
        stream = self._knowledge.streams[feed.stream]
        dark = _dark(stream.demands)
        if not stream.demands:
            return [Option(tuple(dark))]
        options = [Option(tuple(value + (rank == _IDLE) for rank, value in enumerate(dark)))]
        for sensor in stream.candidates(feed.target):
            names = list(sensor.advert.configurations)
            is_owner, flaw = sensor.advert.source == feed.owner, self._flaw(feed, sensor)
            if flaw is None:
                options += [self._option(feed, sensor, name) for name in names]
            elif is_owner and feed.lane.turn.configuration in names:
                # It is kept on while there is nothing better, since it may go on delivering.
                option = self._option(feed, sensor, feed.lane.turn.configuration)
                is_deaf = (
                    distrust := feed.distrust.get(sensor.advert.source)
                ) and distrust.kind == Kind.UNCONFIRMED
                options.append(option if is_deaf and not feed.lost else replace(option, penalty=tuple(dark)))
        return options

    def _flaw(self, feed: Feed, sensor: Sensor) -> str | None:
        """Why a source is of no use for this feed, whatever its configuration."""
        advert = sensor.advert
        distrust = feed.distrust.get(advert.source)
        if distrust is not None and distrust.kind != Kind.DEGRADED:
            return distrust.cause
        if sensor.battery == 0:
            return "has an empty battery"
        if advert.coverage and feed.located and not feed.lost and advert.source not in feed.covered_by:
            return f"will not cover {feed.label}"
        return None

    def _option(self, feed: Feed, sensor: Sensor, name: str) -> Option:
        advert, tuning = sensor.advert, self._knowledge.tuning
        demands, configuration = self._knowledge.streams[feed.stream].demands, advert.configurations[name]
        metrics = feed.believed(advert.source, configuration)
        penalty = [0] * _RANKS
        for demand in demands:
            if failed := failures(demand, feed.held_limits[demand.query], metrics):
                base = _PER_PRIORITY * (demand.priority - 1)
                penalty[base + _UNMET] += 1
                penalty[base + _SHORTFALL] += sum(
                    shortfall(metrics.get(t.metric), limit) for t, limit in failed
                )
        in_use = advert.source in (feed.owner, feed.choice and feed.choice[0])
        penalty[_DOUBTFUL] = bool(advert.coverage) and advert.source not in feed.covered_by and not in_use
        penalty[_LOW_BATTERY] = self._knowledge.is_low(sensor)
        costs = tuning.costs
        switching = costs.switching if advert.switching_cost is None else advert.switching_cost
        per_query = (0.0 if in_use else switching) + costs.analysis + costs.window + costs.assignment
        monitoring = tuning.monitoring_weight * per_query * len(demands)
        return Option(
            tuple(penalty),
            advert.source,
            name,
            configuration.power_mw,
            monitoring,
            advert.capacity,
            advert.budget,
        )

    def _reason(self, feed: Feed, option: Option) -> str:
        stream = self._knowledge.streams[feed.stream]
        if not stream.demands:
            return f"no query reads {feed.stream}"
        if feed.choice is None:
            return f"{feed.label} had no source"
        source, name = feed.choice
        sensor = stream.sensors.get(source)
        if sensor is None or name not in sensor.advert.configurations:
            return f"{source} has left" if sensor is None else f"{source} no longer offers {name}"
        if not any(candidate is sensor for candidate in stream.candidates(feed.target)):
            return f"{source} no longer observes {feed.label}"
        if flaw := self._flaw(feed, sensor):
            return f"{source} {flaw}"
        old = self._option(feed, sensor, name)
        if option.penalty > old.penalty:
            return f"{source}, or its energy budget, is needed more urgently elsewhere"
        if option.penalty == old.penalty:
            if option.power < old.power:
                return f"{option.source} will do, at {option.power:g} mW instead of {old.power:g}"
            return f"{option.source} makes the sources of all targets together cheaper"
        if option.penalty[:_IDLE] == old.penalty[:_IDLE]:
            return f"{source} has a low battery"
        return self._missed(feed, sensor, name)

    def _missed(self, feed: Feed, sensor: Sensor, name: str) -> str:
        source = sensor.advert.source
        metrics = feed.believed(source, sensor.advert.configurations[name])
        demands = sorted(self._knowledge.streams[feed.stream].demands, key=lambda demand: demand.priority)
        query, term, limit = next(
            (d.query, *failed) for d in demands for failed in failures(d, feed.held_limits[d.query], metrics)
        )
        gives = f"gives {metrics[term.metric]:g}" if term.metric in metrics else "does not advertise it"
        distrust = feed.distrust.get(source)
        return f"{query} needs {spell(term, limit)}, and {source} {distrust.cause if distrust else gives}"


def _dark(demands: Iterable[Demand]) -> list[int]:
    penalty = [0] * _RANKS
    for demand in demands:
        base = _PER_PRIORITY * (demand.priority - 1)
        penalty[base + _UNMET] += 1
        penalty[base + _DARK] += 1
    return penalty
