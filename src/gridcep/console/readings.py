"""A server's status by stream, and what has happened between two readings of it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, TypeAlias

from gridcep.console.alarms import AlarmFilter
from gridcep.model.time import SECOND
from gridcep.plan.alarm import Alarm
from gridcep.plan.basic import Select
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage

Json: TypeAlias = dict[str, Any]

_LOSSES = ("shed", "shed_state", "shed_results")
_OF_A_UNIT = ("name", "stage", "operator", "worker", "processed", "queued", "memory", "hot")
_COUNTS = ("events", "shed", "late", "rejected", "overdue", "dropped")
_SHOWN_KEYS = 10


@dataclass(frozen=True)
class Reading:
    clock: int
    plan: Plan
    status: Json

    @cached_property
    def streams(self) -> dict[str, Json]:
        """For each input and query: its counts since the start, and what its own units hold now."""
        engine, streams = self.status["engine"], {}
        for source in self.plan.sources:
            intake = self.status["events"].get(source.name, {})
            streams[source.name] = _of_units(self._units[source.id]) | {
                "events": engine["sources"].get(source.name, {}).get("events", 0),
                **{outcome: intake.get(outcome, 0) for outcome in ("late", "rejected", "duplicate")},
            }
        for query in self.plan.queries:
            results = engine["streams"].get(query.name, {})
            streams[query.name] = _of_units(self._own_units(query.name)) | {
                "events": results.get("events", 0),
                "overdue": results.get("overdue", 0),
                "latency_ms": results.get("latency_ms"),
                **_mishaps(self.status["queries"].get(query.name, {})),
            }
        return streams

    @property
    def received(self) -> int:
        """The events that have come from other nodes of a placement."""
        return sum(each["events"] for each in self.status.get("channels", {}).get("incoming", {}).values())

    def units(self) -> list[Json]:
        """Only those on a cluster have a `worker`, and may have a `hot` key."""
        owners = stream_by_stage(self.plan)
        return [
            {key: unit.get(key) for key in _OF_A_UNIT}
            | {"stream": owners.get(stage.id), "projects": isinstance(stage, Select) and stage.where is None}
            for stage in self.plan.stages
            for unit in self._units[stage.id]
        ]

    def alarms(self) -> list[Json]:
        """For each query with an ALARM: how many are raised, and the latest of them.

        It is not `watched` if it is suspended or stopped, or runs on a node that this server does not cover.
        It is not `exact` if the query's WHERE may leave out some of those that are counted.
        """
        return [
            {"query": name, **self._alarms(stages)}
            for name, stages in self.plan.own_stages.items()
            if any(isinstance(stage, Alarm) for stage in stages)
        ]

    def _alarms(self, stages: tuple[Stage, ...]) -> Json:
        found: Json = {"watched": False, "raised": 0, "latest": [], "exact": True}
        for stage in (stage for stage in stages if isinstance(stage, Alarm)):
            units = [unit for unit in self._units[stage.id] if "raised" in unit and not unit["failure"]]
            listed = [alarm for unit in units for alarm in unit["latest_raised"]]
            unlisted = sum(unit["raised"] for unit in units) - len(listed)
            found["watched"] |= bool(units)
            if listed:
                judge = AlarmFilter(stage, listed)
                own = list(compress(listed, judge.reaching(stages)))
                found["latest"] += own
                found["raised"] += len(own) + unlisted
                found["exact"] &= not (judge.tests_more or (judge.tests_keys and unlisted))
        return found

    def since(self, before: "Reading") -> dict[str, Json]:
        """For each stream: its rates a second, its memory, and its slowest result. Zeros are left out."""
        seconds = max(self.clock - before.clock, 1) / SECOND
        changes = {}
        for name, now in self.streams.items():
            then = before.streams.get(name, now)
            # A rule that was replaced counts from 0 again.
            rates = {key: round(max(0, now.get(key, 0) - then.get(key, 0)) / seconds, 2) for key in _COUNTS}
            figures = rates | {"memory": now["memory"], "latency": self._slowest(name, before.clock)}
            changes[name] = {key: value for key, value in figures.items() if value}
        return changes

    def received_rate(self, before: "Reading") -> float:
        return round(max(0, self.received - before.received) * SECOND / max(self.clock - before.clock, 1), 2)

    def busy_share(self, before: "Reading") -> float:
        """Of the time since then, what the server's loop has not spent waiting for input."""
        idle = self.status["idle_seconds"] - before.status["idle_seconds"]
        return round(max(0.0, 1 - idle * SECOND / max(self.clock - before.clock, 1)), 2)

    @cached_property
    def _units(self) -> dict[str, list[Json]]:
        by_stage: dict[str, list[Json]] = defaultdict(list)
        engine = self.status["engine"]
        hot = {each["unit"]: each for each in engine.get("hot_keys", ())}
        for name, unit in engine["units"].items():
            by_stage[unit["stage"]].append(unit | {"name": name, "hot": hot.get(name.rpartition("#")[0])})
        return by_stage

    def _own_units(self, query: str) -> list[Json]:
        return [unit for stage in self.plan.own_stages[query] for unit in self._units[stage.id]]

    def _slowest(self, query: str, since: int) -> float:
        """Of whole seconds, so that each is looked at once."""
        recent = self.status["engine"]["streams"].get(query, {}).get("slowest_ms", ())
        ended = range(since // SECOND, self.clock // SECOND)
        return max((latency for second, latency in recent if second in ended), default=0.0)


def stream_by_stage(plan: Plan) -> dict[str, str]:
    """A stage that queries share counts as the first one's."""
    owners = {stage.id: name for name, own in reversed([*plan.own_stages.items()]) for stage in own}
    return owners | {source.id: source.name for source in plan.sources}


def _mishaps(query: Json) -> Json:
    """What is empty is left out, since a program may have thousands of queries."""
    shown = query | {"latest_failed_keys": query.get("latest_failed_keys", [])[-_SHOWN_KEYS:]}
    return {key: value for key, value in shown.items() if value}


def _of_units(units: list[Json]) -> Json:
    hot = [unit["hot"] for unit in units if unit["hot"]]
    return {
        **({"hot": hot[0]} if hot else {}),
        "queued": sum(unit["queued"] for unit in units),
        # The bound on memory holds for each unit, so the fullest is the one to show.
        "memory": max((unit["memory"] for unit in units), default=0),
        "shed": sum(unit[loss] for unit in units for loss in _LOSSES),
    }
