"""What a placement gives to the nodes of one process: producers, consumers, and channels to other nodes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from gridcep.compat.formats import placement_terms
from gridcep.model.errors import ProgramError, suggestion
from gridcep.placement.deployment import Deployment
from gridcep.placement.fitting import fitted
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage
from gridcep.runtime.device.entrance import Entrance
from gridcep.state.manifest import Manifest


@dataclass(frozen=True)
class Flow:
    """All of a unit's output, on its way to a lane of another unit, or else to a query's consumer."""

    sender: str
    origin: str
    destination: str
    stage: Stage
    receiver: str | None = None
    lane: int = 0
    query: str = ""

    @property
    def outlet(self) -> str:
        return f"{self.query}@{self.destination}" if self.receiver is None else f"{self.receiver}/{self.lane}"

    @property
    def name(self) -> str:
        return f"{self.sender} > {self.outlet}"

    @property
    def way_back(self) -> tuple[str, str]:
        return self.destination, self.origin


class Share:
    """A device has one node. The driver of a Ray cluster speaks for all of the cluster's."""

    def __init__(self, plan: Plan, deployment: Deployment, *here: str) -> None:
        saved, deployment = deployment, fitted(deployment, plan)
        self.manifest = deployment.manifest or Manifest.of(plan)
        nodes = sorted({u.node for u in deployment.units} | {end.node for end in deployment.consumers})
        for node in here:
            if node not in nodes:
                hint = suggestion(node, nodes) or f" It uses {listed(nodes)}."
                raise ProgramError(f'The placement puts nothing on a node "{node[:200]}".{hint}')
        self.plan, self.deployment = plan, deployment
        self.here = [node for node in nodes if node in here]
        self.elsewhere = [node for node in nodes if node not in here]
        self.units = [unit for unit in deployment.units if unit.node in here]
        self._results = self._to_consumers()
        between = self._between_units()
        flows = [*between, *self._results]
        self.epoch = _digest(placement_terms(saved) if saved.manifest is None else self._terms(flows))
        self.outgoing = [flow for flow in flows if flow.origin in here and flow.destination not in here]
        self.incoming = [flow for flow in flows if flow.destination in here and flow.origin not in here]
        # From a unit here to any other unit. Each stands after those that lead to its sender.
        self.onward = [flow for flow in between if flow.origin in here]
        # Several consumers of a query that are all here share its outputs, so one stands for them.
        arriving = [flow for flow in self._results if flow.destination in here]
        self.consumed = list({(flow.query, flow.sender): flow for flow in arriving}.values())
        # By the name of the stream or table, in lower case.
        self.entrances: dict[str, Entrance] = {}
        for source in plan.sources:
            routing = deployment.routing(source.name)
            if own := [n for n, unit in enumerate(routing.units) if deployment.by_name[unit].node in here]:
                self.entrances[source.name.casefold()] = Entrance(source, routing, own)

    def producers(self, stream: str) -> list[str]:
        """The nodes that read a stream or table."""
        units = self.deployment.routing(stream).units
        return list(dict.fromkeys(self.deployment.by_name[unit].node for unit in units))

    def consumers(self, query: str) -> list[str]:
        """The nodes that get a query's results. Without a consumer they stay where they are made."""
        return list(dict.fromkeys(flow.destination for flow in self._results if flow.query == query))

    def _terms(self, flows: Sequence[Flow]) -> list[object]:
        """All that the nodes must agree on. Costs, memory limits and the filters within a node may differ."""
        stages = self.manifest.stages
        units = [
            (unit.name, unit.node, entry.signature, entry.ports, entry.needs, list(map(len, unit.inputs)))
            for unit in self.deployment.units
            if (entry := stages[unit.stage]).role != "select"
        ]
        crossings = []
        for flow in flows:
            if flow.receiver is None or flow.origin != flow.destination:
                entry = stages[flow.stage.id]
                # A stream may gain columns that no rule reads.
                columns = [] if entry.role == "source" else list(entry.columns.items())
                crossings.append((flow.name, flow.origin, flow.destination, entry.events, columns))
        return [sorted(units), sorted(crossings), sorted(self.deployment.routings, key=lambda r: r.stream)]

    def _between_units(self) -> list[Flow]:
        flows, stages = [], {stage.id: stage for stage in self.plan.stages}
        for unit in self.deployment.units:
            senders = (self.deployment.by_name[name] for port in unit.inputs for name in port)
            flows += [
                Flow(sender.name, sender.node, unit.node, stages[sender.stage], unit.name, lane)
                for lane, sender in enumerate(senders)
            ]
        return flows

    def _to_consumers(self) -> list[Flow]:
        flows = []
        for query in self.plan.queries:
            nodes = dict.fromkeys(end.node for end in self.deployment.consumers if end.query == query.name)
            for name in self.deployment.outputs[query.name]:
                origin = self.deployment.by_name[name].node
                flows += [
                    Flow(name, origin, node, query.stage, query=query.name) for node in nodes or [origin]
                ]
        return flows


def listed(nodes: Sequence[str]) -> str:
    return ", ".join(nodes[:5]) + (f" and {len(nodes) - 5} more" if len(nodes) > 5 else "")


def _digest(terms: list[object]) -> int:
    agreed = msgspec.json.encode(terms, order="deterministic")
    return int.from_bytes(hashlib.sha256(agreed).digest()[:6], "big")
