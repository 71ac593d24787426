"""Finds the first good event of a stream that is not declared. The rules keep it, and so its columns."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgspec

from gridcep.formats.decoding import decode
from gridcep.formats.frames import conform
from gridcep.formats.values.conversion import find_name
from gridcep.formats.values.events import stored_fields
from gridcep.model.errors import Error
from gridcep.model.events import Reject
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.runtime.live.records import Arrival
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing

_MOST_FIELDS = 1_000
# Each costs some compilations. Within one step, events of a shape that has failed are passed over.
_MOST_SHAPES = 20


def sampled(
    rules: Rules, awaited: Source, arrivals: Iterable[Arrival], timing: Timing
) -> tuple[Rules, Plan] | None:
    """A good event has a column that the queries read, and is not rejected under the types that it gives."""
    read = [field.name for field in stored_fields(awaited)]
    plans: dict[object, Plan | None] = {}
    for event in _events(awaited, arrivals):
        if not 0 < len(event) <= _MOST_FIELDS or (read and not any(find_name(name, event) for name in read)):
            continue
        candidate = replace(rules, samples={awaited.name.casefold(): msgspec.json.encode(event).decode()})
        shape = tuple((name, type(value)) for name, value in event.items())
        if shape not in plans and len(plans) < _MOST_SHAPES:
            plans[shape] = _compiled(candidate)
        if _fits(event, plans.get(shape), awaited, timing):
            plan = _compiled(candidate)
            if plan is not None and _fits(event, plan, awaited, timing):
                return candidate, plan
    return None


def _events(source: Source, arrivals: Iterable[Arrival]) -> Iterator[dict[str, Any]]:
    for arrival in arrivals:
        if arrival.stream == source.name:
            for messages in arrival.messages:
                yield from decode(messages, source.time_column).rows


def _compiled(rules: Rules) -> Plan | None:
    try:
        return rules.compile()
    except (Error, RecursionError):
        return None


def _fits(event: dict[str, Any], plan: Plan | None, awaited: Source, timing: Timing) -> bool:
    if plan is None:
        return False
    source, rejects = plan.source(awaited.name), list[Reject]()
    source = replace(source, columns=tuple(stored_fields(source)))
    conform(
        [event],
        source,
        plan.timezone,
        rejects.append,
        epoch_unit=timing.epoch_unit,
        date_order=timing.date_order,
    )
    return not rejects
