"""Tells what has gone wrong in a live run's units in terms of its queries."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from gridcep.node.incidents import Incidents
from gridcep.node.lateness import Late, advice
from gridcep.operators.contract import KeyFault
from gridcep.plan.devices import map_devices
from gridcep.plan.graph import Plan, upstream

_NAMED = 5
_LISTED_KEYS = 100


def listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def spell_key(fault: KeyFault) -> str:
    pairs = (f"{name} = {value}" for name, value in fault.key.items() if not name.startswith("$"))
    return ", ".join(pairs) or "without columns"


class Mishaps:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @cached_property
    def _stages(self) -> Mapping[str, list[str]]:
        """By query, the ids of all that it depends on."""
        return {query.name: [stage.id for stage in upstream([query.stage])] for query in self._plan.queries}

    @cached_property
    def _queries(self) -> Mapping[str, list[str]]:
        served = defaultdict(list)
        for query, stages in self._stages.items():
            for stage in stages:
                served[stage].append(query)
        return served

    def queries(self, stages: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(name for stage in stages for name in self._queries.get(stage, ())))

    def late_causes(self, late: Late) -> Iterator[str]:
        """One for each event."""
        start = f"late for {listed(self.queries([late.stage])) or 'the quality controller'}"
        for needed in late.needed.tolist():
            clause = advice(late.setting, needed)
            yield (
                f"{start}: time was promised to be past it"
                if clause is None
                else f"{start}. {clause} would have kept it"
            )

    def failures(self, before: Incidents, now: Incidents) -> Iterator[str]:
        """A sentence for each since `before`."""
        by_cause = defaultdict(list)
        for stage, cause in now.failures.items():
            if stage not in before.failures and cause not in before.failures.values():
                by_cause[cause].append(stage)
        for cause, stages in by_cause.items():
            yield f"{listed(self.queries(stages))} has stopped. {cause}"
        for stage, cause in now.errors.items():
            yield f"{listed(self.queries([stage]))} has lost an event. {cause}"

    def keys_set_aside(self, before: Incidents, now: Incidents) -> Iterator[str]:
        for stage, keys in now.failed_keys.items():
            for fault in keys[len(before.failed_keys.get(stage, ())) :][:_NAMED]:
                queries = listed(self.queries([stage]))
                yield f"{queries} has set the key {spell_key(fault)} aside. {fault.cause}"

    def problems(self, incidents: Incidents) -> Iterator[str]:
        """The failures that last."""
        if stopped := self.queries(incidents.failures):
            yield f"Stopped by a failure: {listed(stopped)}."
        if incidents.failed_keys:
            keys = [spell_key(fault) for own in incidents.failed_keys.values() for fault in own[: _NAMED + 1]]
            yield f"Keys are set aside in {listed(self.queries(incidents.failed_keys))}: {listed(keys)}."

    def status(self, units: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        """For each query, from the units' own status: how it keeps time, and what it has lost."""
        by_stage = defaultdict(list)
        for unit in units:
            by_stage[unit["stage"]].append(unit)
        return {
            query: _summary([unit for stage in stages for unit in by_stage[stage]], self._times[query])
            for query, stages in self._stages.items()
        }

    @cached_property
    def _times(self) -> Mapping[str, str | None]:
        """ "device" if all its stages with state keep time by device, "fleet" if not, None if it has none."""
        devices, found = map_devices(self._plan), {}
        waits = {s.id: devices.stages[s.id] for s in self._plan.stages if devices.stages[s.id].orders}
        for query, stages in self._stages.items():
            own = [waits[stage] for stage in stages if stage in waits]
            found[query] = ("device" if all(each.device for each in own) else "fleet") if own else None
        return found


def _summary(units: list[Mapping[str, Any]], time: str | None) -> dict[str, Any]:
    needed: dict[str, int] = {}
    for unit in units:
        for setting, value in unit["late"]["needed"].items():
            needed[setting] = max(value, needed.get(setting, 0))
    return {
        "time": "fleet" if any(unit.get("follows_fleet") for unit in units) else time,
        "late": sum(unit["late"]["events"] for unit in units),
        "advice": [clause for item in needed.items() if (clause := advice(*item))],
        "failure": next((unit["failure"] for unit in units if unit["failure"]), None),
        "last_error": next((unit["last_error"] for unit in units if unit["last_error"]), None),
        "dropped": sum(unit["dropped"] + unit.get("set_aside", 0) for unit in units),
        "failed_keys": sum(unit.get("failed_keys", 0) for unit in units),
        "latest_failed_keys": [key for unit in units for key in unit.get("latest_failed_keys", ())][
            -_LISTED_KEYS:
        ],
    }
