"""Extends a placement to edited rules, with no search: every node must come to the same result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gridcep.model.errors import ProgramError
from gridcep.model.topology import Producers
from gridcep.placement.copies import splittable
from gridcep.placement.demands import stage_labels
from gridcep.placement.deployment import Deployment, Endpoint, PlacedUnit, Routing
from gridcep.placement.fitting import transfer_from
from gridcep.plan.basic import Select, Source
from gridcep.plan.graph import Plan, upstream
from gridcep.plan.stage import Stage


def extended(deployment: Deployment, plan: Plan) -> Deployment:
    """An operator runs where it did, or where its namesake did.

    A new filter runs beside its input, and any other new operator at its query's consumer. New tables and
    queries go to the first consumer's node.
    """
    extension = _Extension(deployment, plan)
    for stage in plan.stages:
        extension.add(stage)
    units = extension.units
    outputs = {query.name: tuple(unit.name for unit in units[query.stage.id]) for query in plan.queries}
    routings = (
        replace(extension.routings[s.id], stream=s.name, units=tuple(unit.name for unit in units[s.id]))
        for s in plan.sources
    )
    consumers = (Endpoint(q, node, outputs[q], 0.0) for q, own in extension.consumers.items() for node in own)
    return replace(
        deployment,
        units=tuple(unit for own in units.values() for unit in own),
        routings=tuple(routings),
        consumers=tuple(consumers),
        outputs=outputs,
        manifest=extension.transfer.new,
    )


class _Extension:
    def __init__(self, deployment: Deployment, plan: Plan) -> None:
        self.transfer = transfer_from(deployment, plan)
        self.units: dict[str, list[PlacedUnit]] = {}
        self._deployment, self._plan, self._labels = deployment, plan, stage_labels(plan)
        self._home = (deployment.consumers or deployment.units)[0].node
        self._saved: dict[str, list[PlacedUnit]] = defaultdict(list)
        for unit in deployment.units:
            self._saved[unit.stage].append(unit)
        entries = self.transfer.old.stages.items()
        self._namesakes = {(entry.role, name): label for label, entry in entries for name in entry.names}
        self.consumers = self._consumers()
        self.routings = {source.id: self._routing(source) for source in plan.sources}
        producers = {
            label: Producers(own.stream, own.producers, key=own.key, assign=own.assign)
            for label, own in self.routings.items()
        }
        self._splittable = splittable(plan, producers, keyed={stage.id for stage in plan.stages})

    def add(self, stage: Stage) -> None:
        senders = [self.units[source.id] for source in stage.inputs]
        units = self._readers(stage) if isinstance(stage, Source) else self._as_before(stage, senders)
        if not units and isinstance(stage, Select):
            units = [_new_unit(each.node, each.producers, [[each]]) for each in senders[0]]
        elif not units:
            owner = next(query for query, own in self._plan.own_stages.items() if stage in own)
            units = [_new_unit(self.consumers.get(owner, [self._home])[0], (), senders)]
        label, is_divided = self._labels[stage.id], len(units) > 1
        self.units[stage.id] = [
            replace(unit, stage=stage.id, name=f"{label}@{unit.producers[0]}" if is_divided else label)
            for unit in units
        ]

    def _consumers(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for end in self._deployment.consumers:
            if (name := self.transfer.query(end.query)) is not None:
                found[name].append(end.node)
        read = {source.id for stage in self._plan.stages for source in stage.inputs}
        for query in self._plan.queries:
            if query.stage.id not in read or query.qos.latency_ms is not None:
                found.setdefault(query.name, [self._home])
        return dict(found)

    def _routing(self, source: Source) -> Routing:
        for routing in self._deployment.routings:
            is_sound = routing.key is None or routing.key in source.schema.names
            if routing.stream.casefold() == source.name.casefold() and is_sound:
                return routing
        is_read = source.id in {stage.id for stage in upstream(query.stage for query in self._plan.queries)}
        if is_read and not (source.is_table or source.built_in):
            raise ProgramError(
                f"The placement does not say where {source.name} arises. Place the application again.",
                source.place,
            )
        return Routing(source.name, (self._home,), ())

    def _readers(self, source: Source) -> list[PlacedUnit]:
        saved = [self._deployment.by_name[name] for name in self.routings[source.id].units]
        return saved or [_new_unit(self._home, (self._home,), [])]

    def _as_before(self, stage: Stage, senders: Sequence[Sequence[PlacedUnit]]) -> list[PlacedUnit]:
        """Nothing if it is new, or may not be divided as it was."""
        entry = self.transfer.new.stages[stage.id]
        namesakes = (self._namesakes.get((entry.role, name)) for name in entry.names)
        label = self.transfer.forerunners.get(stage.id) or next(filter(None, namesakes), "")
        if isinstance(stage, Select) and stage.id not in self.transfer.forerunners:
            label = self._replaced_filter(stage)
        saved = self._saved.get(label, [])
        if len(saved) == 1:
            return [replace(saved[0], inputs=_names(senders))]
        shares = [
            [[each for each in port if set(each.producers) <= set(unit.producers)] for port in senders]
            for unit in saved
        ]
        are_apart = sum(len(port) for share in shares for port in share) == sum(map(len, senders))
        if stage.id not in self._splittable or not are_apart or not all(map(all, shares)):
            return []
        return [replace(unit, inputs=_names(share)) for unit, share in zip(saved, shares, strict=True)]

    def _replaced_filter(self, stage: Select) -> str:
        """An operator that keeps its state must keep its number of senders."""
        old, new = self.transfer.old.stages, self.transfer.new.stages
        for label, origin in self.transfer.origins.items():
            if stage.id in new[label].inputs:
                port = self.transfer.migration(label).ports[new[label].inputs.index(stage.id)]
                if old[sender := old[origin].inputs[port]].role == stage.kind:
                    return sender
        return ""


def _new_unit(node: str, producers: tuple[str, ...], senders: Sequence[Sequence[PlacedUnit]]) -> PlacedUnit:
    return PlacedUnit("", "", node, _names(senders), 0, None, 0.0, 0.0, producers)


def _names(senders: Sequence[Sequence[PlacedUnit]]) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(unit.name for unit in port) for port in senders)
