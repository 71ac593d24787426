"""Brings what the first release stored into today's form. All else passes through as it is."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from gridcep.compat.ids import released_ids
from gridcep.model.state import State
from gridcep.model.time import FOREVER
from gridcep.plan.graph import Plan
from gridcep.state.manifest import STATELESS, Entry, Manifest


def released_manifest(plan: Plan, saved: Collection[str], queries: Mapping[str, str]) -> Manifest:
    """For state that has only the ids of its stages, and of each query's last one.

    A stage that `plan` has too is described by it. Of the others, only the kind is known.
    """
    today, ids = Manifest.of(plan), released_ids(plan)
    labels = {label: ids.get(label, f"absent-{label}") for label in today.stages}
    stages = {}
    for label, entry in today.stages.items():
        inputs = tuple(labels[source] for source in entry.inputs)
        stages[labels[label]] = msgspec.structs.replace(entry, version=1, inputs=inputs)
    unknown = [label for label in dict.fromkeys([*saved, *queries.values()]) if label not in stages]
    filters = tuple(label for label in unknown if label.rpartition("-")[0] in STATELESS)
    for label in stages.keys() - saved:
        # Nothing takes over from a stage that was not there. Events that waited in its place are missed.
        stages[label] = msgspec.structs.replace(
            stages[label], signature="", inputs=(*stages[label].inputs, *filters)
        )
    stages |= {label: Entry(label.rpartition("-")[0], "") for label in unknown}
    now = {name.casefold(): labels[label] for name, label in today.queries.items()}
    for name, label in queries.items():
        if label in unknown:
            # What fed it is not known, so it may have been any of the stages that are gone.
            fed_by = (*unknown, *([now[name.casefold()]] if name.casefold() in now else []))
            stages[label] = msgspec.structs.replace(stages[label], inputs=fed_by)
    return Manifest(stages, dict(queries), plan.pinned)


def embedded_state(state: State, plan: Plan) -> State:
    """Of `serve`, and in an Engine's snapshot of format 1."""
    if "manifest" in state:
        return state
    queries = {name: consumer["stage"] for name, consumer in state["queries"].items()}
    return state | {"manifest": released_manifest(plan, state["units"], queries).to_state()}


def cluster_state(state: State, plan: Plan) -> State:
    """Of a live `deploy` and of a gateway, in formats 1 and 2."""
    if "manifest" in state:
        return state
    history = {"ready": [], **state["history"]}
    saved = {*_stages_in(history["checkpoint"]), *state["streams"]}
    manifest = released_manifest(plan, saved, state["queries"])
    return state | {"history": history, "manifest": manifest.to_state()}


def run_checkpoint(
    state: State, plan: Plan, files: Sequence[object], wanted: Collection[str], fingerprint: str
) -> State:
    """Of `deploy` over files, in formats 1 and 2. It gets `fingerprint` if it is of this very run."""
    if "manifest" in state:
        return state
    ids = released_ids(plan)
    described = (
        [(ids.get(stage.id), str(stage.schema)) for stage in plan.stages],
        list(files),
        [(name, ids.get(plan.query(name).stage.id)) for name in sorted(wanted)],
    )
    if state["fingerprint"] != hashlib.sha256(repr(described).encode()).hexdigest():
        return state
    queries = {query.name: ids[query.stage.id] for query in plan.queries}
    return state | {
        "fingerprint": fingerprint,
        "manifest": released_manifest(plan, set(ids.values()), queries).to_state(),
    }


def reading_state(state: State, labels: Mapping[str, Sequence[Sequence[str]]]) -> State:
    """How far such a run had read. `labels` has, by stream, those of each portion's files.

    It counted each portion's events, and SEQ was an event's number in its stream. That numbering goes on.
    """
    if "streams" in state:
        return state
    # In format 1 every input was one portion.
    saved = state.get("portions") or {name: [at] for name, at in state["progress"].items()}
    streams = {}
    for name, portions in saved.items():
        rows = sum(at["rows"] for at in portions)
        time = min((at["watermark"] for at in portions if not at["done"]), default=FOREVER)
        # It knew only which portions had a good row, and not which of their files.
        known = [
            at | {"time": at["watermark"], "skipped": at["rows"], "accepted_from": own if at["rows"] else []}
            for at, own in zip(portions, labels.get(name, ()), strict=False)
        ]
        cuts = [{"position": [time, 0], "number": rows}]
        streams[name] = {"portions": known, "numbered": len(known) > 1, "cuts": cuts, "rows": rows}
    return state | {"streams": streams}


def placement_terms(deployment: Any) -> list[object]:
    """What the devices of a placement of format 1 agree on. Its digest is in their folders and frames."""
    units = [(unit.name, unit.stage, unit.node, unit.inputs) for unit in deployment.units]
    return [units, [(end.query, end.node) for end in deployment.consumers], deployment.routings]


def device_state(state: State, manifest: Manifest, stages: Mapping[str, str]) -> State:
    """A folder without a manifest opens only with its own placement, which only its own plan fits."""
    return {"manifest": manifest.to_state(), "stages": stages} | state


def _stages_in(checkpoint: State) -> set[str]:
    layout = checkpoint["layout"]
    return {unit["stage"] for unit in layout["deployment"]["units"]} if layout else set()
