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
from gridcep.placement.pins import match_pins
from gridcep.plan.graph import Plan
from gridcep.plan.ties import divisible_stages
from gridcep.runtime.cluster.layout import NOTHING, Layout, Misfit
from gridcep.runtime.cluster.origins import origins_in
from gridcep.runtime.cluster.sizing import resized
from gridcep.runtime.cluster.strata import strata_of, stratify

# The workers that are alive, each with the nodes that it stands for.
Workers: TypeAlias = Mapping[str, tuple[str, ...]]


class Placer(Protocol):
    nodes: Sequence[str]

    def entry(self, stream: str, workers: Workers) -> str:
        """The worker at which a stream's events arise."""

    def place(self, plan: Plan, workers: Workers, previous: Layout | None = None) -> Layout:
        """Divided as `previous` is, or else it raises Misfit. Only with one may it suspend queries."""

    def redivide(self, plan: Plan, workers: Workers, layout: Layout) -> Layout:
        """With other replicas if these do not suit the rules or the nodes; or `layout` itself."""
        return layout

    def relieve(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        """Takes work from the busiest worker, given the recent seconds of each unit; or changes nothing."""
        return layout

    def resize(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        """Fits the workers of each stratum to the seconds of each unit; or changes nothing."""
        return layout


class StrataPlacer(Placer):
    def __init__(self, nodes: Sequence[str]) -> None:
        self.nodes = nodes
        # By stage id, if they were measured.
        self.loads: Mapping[str, float] = {}
        # By stream, in a run over files.
        self.readers: Mapping[str, Sequence[str]] = {}

    def entry(self, stream: str, workers: Workers) -> str:
        return next((name for name in self.nodes if name in workers), min(workers))

    def place(self, plan: Plan, workers: Workers, previous: Layout | None = None) -> Layout:
        if previous is None:
            return self._stratified(plan, workers, {})
        layout = self._stratified(plan, workers, _nodes_by_stage(previous))
        new = {stage: places for stage, places in layout.divided_by.items() if stage not in previous.by_stage}
        divided_by = {s: places for s, places in previous.divided_by.items() if s in layout.keyed} | new
        layout = replace(
            layout, divided_by=divided_by, sized_for=previous.sized_for or len(previous.workers or self.nodes)
        )
        if layout.divides_anew(previous):
            raise Misfit
        return layout

    def redivide(self, plan: Plan, workers: Workers, layout: Layout) -> Layout:
        nodes, may_split, strata = _nodes_by_stage(layout), divisible_stages(plan), strata_of(plan)
        # In a run over files the source units go with the portions.
        kept = {source.id: nodes[source.id] for source in plan.sources if self.readers and source.id in nodes}
        used = {unit.node for unit in layout.deployment.units if unit.stage not in kept}
        if is_sized := layout.sized_for == len(self.nodes) and used.issubset(self.nodes):
            kept |= {s: own for s, own in nodes.items() if s in strata and (s in may_split or len(own) == 1)}
        wanted = self._stratified(plan, workers, kept)
        return layout if is_sized and not wanted.divides_anew(layout) else wanted

    def relieve(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        if (better := self.resize(plan, workers, layout, busy)) is not layout:
            return better
        loads = _loads(layout, workers, busy)
        busiest, idlest = max(loads, key=loads.__getitem__), min(loads, key=loads.__getitem__)
        gap = loads[busiest] - loads[idlest]
        movable = [u.name for u in layout.deployment.units if u.inputs and layout.workers[u.node] == busiest]
        best = min(movable, key=lambda name: abs(gap - 2 * busy.get(name, 0.0)), default=None)
        # A move that narrows the gap by little is not worth its pause.
        if best is None or abs(gap - 2 * busy.get(best, 0.0)) >= 0.8 * gap:
            return layout
        return layout.moved({best: idlest})

    def resize(self, plan: Plan, workers: Workers, layout: Layout, busy: Mapping[str, float]) -> Layout:
        sized = resized(plan, [name for name in self.nodes if name in workers], layout, busy)
        return layout if sized is None else replace(sized, sized_for=len(self.nodes))

    def _stratified(self, plan: Plan, workers: Workers, kept: Mapping[str, Sequence[str]]) -> Layout:
        """The least burdened workers stand in for those that are lost."""
        layout = stratify(plan, self.nodes, self.loads, kept, self.readers)
        burden = Counter(unit.node for unit in layout.deployment.units)
        stand_ins = {name: name for name in workers}
        for absent in sorted(burden.keys() - workers.keys()):
            stand_ins[absent] = min(workers, key=burden.__getitem__)
            burden[stand_ins[absent]] += burden[absent]
        return replace(layout, workers=stand_ins)


class TopologyPlacer(Placer):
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
        if previous is not None and self._is_foreign(plan, previous):
            raise Misfit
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

    def _is_foreign(self, plan: Plan, layout: Layout) -> bool:
        """Whether it was made without a topology, or for other producers."""
        pinned = match_pins(plan, _narrowed(self.topology, plan)).producers
        for routing in layout.deployment.routings:
            first = layout.deployment.by_name[routing.units[0]]
            if (wanted := pinned.get(first.stage)) and not (
                first.producers and routing.producers == wanted.nodes
            ):
                return True
        return False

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
        if previous is not None and layout.divides_anew(previous):
            raise Misfit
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


def _nodes_by_stage(layout: Layout) -> dict[str, list[str]]:
    return {stage: [unit.node for unit in units] for stage, units in layout.by_stage.items()}


def _loads(layout: Layout, workers: Workers, busy: Mapping[str, float]) -> dict[str, float]:
    loads = dict.fromkeys(workers, 0.0)
    for unit in layout.deployment.units:
        loads[layout.workers[unit.node]] += busy.get(unit.name, 0.0)
    return loads
