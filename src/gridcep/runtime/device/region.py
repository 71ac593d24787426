"""What a placement gives to the nodes of one process: producers, consumers, and channels to other nodes."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from gridcep.model.errors import ProgramError
from gridcep.model.events import is_hidden
from gridcep.node.limits import limits_by_stage
from gridcep.placement.deployment import Deployment, PlacedUnit
from gridcep.plan.graph import Plan, Query
from gridcep.plan.stage import Stage
from gridcep.quality.policies import raw_streams
from gridcep.runtime.device.ingress import Ingress
from gridcep.state.manifest import Manifest


@dataclass(frozen=True)
class Flow:
    """All of a unit's output, on its way to a channel into another unit, or else to a query's consumer."""

    sender: str
    origin: str
    destination: str
    stage: Stage
    receiver: str | None = None
    in_channel: int = 0
    query: str = ""
    # Its sender is no unit but a quality controller, which has marked these results.
    is_marked: bool = False

    @property
    def out_channel(self) -> str:
        return (
            f"{self.query}@{self.destination}"
            if self.receiver is None
            else f"{self.receiver}/{self.in_channel}"
        )

    @property
    def name(self) -> str:
        return f"{self.sender} > {self.out_channel}"

    @property
    def way_back(self) -> tuple[str, str]:
        return self.destination, self.origin


class Region:
    """A device has one node. The driver of a Ray cluster speaks for all of the cluster's.

    The deployment must fit the plan. `controllers` are the nodes that control sensors.
    """

    def __init__(
        self, plan: Plan, deployment: Deployment, here: Collection[str], controllers: Sequence[str] = ()
    ) -> None:
        self.plan, self.deployment, self.controllers = plan, deployment, controllers
        self.manifest = deployment.manifest or Manifest.of(plan)
        self.here = sorted(set(here))
        self.units = [unit for unit in deployment.units if unit.node in here]
        between, self._results = self._between_units(), list(self._to_consumers())
        self._flows = flows = [*between, *self._results]
        self.outgoing = [flow for flow in flows if flow.origin in here and flow.destination not in here]
        self.incoming = [flow for flow in flows if flow.destination in here and flow.origin not in here]
        # From a unit here to any other unit. Each stands after those that lead to its sender.
        self.onward = [flow for flow in between if flow.origin in here]
        # Several consumers of a query that are all here share its outputs, so one stands for them.
        arriving = [
            f for f in self._results if f.destination in here and not (f.is_marked and f.origin in here)
        ]
        marking = {flow.query for flow in self._results if flow.is_marked and flow.origin in here}
        self.consumed = list({(flow.query, flow.sender): flow for flow in arriving}.values())
        # The queries whose results end here.
        self.delivered = {flow.query for flow in arriving if flow.query not in marking}
        self.delivered |= {query for query in marking if set(self.consumers(query)) & set(here)}
        # By the name of the stream or table, in lower case.
        self.sources: dict[str, Ingress] = {}
        for source in plan.sources:
            routing = deployment.routing(source.name)
            if own := [n for n, unit in enumerate(routing.units) if deployment.by_name[unit].node in here]:
                self.sources[source.name.casefold()] = Ingress(source, routing, own)

    def consumers(self, query: str) -> list[str]:
        """The nodes that get a query's results. Without a consumer they stay where they are made."""
        named = [end.node for end in self.deployment.consumers if end.query == query]
        return list(dict.fromkeys(named or (f.destination for f in self._results if f.query == query)))

    @cached_property
    def terms(self) -> list[object]:
        """All that the nodes must agree on. Costs, memory limits and the filters within a node may differ."""
        stages = self.manifest.stages
        units = [
            (unit.name, unit.node, entry.signature, entry.ports, entry.needs, list(map(len, unit.inputs)))
            for unit in self.deployment.units
            if (entry := stages[unit.stage]).role != "select"
        ]
        crossings = []
        for flow in self._flows:
            if flow.receiver is None or flow.origin != flow.destination:
                entry = stages[flow.stage.id]
                # A stream may gain columns that no rule reads.
                columns = [] if entry.role == "source" else list(entry.columns.items())
                crossings.append((flow.name, flow.origin, flow.destination, entry.events, columns))
        return [sorted(units), sorted(crossings), sorted(self.deployment.routings, key=lambda r: r.stream)]

    @cached_property
    def fingerprint(self) -> int:
        """A node can change alone between rules that agree in this."""
        limits = limits_by_stage(self.plan)
        lossy = sorted(unit.name for unit in self.deployment.units if limits[unit.stage].lossy)
        return digest([self.terms, lossy, sorted(self.controllers)])

    def with_agents(self, plan: Plan) -> "Region":
        """For a quality controller's plan. Its agents run beside their streams, unknown to other nodes."""
        agents = [q for q in plan.queries if is_hidden(q.name) and q.reads[0].casefold() in self.sources]
        if not agents:
            return self
        deployment, units = self.deployment, []
        for agent in agents:
            senders = tuple(self.sources[agent.reads[0].casefold()].units)
            node = deployment.by_name[senders[0]].node
            units.append(PlacedUnit(agent.name, agent.stage.id, node, (senders,), 0, None, 0.0, 0.0))
        outputs = deployment.outputs | {agent.name: (agent.name,) for agent in agents}
        deployment = replace(deployment, units=(*deployment.units, *units), outputs=outputs, manifest=None)
        plan = replace(plan, queries=tuple(query for query in plan.queries if query.name in outputs))
        return Region(plan, deployment, self.here, self.controllers)

    def _between_units(self) -> list[Flow]:
        flows, stages = [], {stage.id: stage for stage in self.plan.stages}
        for unit in self.deployment.units:
            senders = (self.deployment.by_name[name] for port in unit.inputs for name in port)
            flows += [
                Flow(sender.name, sender.node, unit.node, stages[sender.stage], unit.name, in_channel)
                for in_channel, sender in enumerate(senders)
            ]
        return flows

    def _to_consumers(self) -> Iterator[Flow]:
        """The results of a query with a policy go by way of the controller that marks them."""
        for query in self.plan.queries:
            nodes = list(dict.fromkeys(e.node for e in self.deployment.consumers if e.query == query.name))
            if query.marked:
                marker = self._controller_of(query)
                for node in (node for node in nodes if node != marker):
                    yield Flow(f"${marker}", marker, node, query.stage, query=query.name, is_marked=True)
                nodes = [marker]
            for name in self.deployment.outputs[query.name]:
                origin = self.deployment.by_name[name].node
                yield from (
                    Flow(name, origin, node, query.stage, query=query.name) for node in nodes or [origin]
                )

    def _controller_of(self, query: Query) -> str:
        readers = (producers(self.deployment, stream.name) for stream in raw_streams(query))
        found = {tuple(nodes) for nodes in readers if set(nodes) & set(self.controllers)}
        if len(found) != 1 or len(nodes := found.pop()) != 1:
            raise ProgramError(
                f"{query.name} has a QUALITY clause, so exactly one --controller must read its streams, "
                "and no other node the same ones.",
                query.place,
            )
        return nodes[0]


def producers(deployment: Deployment, stream: str) -> list[str]:
    """The nodes that read a stream or table."""
    units = (
        unit
        for each in deployment.routings
        if each.stream.casefold() == stream.casefold()
        for unit in each.units
    )
    return list(dict.fromkeys(deployment.by_name[unit].node for unit in units))


def nodes_of(deployment: Deployment) -> list[str]:
    """The first consumer's comes first."""
    return list(
        dict.fromkeys([end.node for end in deployment.consumers] + [unit.node for unit in deployment.units])
    )


def digest(terms: object) -> int:
    agreed = msgspec.json.encode(terms, order="deterministic")
    return int.from_bytes(hashlib.sha256(agreed).digest()[:6], "big")
