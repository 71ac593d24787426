"""Which stages can run as replicas without changing the results.

Events are put in order by TIME and SEQ. Results that share both, such as the matches that one event
completes, stay in the order in which they were made. That order is lost if different replicas make them.
"""

from gridcep.model.events import LINE_BITS, SOURCE_POSITIONS
from gridcep.model.expr import Aggregate, Column
from gridcep.plan.basic import Select, Source, Union
from gridcep.plan.context import ContextAggregate, Throttle
from gridcep.plan.graph import Plan
from gridcep.plan.lookup import Lookup
from gridcep.plan.situation import Form, Situation
from gridcep.plan.stage import Stage
from gridcep.plan.window import Counted, Window

# The last digit of a sum depends on the order of its terms.
_ORDERLESS = {"count", "count_if", "min", "max"}


def divisible_stages(plan: Plan) -> set[str]:
    """The ids of those with keys whose ties stay within one key, or are never compared across keys."""
    alike, compared = _alike_in_ties(plan), _alike_where_order_counts(plan)
    return {
        stage.id
        for stage in plan.stages
        if (keys := set(stage.split_keys))
        and (keys <= _alike_in_causes(stage, alike) or keys <= compared.get(stage.id, keys))
    }


def needs_numbers(plan: Plan, source: Source, files: int) -> bool:
    """Whether SEQ must count the source's events. Otherwise an event's file and line will do for it.

    Those are in the same order among the stream's events of one time, but not across times or streams.
    """
    # By stage id, the sources whose SEQ its results bear.
    origins: dict[str, set[str]] = {}
    for stage in plan.stages:
        own = origins[stage.id] = set[str]().union(*(origins[each.id] for each in stage.event_inputs))
        own.update([stage.id] if isinstance(stage, Source) else [])
        if isinstance(stage, Union):
            is_fit = files << LINE_BITS <= SOURCE_POSITIONS
        else:
            is_fit = stage.keeps_position and (len(stage.event_inputs) < 2 or not own - {source.id})
        if source.id in own and not (is_fit or (stage.keeps_position and _has_one_cause(stage))):
            return True
    return False


def _alike_in_ties(plan: Plan) -> dict[str, set[str]]:
    """By stage id, the columns in which all its results of one SEQ agree."""
    alike: dict[str, set[str]] = {}
    for stage in plan.stages:
        given = _alike_in_causes(stage, alike)
        if isinstance(stage, Source):
            given = set(stage.schema.names)
        elif isinstance(stage, Select):
            given = {column.name for column in stage.columns if column.expr.columns() <= given}
        elif isinstance(stage, Lookup):
            if stage.key and set(stage.key) <= set(stage.on) <= given:
                given = given | set(stage.found)
        elif not isinstance(stage, Union | Throttle):
            given = given.intersection(stage.split_keys)
        alike[stage.id] = given
    return alike


def _alike_in_causes(stage: Stage, alike: dict[str, set[str]]) -> set[str]:
    """The same for the events whose SEQ its results bear. Two streams may use the same numbers."""
    if isinstance(stage, Union) or _has_one_cause(stage):
        return set.intersection(*(alike[source.id] for source in stage.inputs))
    if len(stage.inputs) == 1 or isinstance(stage, Lookup | ContextAggregate):
        return alike[stage.inputs[-1].id]
    return set()


def _has_one_cause(stage: Stage) -> bool:
    """Whether it is a sequence whose matches all bear the SEQ of the same step."""
    if not isinstance(stage, Situation):
        return False
    return stage.form is Form.SEQUENCE and not any(step.is_range for step in stage.steps)


def _alike_where_order_counts(plan: Plan) -> dict[str, set[str]]:
    """By stage id, the columns in which two results agree if their order matters. Absent if it never does."""
    compared: dict[str, set[str]] = {}
    for stage in reversed(plan.stages):
        columns = compared.get(stage.id)
        if isinstance(stage, Select) and columns is not None:
            kept = (column.expr for column in stage.columns if column.name in columns)
            columns = {expr.name for expr in kept if isinstance(expr, Column)}
        elif _reads_order(stage):
            columns = set(stage.split_keys) if columns is None else columns.intersection(stage.split_keys)
        if columns is not None:
            for source in stage.inputs:
                compared[source.id] = columns & compared.get(source.id, columns)
    return compared


def _reads_order(stage: Stage) -> bool:
    if isinstance(stage, Window) and isinstance(stage.shape, Counted):
        return True
    if isinstance(stage, Window | ContextAggregate | Lookup):
        aggregates = (named.expr for named in stage.aggregates)
        return not all(isinstance(each, Aggregate) and each.function in _ORDERLESS for each in aggregates)
    return not isinstance(stage, Source | Select | Union)
