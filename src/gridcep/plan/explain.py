"""A plan as plain data, ready for JSON: its streams, strata and operators, and what bounds their state."""

from collections import defaultdict
from dataclasses import fields
from typing import Any, TypeAlias

from gridcep.model.errors import Place
from gridcep.model.events import is_hidden
from gridcep.model.expr import Call, Column, Expr, Literal
from gridcep.model.qos import Qos
from gridcep.model.types import type_name
from gridcep.plan.basic import Select, Source
from gridcep.plan.devices import Timekeeping, map_devices
from gridcep.plan.graph import Plan, Query, stages_on_tables, upstream
from gridcep.plan.stage import Stage
from gridcep.plan.warnings import doubtful, never_answering

Json: TypeAlias = dict[str, Any]

_QOS_TERMS = {
    "latency_ms": "latency <= {:g} ms",
    "priority": "priority = {}",
    "memory_events": "memory <= {} events",
    "bandwidth_bps": "bandwidth <= {:g} bit/s",
    "shed": "sheds on overload",
}


def explain(plan: Plan) -> Json:
    """Streams stand in the order of their strata, and each operator after those that feed it."""
    streams = [_input(source, plan) for source in plan.sources]
    outputs = {source.name.casefold(): (source.name, source.id) for source in plan.sources}
    outputs |= {query.name.casefold(): (query.name, query.stage.id) for query in plan.queries}
    producers = {stage_id: name for name, stage_id in reversed(outputs.values())}
    for query in sorted(plan.queries, key=lambda query: query.stratum):
        named = (outputs[name.casefold()] for name in query.reads if name.casefold() in outputs)
        others = {stage_id: name for stage_id, name in producers.items() if stage_id != query.stage.id}
        streams.append(_query(query, plan, others | {stage_id: name for name, stage_id in named}))

    users: dict[str, list[Json]] = defaultdict(list)
    for stream in streams:
        for stage_id in stream["operators"]:
            users[stage_id].append(stream)
    stages = [stage for stage in plan.stages if stage.id in users]
    timekeeping = map_devices(plan).stages
    findings = [*never_answering(plan), *doubtful(plan)]
    explained = stages_on_tables(plan) | {finding.stage.id for finding in findings}
    places = {query.name: query.place for query in plan.queries}
    return {
        "strata": {stream["name"]: stream["stratum"] for stream in streams if stream["kind"] != "table"},
        "streams": streams,
        "operators": [_operator(stage, plan, users[stage.id], timekeeping[stage.id]) for stage in stages],
        "warnings": [
            *(_warning(each.query.name, each.stage, each.message, each.query.place) for each in findings),
            *(
                _warning(name := users[stage.id][0]["name"], stage, _unbounded(stage, name), places.get(name))
                for stage in stages
                if stage.state_bound is None and stage.id not in explained
            ),
        ],
    }


def requirements(stream: Json) -> list[str]:
    """A stream's QoS and quality policy, as phrases."""
    return [*(_QOS_TERMS[name].format(value) for name, value in stream["qos"].items()), *stream["quality"]]


def notable(stream: Json, operators: dict[str, Json]) -> list[Json]:
    """A stream's operators for people: without those that only choose columns, if there are others."""
    own = [operators[stage_id] for stage_id in stream["operators"]]
    return [operator for operator in own if not operator["description"].startswith("project")] or own[-1:]


def _stream(name: str, stage: Stage, plan: Plan) -> Json:
    return {
        "name": name,
        "columns": {c.name: type_name(c.type) for c in stage.schema if not is_hidden(c.name)},
        "priority": plan.priorities[stage.id],
    }


def _input(source: Source, plan: Plan) -> Json:
    return _stream(source.name, source, plan) | {
        "kind": "table" if source.is_table else "input",
        "stratum": 0,
        "reads": [],
        "qos": {},
        "quality": [],
        "operators": [source.id],
    }


def _query(query: Query, plan: Plan, producers: dict[str, str]) -> Json:
    own = upstream([query.stage], stop=producers)
    reads = (producers[source.id] for stage in own for source in stage.inputs if source.id in producers)
    return _stream(query.name, query.stage, plan) | {
        "kind": "query",
        "stratum": query.stratum,
        "reads": list(dict.fromkeys(reads)),
        "qos": _qos(query.qos),
        "quality": [f"{term.metric} {term.comparison} {spell(term.threshold)}" for term in query.quality],
        "operators": [stage.id for stage in own],
    }


def _qos(qos: Qos) -> Json:
    given = (spec for spec in fields(qos) if spec.name in _QOS_TERMS)
    return {spec.name: value for spec in given if (value := getattr(qos, spec.name)) is not spec.default}


def _operator(stage: Stage, plan: Plan, users: list[Json], timekeeping: Timekeeping) -> Json:
    return {
        "id": stage.id,
        "kind": stage.kind,
        "description": stage.describe(),
        "inputs": [source.id for source in stage.inputs],
        "streams": [stream["name"] for stream in users],
        "stratum": users[0]["stratum"],
        "priority": plan.priorities[stage.id],
        "state": stage.state_bound,
        "split_by": [key for key in stage.split_keys if not is_hidden(key)],
        "time": ("device" if timekeeping.device else "fleet") if timekeeping.orders else None,
        "device": list(dict.fromkeys(_written(stage, column) for column in timekeeping.device)),
    }


def _written(stage: Stage, column: str) -> str:
    """One of a stage's input columns, without the names that the planner has made up."""
    source = next((each for each in reversed(stage.inputs) if column in each.schema.names), None)
    if source is None or not is_hidden(column):
        return column
    if not isinstance(source, Select):
        return _written(source, column)
    expr = next(named.expr for named in source.columns if named.name == column)
    return spell(
        expr.rewrite(lambda e: Column(e.type, _written(source, e.name)) if isinstance(e, Column) else None)
    )


def _unbounded(stage: Stage, stream: str) -> str:
    return f'In {stream}, nothing bounds the state of "{stage.describe()}". {stage.remedy}'.strip()


def _warning(stream: str, stage: Stage, message: str, fallback: Place | None) -> Json:
    place = stage.place or fallback
    return {"stream": stream, "operator": stage.id, "place": place and str(place), "message": message}


def spell(expr: Expr, nested: bool = False) -> str:
    """An expression much as the language writes it. Casts, which the planner inserts, are left out."""
    if isinstance(expr, Column):
        return expr.name
    if isinstance(expr, Literal):
        return "NULL" if expr.value is None else repr(expr.value).removesuffix(".0")
    name = expr.function if isinstance(expr, Call) else type(expr).__name__
    if name == "cast":
        return spell(expr.children[0], nested)
    if len(expr.children) > 1 and (name in ("and", "or") or not name.isidentifier()):
        text = f" {name.upper()} ".join(spell(child, nested=True) for child in expr.children)
        return f"({text})" if nested else text
    parts = [spell(child) for child in expr.children]
    if name == "case":
        branches = (f"WHEN {when} THEN {then}" for when, then in zip(parts[::2], parts[1::2], strict=False))
        return f"CASE {' '.join(branches)} ELSE {parts[-1]} END"
    return f"{name}({', '.join(parts)})"
