"""Finds the queries that the first release planned otherwise. Its state fits them once they are pinned."""

from collections.abc import Callable, Collection

from gridcep.compat.ids import released_ids
from gridcep.model.state import State
from gridcep.plan.graph import Plan
from gridcep.state.manifest import Manifest

# Plans the application with these queries pinned.
Planner = Callable[[tuple[str, ...]], Plan]


def placement_pins(manifest: Manifest | None, plan_with: Planner) -> tuple[str, ...]:
    return released_pins(plan_with) if manifest is None else manifest.pinned


def state_pins(state: State, plan_with: Planner) -> tuple[str, ...]:
    """Of an Engine's snapshot, or the checkpoint of `deploy` over files."""
    return tuple(state["manifest"].get("pinned", ())) if "manifest" in state else released_pins(plan_with)


def pipeline_state(state: State, plan_with: Planner) -> State:
    """Of a state folder, which has its pins among its rules."""
    if "pinned" in state["rules"]:
        return state
    return state | {"rules": state["rules"] | {"pinned": released_pins(plan_with)}}


def released_pins(plan_with: Planner) -> tuple[str, ...]:
    """With the queries that they read, since what is known of those decides their plan."""
    plan = plan_with(())
    names = [query.name.casefold() for query in plan.queries]
    now, then = _last_stages(plan), _last_stages(plan_with(tuple(names)))
    pins = _with_read(plan, [name for name in names if now[name] != then[name]])
    return tuple(name for name in names if name in pins)


def _last_stages(plan: Plan) -> dict[str, str | None]:
    ids = released_ids(plan)
    return {query.name.casefold(): ids.get(query.stage.id) for query in plan.queries}


def _with_read(plan: Plan, names: Collection[str]) -> set[str]:
    reads = {query.name.casefold(): query.reads for query in plan.queries}
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += map(str.casefold, reads.get(name, ()))
    return found
