"""Passes that make a query cheaper and leave its answer as it is."""

from collections.abc import Callable, Container
from dataclasses import replace
from itertools import islice

from gridcep.compute.functions import call
from gridcep.compute.python_calls import calls_python
from gridcep.model.events import SEQ, TIME, is_hidden
from gridcep.model.expr import Column, Expr, Literal, Named, columns_of
from gridcep.plan.basic import Select, Source
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage

# The stages that a query reads but does not own: sources, and the results of other queries.
Settled = Container[object]

# Two Selects stay apart if an expression of the fused one would have more parts than this.
_LARGEST_FUSED = 60


def optimize(root: Stage, settled: Settled) -> Stage:
    """Each stage that keeps state ends up behind a Select of just what it reads, so its id is its own."""
    for rewrite in PASSES:
        root = rewrite(root, settled)
    # In this order no id has to wait for a long chain of others.
    for stage in _owned(root, settled):
        _ = stage.id
    return root


def prune_columns(root: Stage, settled: Settled) -> Stage:
    """Nothing is computed or kept unless a later stage reads it."""
    stages = _owned(root, settled)
    wanted: dict[Stage, set[str]] = {root: set(root.schema.names)}
    narrowed: dict[Stage, tuple[Stage, set[str] | None]] = {}
    for stage in reversed(stages):
        narrowed[stage] = _, reads = stage.narrowed(wanted[stage])
        for source in stage.inputs:
            wanted.setdefault(source, set()).update(source.schema.names if reads is None else reads)
    done: dict[Stage, Stage] = {}
    for stage in stages:
        slim, reads = narrowed[stage]
        inputs = tuple(done.get(source, source) for source in stage.inputs)
        if reads is not None and not isinstance(stage, Select):
            inputs = tuple(_only(source, reads) for source in inputs)
        done[stage] = _with_inputs(slim, inputs)
    return done[root]


def _only(stage: Stage, names: set[str]) -> Select:
    """In order of name, so that an input's order of columns does not show in any id."""
    kept = sorted(
        (c for c in stage.schema if c.name in names and c.name not in (TIME, SEQ)), key=lambda c: c.name
    )
    return Select(inputs=(stage,), columns=tuple(Named(c.name, Column(c.type, c.name)) for c in kept))


def push_filters(root: Stage, settled: Settled) -> Stage:
    """Rows that cannot matter to a pattern are dropped before they are sent to it and put in order."""

    def prefiltered(stage: Stage) -> Stage:
        test = stage.prefilter
        # The operator tries the rows that are left once more, and a user's function may be costly.
        if test is None or calls_python(test):
            return stage
        source = stage.inputs[0]
        ahead = replace(
            _only(source, set(source.schema.names)), where=test, label="rows that the pattern can use"
        )
        return replace(stage, inputs=(ahead,))

    return _bottom_up(root, settled, prefiltered)


def fuse_selects(root: Stage, settled: Settled) -> Stage:
    """Two Selects in a row become one, which also moves the second's filter ahead of the first's columns."""

    def fused(stage: Stage) -> Stage:
        if (
            not isinstance(stage, Select)
            or not isinstance(inner := stage.inputs[0], Select)
            or inner in settled
        ):
            return stage
        return _fused(inner, stage) or stage

    return _bottom_up(root, settled, fused)


def _fused(inner: Select, outer: Select) -> Select | None:
    """None where that would repeat work, grow too large, or show a user's function rows it was spared."""
    values = {column.name: column.expr for column in inner.columns}
    computed = {name for name, value in values.items() if not isinstance(value, Column | Literal)}
    reads = [
        p.name for e in outer.expressions for p in e.walk() if isinstance(p, Column) and p.name in computed
    ]
    if len(set(reads)) < len(reads):
        return None

    def substituted(expr: Expr) -> Expr:
        return expr.rewrite(lambda part: values.get(part.name, part) if isinstance(part, Column) else None)

    grown = [e for e in outer.expressions if reads and not isinstance(e, Column) and e.columns() & computed]
    if any(_is_large(substituted(expr)) for expr in grown):
        return None
    tests = [test for test in (inner.where, outer.where and substituted(outer.where)) if test]
    if len(tests) > 1 and (any(map(_is_large, tests)) or calls_python(tests[1])):
        return None
    return Select(
        inputs=inner.inputs,
        columns=tuple(Named(column.name, substituted(column.expr)) for column in outer.columns),
        where=call("and", tests) if tests else None,
        label=" AND ".join(filter(None, (inner.label, outer.label))),
        place=outer.place or inner.place,
    )


def _is_large(expr: Expr) -> bool:
    return any(islice(expr.walk(), _LARGEST_FUSED, None))


def drop_identities(root: Stage, settled: Settled) -> Stage:
    """A Select on a settled stage stays even so: a source may gain columns that this query must not see."""

    def dropped(stage: Stage) -> Stage:
        if not isinstance(stage, Select) or stage.where is not None or stage.inputs[0] in settled:
            return stage
        same = all(isinstance(c.expr, Column) and c.expr.name == c.name for c in stage.columns)
        return stage.inputs[0] if same and stage.schema.names == stage.inputs[0].schema.names else stage

    return _bottom_up(root, settled, dropped)


def tell_filters(root: Stage, settled: Settled) -> Stage:
    """A stage may need less state once it knows which of its results are dropped."""

    def told(stage: Stage) -> Stage:
        if not isinstance(stage, Select) or stage.where is None or stage.inputs[0] in settled:
            return stage
        return _with_inputs(stage, (stage.inputs[0].before_filter(stage.where),))

    return _bottom_up(root, settled, told)


PASSES = (prune_columns, push_filters, fuse_selects, drop_identities, tell_filters)


def narrow_sources(plan: Plan) -> Plan:
    """An inferred input keeps only the columns that are read, as does any input of its hidden ones."""
    read: dict[str, set[str]] = {source.id: set() for source in plan.sources}
    for stage in plan.stages:
        for source in stage.inputs:
            if source.id in read:
                read[source.id].update(
                    columns_of(stage.expressions) if isinstance(stage, Select) else source.schema.names
                )
    thresholds = columns_of(term.threshold for query in plan.queries for term in query.quality)
    done: dict[str, Stage] = {}
    for source in plan.sources:
        wanted = read[source.id] | thresholds | {source.time_column, *source.key}
        columns = tuple(
            c for c in source.columns if c.name in wanted or (source.declared and not is_hidden(c.name))
        )
        done[source.id] = source if len(columns) == len(source.columns) else replace(source, columns=columns)
    if all(done[source.id] is source for source in plan.sources):
        return plan
    for stage in plan.stages:
        if not isinstance(stage, Source):
            done[stage.id] = _with_inputs(stage, tuple(done[source.id] for source in stage.inputs))
            # A source's columns are no part of its id, so no id changes.
            vars(done[stage.id])["id"] = stage.id
    return replace(
        plan,
        sources=tuple(narrow for source in plan.sources if isinstance(narrow := done[source.id], Source)),
        queries=tuple(replace(query, stage=done[query.stage.id]) for query in plan.queries),
    )


def _owned(root: Stage, settled: Settled) -> list[Stage]:
    """The query's own stages, each after its inputs."""
    done: dict[Stage, None] = {}
    pending = [root]
    while pending:
        waiting = [source for source in pending[-1].inputs if source not in done and source not in settled]
        if waiting:
            pending += waiting
        else:
            done[pending.pop()] = None
    return list(done)


def _bottom_up(root: Stage, settled: Settled, rule: Callable[[Stage], Stage]) -> Stage:
    done: dict[Stage, Stage] = {}
    for stage in _owned(root, settled):
        done[stage] = rule(_with_inputs(stage, tuple(done.get(source, source) for source in stage.inputs)))
    return done[root]


def _with_inputs(stage: Stage, inputs: tuple[Stage, ...]) -> Stage:
    return stage if inputs == stage.inputs else replace(stage, inputs=inputs)
