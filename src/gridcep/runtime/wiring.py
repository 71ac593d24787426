"""Builds the workers of a deployment, and lists the channels that a driver must carry between them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from gridcep.node.limits import Limits, limits_by_stage
from gridcep.node.order import with_leads
from gridcep.node.unit import Unit
from gridcep.placement.deployment import Deployment
from gridcep.plan.basic import Source
from gridcep.plan.devices import Timekeeping, map_devices
from gridcep.plan.graph import Plan
from gridcep.runtime.worker import Worker


@dataclass(frozen=True)
class Crossing:
    """A channel from a unit to an input channel of a unit on another node."""

    sender: str
    receiver: str
    in_channel: int
    origin: str
    destination: str

    @property
    def out_channel(self) -> str:
        return f"{self.receiver}/{self.in_channel}"


@dataclass
class Wiring:
    nodes: dict[str, Worker] = field(default_factory=dict)
    units: dict[str, Unit] = field(default_factory=dict)
    crossings: list[Crossing] = field(default_factory=list)


def wire(
    plan: Plan,
    deployment: Deployment,
    only: Collection[str] | None = None,
    adjust: Callable[[Limits], Limits] = lambda limits: limits,
    *,
    live: bool = False,
    clock: Callable[[], int] | None = None,
    homes: Mapping[str, tuple[int, ...]] | None = None,
    by_device: Collection[str] = (),
) -> Wiring:
    """The units of all nodes, or of `only` those. The driver connects crossings and consumers.

    `homes` are needed if the deployment has only some of the routings that it was made with.
    In a run that is not live, whose input is in order, the stages `by_device` keep time by device where
    each producer brings devices of its own.
    """
    stages = {stage.id: stage for stage in plan.stages}
    limits = _limits_by_unit(plan, deployment, adjust, live, homes)
    for name, timekeeping, own_homes in _apart(plan, deployment, by_device) if by_device else ():
        limits[name] = replace(limits[name], timekeeping=timekeeping, homes=own_homes, sorted_input=True)
    wiring = Wiring()
    for placed in deployment.units:
        senders = [(port, sender) for port, names in enumerate(placed.inputs) for sender in names]
        here = only is None or placed.node in only
        if here:
            own = limits[placed.name]
            node = wiring.nodes.setdefault(placed.node, Worker(placed.node, clock))
            ports = [port for port, _ in senders] or [0]
            unit = wiring.units[placed.name] = node.add(placed.name, stages[placed.stage], own, ports)
            if not senders:
                node.inlets[placed.name] = node.inlet(unit)
        for in_channel, (_, sender) in enumerate(senders):
            origin = deployment.by_name[sender].node
            if origin == placed.node:
                if here:
                    node.join(wiring.units[sender], unit, in_channel)
            elif here or only is None or origin in only:
                wiring.crossings.append(Crossing(sender, placed.name, in_channel, origin, placed.node))
    return wiring


def _limits_by_unit(
    plan: Plan,
    deployment: Deployment,
    adjust: Callable[[Limits], Limits],
    live: bool,
    homes: Mapping[str, tuple[int, ...]] | None,
) -> dict[str, Limits]:
    stages = {stage.id: stage for stage in plan.stages}
    by_stage = limits_by_stage(plan, live=live)
    copies = Counter(placed.stage for placed in deployment.units)
    if homes is None:
        homes = homes_of(deployment) if live else {}
    limits: dict[str, Limits] = {}
    for placed in deployment.units:
        own = by_stage[placed.stage]
        memory = min(
            (limit for limit in (own.memory, placed.memory_limit) if limit is not None), default=None
        )
        device = "" if memory == own.memory else placed.node
        single_path = all(len(names) == 1 and limits[names[0]].single_path for names in placed.inputs)
        if own.timekeeping is not None and own.timekeeping.device:
            own = replace(own, is_copy=copies[placed.stage] > 1, homes=homes.get(placed.name, ()))
        limits[placed.name] = adjust(replace(own, memory=memory, device=device, single_path=single_path))
    return with_leads(
        limits,
        {placed.name: stages[placed.stage] for placed in deployment.units},
        {placed.name: [name for names in placed.inputs for name in names] for placed in deployment.units},
    )


def homes_of(deployment: Deployment) -> dict[str, tuple[int, ...]]:
    """For units whose channels each bring the events of other producers: a number for each one's."""
    # For each unit, the producers whose events reach it, and how their streams are divided among them.
    reach: dict[str, frozenset[str]] = {}
    rules: dict[str, frozenset[str]] = {}
    for routing in deployment.routings:
        is_divided = len(routing.units) > 1
        rule = repr((routing.key, routing.producers, sorted(routing.assign.items())))
        for producer, unit in zip(routing.producers, routing.units, strict=True):
            reach[unit], rules[unit] = frozenset([producer] * is_divided), frozenset([rule] * is_divided)
    homes = {}
    for placed in deployment.units:
        senders = [name for port in placed.inputs for name in port]
        if not senders:
            reach.setdefault(placed.name, frozenset())
            rules.setdefault(placed.name, frozenset())
            continue
        reach[placed.name] = frozenset[str]().union(*(reach[name] for name in senders))
        rules[placed.name] = frozenset[str]().union(*(rules[name] for name in senders))
        groups = list(dict.fromkeys(reach[name] for name in senders))
        are_apart = sum(map(len, groups)) == len(reach[placed.name])
        are_alone = all(len({reach[name] for name in port}) == len(port) for port in placed.inputs)
        if len(senders) > len(placed.inputs) and len(rules[placed.name]) == 1 and are_apart and are_alone:
            numbers = {group: number for number, group in enumerate(groups)}
            homes[placed.name] = tuple(numbers[reach[name]] for name in senders)
    return homes


def _apart(
    plan: Plan, deployment: Deployment, stages: Collection[str]
) -> Iterator[tuple[str, Timekeeping, tuple[int, ...]]]:
    """The units of these stages to which all of a device's events come by one input channel of each port."""
    if not (homes := homes_of(deployment)):
        return
    devices, routed = map_devices(plan).stages, routed_columns(plan, deployment)
    inputs = {stage.id: stage.inputs for stage in plan.stages}
    for name, own_homes in homes.items():
        placed = deployment.by_name[name]
        own, ports = devices[placed.stage], zip(inputs[placed.stage], placed.inputs, strict=True)
        divided = [routed[source.id] for source, senders in ports if len(senders) > 1]
        if placed.stage in stages and set(own.device).intersection(*divided):
            # No event comes late, and no later stage is told of devices.
            prompt = (0,) * len(placed.inputs)
            branches = tuple(replace(branch, lateness=0, delivered=0) for branch in own.branches)
            own = replace(own.passing_nothing_on(), branches=branches, lateness=prompt, delivered=prompt)
            yield name, own, own_homes


def routed_columns(plan: Plan, deployment: Deployment) -> dict[str, set[str]]:
    """By stage id, the columns that hold the very value by which the events were given to a producer."""
    found: dict[str, set[str]] = {}
    for stage in plan.stages:
        before = [found[source.id] for source in stage.inputs]
        if isinstance(stage, Source):
            routing = deployment.routing(stage.name)
            own = {routing.key} if routing.key is not None and len(routing.units) > 1 else set()
        else:
            own = stage.copies_of(before)
        found[stage.id] = own
    return found
