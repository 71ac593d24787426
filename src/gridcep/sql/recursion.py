"""WITH RECURSIVE."""

from dataclasses import replace

import pyarrow as pa

from gridcep.compute.functions import common_type
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Column, Named
from gridcep.model.types import type_name
from gridcep.plan.basic import Select, Source
from gridcep.plan.graph import upstream
from gridcep.plan.recursion import Recursion
from gridcep.plan.stage import Stage
from gridcep.sql.binder import Binder, renamed
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.syntax import Node, branch


def reads_itself(binder: Binder, named: Node, part: Node) -> bool:
    return any(binder.statement.local.get(name) is named for name in part.walk())


def recursive(binder: Binder, named: Node) -> Relation:
    query = named.child("query")
    union = query[0]
    is_shaped = len(query.children) == 1 and union.kind == "union" and union[-2].words.startswith("UNION")
    if not is_shaped or any(reads_itself(binder, named, part) for part in union.children[:-2]):
        raise named[0].error(
            f"Write its first rows, then UNION or UNION ALL, then one SELECT that reads {named[0].text}."
        )
    start = union[0] if len(union.children) == 3 else branch(union, "union", union.children[:-2])
    first, is_distinct = renamed(binder.relation(start), named), union[-2].words != "UNION ALL"
    scope = binder.scope(first)
    values = [scope.key(named[0], a.expr) if is_distinct else a.expr for a in first.visible]
    columns = tuple(pa.field(f"$column{at}", value.type) for at, value in enumerate(values))
    last_round = Source(
        name=f"last round of {named[0].text} at {named.start - binder.statement.node.start}",
        columns=columns,
        is_table=True,
    )
    attributes = tuple(
        Attribute(a.name, Column(c.type, c.name)) for a, c in zip(first.visible, columns, strict=True)
    )
    binder.named[named] = Relation(last_round, attributes, timed=False)
    step, inputs, sources = _cut(
        _as_round(binder, binder.relation(union[-1]), columns, union[-1]), last_round
    )
    ahead = Select(
        inputs=(first.stage,), columns=tuple(Named(c.name, v) for c, v in zip(columns, values, strict=True))
    )
    stage = Recursion(
        inputs=(ahead, *inputs),
        step=step,
        sources=(last_round, *sources),
        distinct=is_distinct,
        name=named[0].text,
        place=named[0].place,
    )
    return Relation(stage, attributes, timed=False)


def _as_round(binder: Binder, rows: Relation, columns: tuple[pa.Field, ...], node: Node) -> Stage:
    if len(rows.visible) != len(columns):
        raise node.error(f"This part has {len(rows.visible)} columns, and the first has {len(columns)}.")
    named = []
    for attribute, column in zip(rows.visible, columns, strict=True):
        with node.blamed():
            if common_type([attribute.expr.type, column.type]) != column.type:
                kinds = type_name(attribute.expr.type), type_name(column.type)
                raise ProgramError(
                    f'"{attribute.name}" is {kinds[0]} here, but {kinds[1]} at first. CAST it there.'
                )
        named.append(Named(column.name, binder.scope(rows).cast(attribute.expr, column.type)))
    return Select(inputs=(rows.stage,), columns=tuple(named))


def _cut(step: Stage, last_round: Source) -> tuple[Stage, list[Stage], list[Source]]:
    """The step with a source in the place of each part that no round changes; those parts; those sources."""
    moving: dict[str, Stage] = {last_round.id: last_round}
    inputs: list[Stage] = []
    sources: list[Source] = []

    def stand_in(stage: Stage) -> Stage:
        # The inputs of one stage must not share the name of a column.
        own = Relation(stage, ()).passed(Relation(stage, ()).columns_but())
        unique = tuple(replace(named, name=f"$input{len(inputs)}.{named.name}") for named in own)
        sources.append(Source(name=f"input {len(inputs)}", columns=tuple(named.field for named in unique)))
        inputs.append(Select(inputs=(stage,), columns=unique))
        back = (
            Named(old.name, Column(new.expr.type, new.name)) for old, new in zip(own, unique, strict=True)
        )
        return Select(inputs=(sources[-1],), columns=tuple(back))

    for stage in upstream([step]):
        if any(source.id in moving for source in stage.inputs):
            fed = tuple(moving.get(source.id) or stand_in(source) for source in stage.inputs)
            moving[stage.id] = replace(stage, inputs=fed)
    return moving[step.id], inputs, sources
