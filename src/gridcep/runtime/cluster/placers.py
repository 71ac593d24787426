"""Decides the layout: at the start, when workers come or go, and when one of them is overloaded."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeAlias

from gridcep.model.errors import RequirementError
from gridcep.model.topology import Topology
from gridcep.placement.application import place_application
from gridcep.placement.demands import stage_labels
from gridcep.placement.network import Network
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.layout import NOTHING, Layout
from gridcep.runtime.cluster.origins import origins_in
from gridcep.runtime.cluster.sizing import resized
from gridcep.runtime.cluster.strata import stratify

# The workers that are alive, each with the nodes that it stands for.
Workers: TypeAlias = Mapping[str, tuple[str, ...]]


class Placer(Protocol):
    @property
    def nodes(self) -> Sequence[str]: ...

    def entry(self, stream: str, workers: Workers) -> str:
        """The worker at which a stream's events arise."""

    def place(self, plan: Plan, workers: Workers, previous: Layout | None = None) -> Layout:
        """The result inherits from `previous`. Only then may it suspend queries instead of refusing."""

    def relieve(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        """Takes work from the busiest worker, given the recent seconds of each unit; or changes nothing."""

    def resize(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        """Fits the workers of each stratum to the seconds of each unit; or changes nothing."""


class StrataPlacer:
    def __init__(self, nodes: Sequence[str]) -> None:
        self.nodes = nodes
        # By stage id, if they were measured.
        self.loads: Mapping[str, float] = {}
        # By stream, in a run over files.
        self.readers: Mapping[str, Sequence[str]] = {}

    def entry(self, stream: str, workers: Workers) -> str:
        return next((name for name in self.nodes if name in workers), min(workers))

    def place(self, plan: Plan, workers: Workers, previous: Layout | None = None) -> Layout:
        layout = stratify(plan, self.nodes, self.loads, previous, self.readers)
        burden = Counter(unit.node for unit in layout.deployment.units)
        stand_ins = {name: name for name in workers}
        for absent in sorted(burden.keys() - workers.keys()):
            stand_ins[absent] = min(workers, key=burden.__getitem__)
            burden[stand_ins[absent]] += burden[absent]
        return replace(layout, workers=stand_ins)

    def relieve(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        if (better := self.resize(plan, workers, layout, busy)) is not layout:
            return better
        loads = _loads(layout, workers, busy)
        busiest, idlest = max(loads, key=loads.__getitem__), min(loads, key=loads.__getitem__)
        gap = loads[busiest] - loads[idlest]
        movable = [u.name for u in layout.deployment.units if u.inputs and layout.workers[u.node] == busiest]
        best = min(movable, key=lambda name: abs(gap - 2 * busy[name]), default=None)
        # A move that narrows the gap by little is not worth its pause.
        if best is None or abs(gap - 2 * busy[best]) >= 0.8 * gap:
            return layout
        return layout.moved({best: idlest})

    def resize(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        return resized(plan, [name for name in self.nodes if name in workers], layout, busy)


class TopologyPlacer:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.nodes = [node.name for node in topology.nodes]
        # Queries that need a consumer even if the topology names none.
        self.wanted: Collection[str] = ()

    def entry(self, stream: str, workers: Workers) -> str:
        topology, owners = self.topology, owners_of(workers)
        node = origins_in(topology, stream)[0]
        if node not in owners:
            network = Network(topology)
            alive = network.without([name for name in self.nodes if name not in owners])
            node = network.names[network.nearest(network.index[node], alive)]
        return owners[node]

    def place(self, plan: Plan, workers: Workers, previous: Layout | None = None) -> Layout:
        owners = owners_of(workers)
        if not plan.queries:
            return Layout(NOTHING, owners)
        absent = [name for name in self.nodes if name not in owners]
        refusal = None
        for attempt in _compromises(plan) if previous and (absent or previous.suspended) else [plan]:
            try:
                layout = self._solve(attempt, owners, previous, absent)
            except RequirementError as error:
                refusal = error
            else:
                running = {query.name for query in attempt.queries}
                return replace(layout, suspended=tuple(q.name for q in plan.queries if q.name not in running))
        assert refusal is not None
        raise refusal

    def relieve(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        """Sources stay with their producers. All else leaves the worker, if the requirements allow it."""
        owners, loads = owners_of(workers), _loads(layout, workers, busy)
        shunned = workers[max(loads, key=loads.__getitem__)]
        absent = [name for name in self.nodes if name not in owners or name in shunned]
        if len(absent) == len(self.nodes):
            return layout
        try:
            relieved = self._solve(layout.running(plan), owners, layout, absent)
        except RequirementError:
            return layout
        relieved = relieved.moved({u.name: u.node for u in layout.deployment.units if not u.inputs})
        return replace(relieved, suspended=layout.suspended)

    def resize(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        """The topology decides, and not the strata."""
        return layout

    def _solve(
        self, plan: Plan, owners: dict[str, str], previous: Layout | None, absent: Collection[str]
    ) -> Layout:
        deployment = place_application(
            plan,
            self.topology if previous is None else _narrowed(self.topology, plan),
            previous=previous.deployment if previous and previous.deployment.units else None,
            without_nodes=absent,
            wanted=[query.name for query in plan.queries if query.name in self.wanted],
        )
        # A checkpoint has a manifest of its own.
        layout = Layout(replace(deployment, manifest=None), owners)
        if previous is not None and not layout.inherits_from(previous):
            raise RequirementError(
                "The units do not fit the topology as their saved state divides them. "
                "Bring back the nodes and producers that it was made with, or use a new --state."
            )
        return layout


def _compromises(plan: Plan) -> Iterator[Plan]:
    """A late answer is better than none, so bounds on latency and bandwidth go before any query does."""
    yield plan
    queries = [replace(q, qos=replace(q.qos, latency_ms=None, bandwidth_bps=None)) for q in plan.queries]
    # Readers go before what they read, which they have made at least as urgent as themselves.
    by_urgency = sorted(queries, key=lambda query: (plan.priorities[query.stage.id], query.stratum))
    count = len(queries)
    while count:
        kept = {query.name for query in by_urgency[:count]}
        yield replace(plan, queries=tuple(query for query in queries if query.name in kept))
        count -= 1 + count // 10


def _narrowed(topology: Topology, plan: Plan) -> Topology:
    """Without what it says of queries and tables that are suspended or were removed."""
    names = [*stage_labels(plan).values(), *(query.name for query in plan.queries)]
    known = {name.casefold() for name in names}
    return replace(
        topology,
        producers=tuple(each for each in topology.producers if each.stream.casefold() in known),
        consumers=tuple(pin for pin in topology.consumers if pin.name.casefold() in known),
        tables=tuple(pin for pin in topology.tables if pin.name.casefold() in known),
        demands=tuple(demand for demand in topology.demands if demand.name.casefold() in known),
    )


def owners_of(workers: Workers) -> dict[str, str]:
    """For each node, the worker that stands for it."""
    return {node: worker for worker, nodes in workers.items() for node in nodes}


def _loads(layout: Layout, workers: Workers, busy: Mapping[str, float]) -> dict[str, float]:
    loads = dict.fromkeys(workers, 0.0)
    for unit in layout.deployment.units:
        loads[layout.workers[unit.node]] += busy[unit.name]
    return loads
