"""Divides the workers among the strata anew, by the work that each unit was measured to do."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.strata import pools_of, size_strata, strata_of

# A move that takes less than this share off the busiest worker is not worth its pause.
_LEAST_GAIN = 0.15


def resized(plan: Plan, workers: Sequence[str], layout: Layout, busy: Mapping[str, float]) -> Layout:
    """`busy` has the seconds of each unit, by name. What runs beside the input stays there."""
    strata, placed = strata_of(plan), layout.deployment.by_name
    # A unit without state follows the one that feeds it.
    leaders: dict[str, str] = {}
    for unit in layout.deployment.units:
        if unit.stage in strata:
            leaders[unit.name] = unit.name
        elif unit.inputs and (sender := unit.inputs[0][0]) in leaders:
            leaders[unit.name] = leaders[sender]
    work = dict.fromkeys(leaders.values(), 0.0)
    loads = dict.fromkeys(strata, 0.0)
    for name, leader in leaders.items():
        work[leader] += busy[name]
        loads[placed[leader].stage] += busy[name]
    pools = pools_of(size_strata(plan, loads, len(workers) - 1), workers)
    before, after = dict.fromkeys(layout.workers.values(), 0.0), dict.fromkeys(workers, 0.0)
    counts: Counter[str] = Counter()
    homes = {}
    for leader in sorted(work, key=work.__getitem__, reverse=True):
        unit = placed[leader]
        homes[leader] = home = min(pools[strata[unit.stage]], key=lambda at: (after[at], counts[at]))
        before[layout.workers[unit.node]] += work[leader]
        after[home] += work[leader]
        counts[home] += 1
    if max(after.values()) >= (1 - _LEAST_GAIN) * max(before.values()):
        return layout
    return layout.moved({name: homes[leader] for name, leader in leaders.items()})
