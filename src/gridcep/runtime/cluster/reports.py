"""What a deployment tells its operator."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gridcep.runtime.cluster.layout import Layout, lasting_name

_log = logging.getLogger(__name__)
_SHOWN = 6


def report_change(before: Layout | None, after: Layout) -> None:
    if before is None:
        return
    was = {unit.name: unit.node for unit in before.wired.units}
    now = {unit: after.workers[unit.node] for unit in after.deployment.units}
    moves = [f"{unit.name} to {at}" for unit, at in now.items() if was.get(lasting_name(unit), at) != at]
    if moves:
        more = f" and {len(moves) - _SHOWN} more" if len(moves) > _SHOWN else ""
        _log.warning("Moved with their state: %s%s.", ", ".join(moves[:_SHOWN]), more)
    if suspended := [name for name in after.suspended if name not in before.suspended]:
        _log.error("The remaining nodes cannot hold everything. Suspended: %s.", ", ".join(suspended))
    if resumed := [name for name in before.suspended if name in after.deployment.outputs]:
        _log.warning("Running again, with empty state: %s.", ", ".join(resumed))


def describe_layout(layout: Layout) -> str:
    units = layout.deployment.units
    replicas = Counter(unit.name.rpartition("#")[0] for unit in units if unit.stage in layout.keyed)
    split = "".join(f", {name} in {count} replicas" for name, count in replicas.most_common(_SHOWN))
    return f"Units: {len(units)}, on {', '.join(sorted({layout.workers[u.node] for u in units}))}{split}."


def describe_hot_key(hot: Mapping[str, Any]) -> str:
    return (
        f"{hot['unit']} has a hot key: about {hot['share']:.0%} of its events have "
        f"{hot['key'][:100] or 'one context instance'}, so its {hot['replicas']} replicas can be at most "
        f"{1 / hot['share']:.1f} times as fast as one."
    )
