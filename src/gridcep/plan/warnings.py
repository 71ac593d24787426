"""What may be wrong with a valid program, above all on a live stream."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from gridcep.model.expr import Call, Literal
from gridcep.plan.basic import Select
from gridcep.plan.graph import Plan, Query, stages_on_tables, upstream
from gridcep.plan.stage import Stage


class Finding(NamedTuple):
    query: Query
    stage: Stage
    message: str


def live_warnings(plan: Plan, queries: Container[str]) -> list[str]:
    """A stage that never answers is not also said to grow."""
    silent = list(never_answering(plan))
    causes = {finding.stage.id for finding in silent}
    growing = (finding for finding in unbounded(plan, queries) if finding.stage.id not in causes)
    return [each.message for each in (*silent, *growing, *doubtful(plan)) if each.query.name in queries]


def never_answering(plan: Plan) -> Iterator[Finding]:
    """Each query whose results all wait for the end of a stream, with the first stage that makes them."""
    on_tables, causes = stages_on_tables(plan), dict[str, Stage]()
    for stage in (stage for stage in plan.stages if stage.id not in on_tables):
        waiting = [causes[source.id] for source in stage.inputs if source.id in causes]
        # A stage that needs order waits for all its inputs. A union passes on what any of them gives.
        if waiting and (stage.needs_order or len(waiting) == len(stage.inputs)):
            causes[stage.id] = waiting[0]
        elif stage.answers_at_end:
            causes[stage.id] = stage
    for query in plan.queries:
        if cause := causes.get(query.stage.id):
            said = f'{query.name} gives no result while its input is live: "{cause.describe()}"'
            yield Finding(query, cause, f"{said} waits for the end. {cause.streaming_form}")


def unbounded(plan: Plan, queries: Container[str]) -> Iterator[Finding]:
    """Each stage once, with the first query that has it. A table ends, and so bounds what is made of it."""
    seen = stages_on_tables(plan)
    for query in (query for query in plan.queries if query.name in queries):
        for stage in upstream([query.stage], stop=seen):
            if stage.state_bound is None and stage.id not in seen:
                yield Finding(
                    query, stage, f"{query.name} may grow without bound on a live stream: {stage.describe()}."
                )
            seen.add(stage.id)


def doubtful(plan: Plan) -> Iterator[Finding]:
    """What other dialects would read differently."""
    for query in plan.queries:
        for stage in plan.own_stages[query.name]:
            parts = (
                (part for expr in stage.expressions for part in expr.walk())
                if isinstance(stage, Select)
                else ()
            )
            if any(map(_asks_for_day_zero, parts)):
                message = (
                    f"In {query.name}, the day of the week is never 0. It runs from 1 for Monday to 7 "
                    f"for Sunday."
                )
                yield Finding(query, stage, message)


def _asks_for_day_zero(expr: object) -> bool:
    if not (isinstance(expr, Call) and expr.function in ("=", "<>", "in")):
        return False
    is_day = any(isinstance(arg, Call) and arg.function == "day_of_week" for arg in expr.args)
    return is_day and any(isinstance(arg, Literal) and arg.value == 0 for arg in expr.args)
