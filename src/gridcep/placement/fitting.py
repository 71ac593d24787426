"""Fits a saved placement to a plan whose stages may have other labels, and other filters between them."""

from collections import defaultdict
from dataclasses import replace

from gridcep.compat.formats import released_manifest
from gridcep.compat.ids import released_ids
from gridcep.model.errors import ProgramError
from gridcep.placement.demands import stage_labels
from gridcep.placement.deployment import Deployment, PlacedUnit
from gridcep.plan.basic import Select
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage
from gridcep.state.transfer import Transfer

_MISFIT = "The saved placement is of another application, or version of it. Place it again."


def transfer_from(deployment: Deployment, plan: Plan) -> Transfer:
    if deployment.manifest is not None:
        return Transfer(deployment.manifest, plan)
    queries = {
        name: deployment.by_name[units[0]].stage for name, units in deployment.outputs.items() if units
    }
    return Transfer(released_manifest(plan, {unit.stage for unit in deployment.units}, queries), plan)


def relabelled(deployment: Deployment, transfer: Transfer) -> Deployment:
    """For a new placement to start from: each unit has the label of the stage that takes it over."""
    units = []
    for unit in deployment.units:
        if not (heirs := transfer.successors.get(unit.stage, ())):
            units.append(replace(unit, stage=f"gone-{unit.stage}"))
        for number, label in enumerate(heirs):
            ports = map(transfer.old.stages[unit.stage].ports.index, transfer.new.stages[label].ports)
            inputs = tuple(unit.inputs[port] for port in ports if port < len(unit.inputs))
            units.append(replace(unit, name=unit.name + "'" * number, stage=label, inputs=inputs))
    return replace(deployment, units=tuple(units), manifest=None)


def fitted(deployment: Deployment, plan: Plan) -> Deployment:
    """Refuses one that was made for another application. A filter that it lacks runs beside its input."""
    saved = {unit.stage for unit in deployment.units}
    if deployment.manifest is None and saved != set(map(released_ids(plan).get, (s.id for s in plan.stages))):
        raise ProgramError(_MISFIT)
    transfer = transfer_from(deployment, plan)
    stages = transfer.old.stages
    if any(
        label not in stages or (stages[label].role != "select" and not transfer.names(label))
        for label in saved
    ):
        raise ProgramError(_MISFIT)
    if missing := [query.name for query in plan.queries if query.name not in deployment.outputs]:
        raise ProgramError(f"The saved placement has no query {missing[0]}. Place it again.")
    if len(plan.queries) < len(deployment.outputs):
        raise ProgramError(_MISFIT)
    if transfer.is_identity and saved == stages.keys():
        return replace(deployment, manifest=transfer.new)
    fitter = _Fitter(deployment, transfer, plan)
    for stage in plan.stages:
        fitter.add(stage)
    outputs = {
        query.name: tuple(unit.name for unit in fitter.units[query.stage.id]) for query in plan.queries
    }
    added = [unit for units in fitter.units.values() for unit in units]
    consumers = tuple(replace(end, units=outputs[end.query]) for end in deployment.consumers)
    return replace(
        deployment, units=tuple(added), consumers=consumers, outputs=outputs, manifest=transfer.new
    )


class _Fitter:
    def __init__(self, deployment: Deployment, transfer: Transfer, plan: Plan) -> None:
        self._transfer, self._labels = transfer, stage_labels(plan)
        self._untaken: dict[str, list[PlacedUnit]] = defaultdict(list)
        # For each unit, saved or new, the nearest units at or before it that are more than a filter.
        self._roots: dict[str, set[str]] = {}
        for unit in deployment.units:
            self._untaken[unit.stage].append(unit)
            is_filter = transfer.old.stages[unit.stage].role == "select"
            self._roots[unit.name] = self._roots_of(unit.inputs[0]) if is_filter else {unit.name}
        self.units: dict[str, list[PlacedUnit]] = {}

    def add(self, stage: Stage) -> None:
        if saved := self._untaken.pop(self._transfer.origins.get(stage.id, ""), None):
            self.units[stage.id] = [self._rewired(unit, stage) for unit in saved]
        elif isinstance(stage, Select):
            self.units[stage.id] = [self._beside(sender, stage) for sender in self.units[stage.inputs[0].id]]
        else:
            raise ProgramError(_MISFIT)

    def _roots_of(self, names: tuple[str, ...]) -> set[str]:
        return {root for name in names for root in self._roots.get(name, ())}

    def _rewired(self, unit: PlacedUnit, stage: Stage) -> PlacedUnit:
        if len(unit.inputs) != len(stage.inputs):
            raise ProgramError(_MISFIT)
        inputs = []
        for source, port in zip(stage.inputs, self._transfer.migration(stage.id).ports, strict=True):
            wanted = self._roots_of(unit.inputs[port])
            senders = tuple(each.name for each in self.units[source.id] if self._roots[each.name] <= wanted)
            if self._roots_of(senders) != wanted:
                raise ProgramError(_MISFIT)
            inputs.append(unit.inputs[port] if set(senders) == set(unit.inputs[port]) else senders)
        return replace(unit, stage=stage.id, inputs=tuple(inputs))

    def _beside(self, sender: PlacedUnit, stage: Stage) -> PlacedUnit:
        name = "@".join([self._labels[stage.id], *sender.producers[:1]])
        while name in self._roots:
            name += "'"
        self._roots[name] = self._roots[sender.name]
        return PlacedUnit(name, stage.id, sender.node, ((sender.name,),), 0, None, 0.0, 0.0, sender.producers)
