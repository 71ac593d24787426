"""Which stages of a plan an input bears on."""

from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan


def stages_fed_by(plan: Plan, source: Source) -> set[str]:
    """The ids of the source and of all that is made from its events."""
    reached = {source.id}
    for stage in plan.stages:
        if any(sender.id in reached for sender in stage.inputs):
            reached.add(stage.id)
    return reached


def stages_on_tables(plan: Plan) -> set[str]:
    """The ids of the stages that no stream reaches."""
    found: set[str] = set()
    for stage in plan.stages:
        if stage.is_table if isinstance(stage, Source) else all(s.id in found for s in stage.inputs):
            found.add(stage.id)
    return found
