"""The parts of a plan that a driver treats apart from the rest."""

from gridcep.model.events import QUALITY_EVENTS, VIOLATIONS
from gridcep.plan.agent import Agent
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, upstream


def is_built_in(source: Source) -> bool:
    """A program may also declare one of the two older ones, with the columns that it wants."""
    return source.built_in or source.name.casefold() in (VIOLATIONS.casefold(), QUALITY_EVENTS.casefold())


def stages_fed_by(plan: Plan, source: Source) -> set[str]:
    """The ids of the source and of all that is made from its events."""
    reached = {source.id}
    for stage in plan.stages:
        if any(sender.id in reached for sender in stage.inputs):
            reached.add(stage.id)
    return reached


def supervised_stages(plan: Plan) -> set[str]:
    """The ids of all that makes results which the quality controller reads or marks.

    A server finishes their work within each step, so that a replay of its journal decides the same.
    """
    supervised = (query.stage for query in plan.queries if query.marked or isinstance(query.stage, Agent))
    return {stage.id for stage in upstream(supervised)}
