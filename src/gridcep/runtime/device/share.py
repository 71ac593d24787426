"""What a placement gives to one node: units, producers, consumers, and the channels to other nodes."""

import hashlib
from dataclasses import dataclass

import msgspec
import pyarrow as pa

from gridcep.model.errors import ProgramError, suggestion
from gridcep.placement.deployment import Deployment
from gridcep.plan.graph import Plan


@dataclass(frozen=True)
class Flow:
    """All of a unit's output, on its way to a lane of another unit, or else to a query's consumer."""

    sender: str
    origin: str
    destination: str
    schema: pa.Schema
    receiver: str | None = None
    lane: int = 0
    query: str = ""

    @property
    def outlet(self) -> str:
        return f"{self.query}@{self.destination}" if self.receiver is None else f"{self.receiver}/{self.lane}"

    @property
    def name(self) -> str:
        return f"{self.sender} > {self.outlet}"


class Share:
    def __init__(self, plan: Plan, deployment: Deployment, node: str) -> None:
        deployment.check_plan(plan)
        self.nodes = sorted({u.node for u in deployment.units} | {end.node for end in deployment.consumers})
        if node not in self.nodes:
            hint = suggestion(node, self.nodes) or f" It uses {listed(self.nodes)}."
            raise ProgramError(f'The placement puts nothing on a node "{node[:200]}".{hint}')
        self.plan, self.deployment, self.node = plan, deployment, node
        self.stages = {stage.id: stage for stage in plan.stages}
        flows = [*self._between_units(), *self._to_consumers()]
        self.outgoing = [flow for flow in flows if flow.origin == node != flow.destination]
        self.incoming = [flow for flow in flows if flow.destination == node != flow.origin]
        self.consumed = [flow for flow in flows if flow.destination == node and flow.receiver is None]
        self.incarnation = _digest(deployment)

    def producers(self, stream: str) -> list[str]:
        """The nodes that read a stream or table."""
        units = self.deployment.routing(stream).units
        return list(dict.fromkeys(self.deployment.by_name[unit].node for unit in units))

    def consumers(self, query: str) -> list[str]:
        """The nodes that get a query's results. Without a consumer they stay where they are made."""
        return list(dict.fromkeys(flow.destination for flow in self._to_consumers() if flow.query == query))

    def _between_units(self) -> list[Flow]:
        flows = []
        for unit in self.deployment.units:
            senders = (self.deployment.by_name[name] for port in unit.inputs for name in port)
            flows += [
                Flow(sender.name, sender.node, unit.node, self.stages[sender.stage].schema, unit.name, lane)
                for lane, sender in enumerate(senders)
            ]
        return flows

    def _to_consumers(self) -> list[Flow]:
        flows = []
        for query in self.plan.queries:
            nodes = dict.fromkeys(end.node for end in self.deployment.consumers if end.query == query.name)
            if query.name not in self.deployment.outputs:
                raise ProgramError(f"The saved placement has no query {query.name}. Place it again.")
            for name in self.deployment.outputs[query.name]:
                origin = self.deployment.by_name[name].node
                flows += [
                    Flow(name, origin, node, query.stage.schema, query=query.name)
                    for node in nodes or [origin]
                ]
        return flows


def listed(nodes: list[str]) -> str:
    return ", ".join(nodes[:5]) + (f" and {len(nodes) - 5} more" if len(nodes) > 5 else "")


def _digest(deployment: Deployment) -> int:
    """Of all that the nodes must agree on. Costs and memory limits may differ between their files."""
    units = [(unit.name, unit.stage, unit.node, unit.inputs) for unit in deployment.units]
    consumers = [(end.query, end.node) for end in deployment.consumers]
    agreed = msgspec.json.encode([units, consumers, deployment.routings], order="deterministic")
    return int.from_bytes(hashlib.sha256(agreed).digest()[:6], "big")
