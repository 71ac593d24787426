"""Divides the workers among the strata anew, by the work that each unit was measured to do."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.strata import strata_of, stratify

# A change that takes less than this share off the busiest worker is not worth its pause.
_LEAST_GAIN = 0.15


def resized(plan: Plan, workers: Sequence[str], layout: Layout, busy: Mapping[str, float]) -> Layout | None:
    """`busy` has the seconds of each unit, by name. What runs beside the input does not count."""
    leaders = {stage: stage for stage in strata_of(plan)}
    for stage in plan.stages:
        # One without state follows the stage that feeds it.
        if stage.id not in leaders and stage.inputs and stage.inputs[0].id in leaders:
            leaders[stage.id] = leaders[stage.inputs[0].id]
    loads, before, after = (defaultdict[str, float](float) for _ in range(3))
    for unit in (unit for unit in layout.deployment.units if unit.stage in leaders):
        loads[leaders[unit.stage]] += busy.get(unit.name, 0.0)
        before[layout.workers[unit.node]] += busy.get(unit.name, 0.0)
    sized = stratify(plan, workers, loads)
    for unit in (unit for unit in sized.deployment.units if unit.stage in loads):
        after[unit.node] += loads[unit.stage] / len(sized.by_stage[unit.stage])
    is_better = max(after.values(), default=0) < (1 - _LEAST_GAIN) * max(before.values(), default=0)
    return sized if is_better else None
