"""What becomes of each unit's state when all nodes go on with other rules. Each works out the same."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

import msgspec

from gridcep.model.errors import ProgramError
from gridcep.placement.deployment import Deployment
from gridcep.plan.basic import Select, Source, Union
from gridcep.plan.graph import stages_on_tables, upstream
from gridcep.plan.stage import Stage
from gridcep.runtime.device.region import Region
from gridcep.runtime.reach import stages_fed_by
from gridcep.state.manifest import Manifest
from gridcep.state.transfer import Transfer


class Handover:
    """Refuses a change that would move or divide state. `changed` are the tables that have other rows."""

    def __init__(self, old: Region, new: Region, changed: Collection[str]) -> None:
        self._replaced = {source.id for source in old.plan.sources if source.name.casefold() in changed}
        # The old stages that start afresh, while what follows them goes on.
        self._restarted: set[str] = set()
        transfer = Transfer(self.manifest(old), new.plan, new.manifest)
        self.changes = transfer.changes()
        # The tables that are loaded again, since a unit or a consumer has not had their rows.
        self.tables: dict[str, Source] = {}
        plan, on_tables = new.plan, stages_on_tables(new.plan)
        wanted = [
            s for stage in plan.stages if stage.id not in transfer.origins for s in (stage, *stage.inputs)
        ]
        wanted += [plan.query(name).stage for name in self.changes.added]
        while tables := _tables(s for s in wanted if s.id in on_tables).items() - self.tables.items():
            self.tables |= dict(tables)
            fed = on_tables & {label for _, table in tables for label in stages_fed_by(plan, table)}
            wanted = [stage for stage in plan.stages if stage.id in fed]
            self._restarted |= {transfer.origins[label] for label in fed & transfer.origins.keys()}
        # A query on tables alone then gives its rows again.
        again = [
            n for n in self.changes.kept if transfer.origins.get(plan.query(n).stage.id) in self._restarted
        ]
        kept = tuple(name for name in self.changes.kept if name not in again)
        self.changes = replace(self.changes, kept=kept, reset=(*self.changes.reset, *again))
        before, after = _shapes(old.deployment), _shapes(new.deployment)
        for stage in plan.stages:
            origin = transfer.origins.get(stage.id)
            if origin is None or origin in self._restarted:
                continue
            if isinstance(stage, Source):
                _check_routing(stage.name, old.deployment, new.deployment)
            if before[origin] != after[stage.id]:
                if not isinstance(stage, Select | Union):
                    name = next(unit.name for unit in new.deployment.units if unit.stage == stage.id)
                    raise ProgramError(
                        f"{name} would have to move or divide its state. Place the application with "
                        "--previous STATE/versions/running.json, or start every node with a new --state."
                    )
                self._restarted.add(origin)

    def manifest(self, old: Region) -> Manifest:
        """Describes the saved state so that a `Transfer` finds only what may go on."""
        stages = dict(old.manifest.stages)
        for label in self._restarted:
            stages[label] = msgspec.structs.replace(stages[label], version=0)
        for label in self._replaced:
            stages[label] = msgspec.structs.replace(stages[label], signature="")
        return Manifest(stages, old.manifest.queries)


def _tables(stages: Iterable[Stage]) -> dict[str, Source]:
    return {stage.name.casefold(): stage for stage in upstream(stages) if isinstance(stage, Source)}


def _shapes(deployment: Deployment) -> dict[str, set[object]]:
    """By stage, where its units are, and whose events come on their input channels."""
    shapes: dict[str, set[object]] = defaultdict(set)
    placed = deployment.by_name
    for unit in deployment.units:
        in_channels = (
            tuple(placed[name].producers * (len(port) > 1) for name in port) for port in unit.inputs
        )
        shapes[unit.stage].add((unit.node, unit.producers, *sorted(in_channels)))
    return shapes


def _check_routing(stream: str, old: Deployment, new: Deployment) -> None:
    before, after = old.routing(stream), new.routing(stream)
    is_same = (before.producers, before.key) == (after.producers, after.key)
    if not (is_same and before.assign.items() <= after.assign.items()):
        raise ProgramError(
            f"This placement divides {stream} among its producers in another way. "
            "For that, start every node with a new --state."
        )
