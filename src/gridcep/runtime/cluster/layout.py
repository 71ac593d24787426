"""Which worker runs which unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gridcep.model.errors import RequirementError
from gridcep.placement.deployment import Deployment, PlacedUnit
from gridcep.plan.graph import Plan

NOTHING = Deployment((), (), (), {}, "feasible", 0.0, 0.0)


class Misfit(RequirementError):
    """The saved state was divided among other producers, or by another kind of placement."""

    def __init__(self) -> None:
        super().__init__(
            "The units do not fit as their saved state divides them, and it cannot be divided anew now. "
            "Use the rules and the topology that it was made with, or a new --state."
        )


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
    # Without a topology, the number of workers for which the replicas were chosen.
    sized_for: int | None = None
    # Whether it only runs until it is at rest, to be divided anew.
    is_provisional: bool = False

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

    @cached_property
    def by_stage(self) -> Mapping[str, Sequence[PlacedUnit]]:
        units: dict[str, list[PlacedUnit]] = {}
        for unit in self.deployment.units:
            units.setdefault(unit.stage, []).append(unit)
        return units

    def moved(self, nodes: Mapping[str, str]) -> "Layout":
        """With these units, by name, on other nodes."""
        units = tuple(replace(unit, node=nodes.get(unit.name, unit.node)) for unit in self.deployment.units)
        return replace(self, deployment=replace(self.deployment, units=units))

    def is_wired_as(self, other: "Layout") -> bool:
        return (self.wired, self.keyed, self.divided_by) == (other.wired, other.keyed, other.divided_by)

    def divides_anew(self, earlier: "Layout") -> set[str]:
        """The stages of both whose state cannot simply move."""
        return {
            s for s in self.by_stage.keys() & earlier.by_stage.keys() if self._shape(s) != earlier._shape(s)
        }

    def _shape(self, stage: str) -> object:
        units = [(unit.producers, [len(port) for port in unit.inputs]) for unit in self.by_stage[stage]]
        return units, stage in self.keyed, self.divided_by.get(stage)


# To be placed after, where no state has to fit.
UNDIVIDED = Layout(NOTHING, {})


def lasting_name(unit: PlacedUnit) -> str:
    """A unit's readable name can change when another query comes or goes. This one cannot."""
    return "@".join([unit.stage, *unit.producers[:1]])
