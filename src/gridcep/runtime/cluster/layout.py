"""Which worker runs which unit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from gridcep.placement.deployment import Deployment, PlacedUnit
from gridcep.plan.graph import Plan

NOTHING = Deployment((), (), (), {}, "feasible", 0.0, 0.0)


@dataclass(frozen=True)
class Layout:
    deployment: Deployment
    # For each node of the deployment, the worker that stands for it.
    workers: dict[str, str]
    # The stages whose units are replicas: each gets the events of some keys only.
    keyed: tuple[str, ...] = ()
    # Queries for which there is no room.
    suspended: tuple[str, ...] = ()
    # For the keyed stages that are divided by only some of their keys, the places of those among all.
    divided_by: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # By lasting name, if some producers are small devices and so in none of the deployment's routings.
    homes: dict[str, tuple[int, ...]] | None = None

    def running(self, plan: Plan) -> Plan:
        return replace(plan, queries=tuple(q for q in plan.queries if q.name not in self.suspended))

    @cached_property
    def wired(self) -> Deployment:
        """With workers for nodes, and with the units under the names by which their state is kept."""
        deployment = self.deployment

        def lasting(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(lasting_name(deployment.by_name[name]) for name in names)

        units = tuple(
            replace(u, name=lasting_name(u), node=self.workers[u.node], inputs=tuple(map(lasting, u.inputs)))
            for u in deployment.units
        )
        routings = tuple(replace(routing, units=lasting(routing.units)) for routing in deployment.routings)
        outputs = {query: lasting(names) for query, names in deployment.outputs.items()}
        return replace(deployment, units=units, routings=routings, consumers=(), outputs=outputs)

    @cached_property
    def entries(self) -> Mapping[str, str]:
        """For each stream and table, the worker at which its events enter: that of its first producer."""
        return {routing.stream: self.wired.by_name[routing.units[0]].node for routing in self.wired.routings}

    def moved(self, nodes: Mapping[str, str]) -> "Layout":
        """With these units, by name, on other nodes."""
        units = tuple(replace(unit, node=nodes.get(unit.name, unit.node)) for unit in self.deployment.units)
        return replace(self, deployment=replace(self.deployment, units=units))

    def inherits_from(self, earlier: "Layout") -> bool:
        """Whether the stages that both have are divided alike. State can move, but not be divided anew."""
        before, after = earlier._shapes(), self._shapes()
        return all(before[stage] == after[stage] for stage in before.keys() & after.keys())

    def _shapes(self) -> dict[str, list[object]]:
        shapes: dict[str, list[object]] = {}
        for unit in self.deployment.units:
            shape = unit.producers, [len(port) for port in unit.inputs], unit.stage in self.keyed
            shapes.setdefault(unit.stage, []).append(shape)
        return shapes


def lasting_name(unit: PlacedUnit) -> str:
    """A unit's readable name can change when another query comes or goes. This one cannot."""
    return "@".join([unit.stage, *unit.producers[:1]])
