"""Which units put events back in order, and how far urgent events may run ahead of that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gridcep.node.feeding import Feeder, OrderedFeeder
from gridcep.node.limits import Limits
from gridcep.node.ports import Ports
from gridcep.operators.build import build_operator
from gridcep.plan.basic import Select, Source, Union
from gridcep.plan.stage import Stage


def feeder_for(stage: Stage, limits: Limits, ports: Ports) -> Feeder:
    """A union or a filter too merges by time, if one channel could otherwise fill a later, bounded unit."""
    crew = limits.crew if limits.memory is None and not limits.lossy else None
    operator, timekeeping = build_operator(stage, crew), limits.timekeeping
    operator.lossy = limits.lossy
    if isinstance(stage, Select):
        gathers = limits.skewed and len(ports.in_channels[0]) > 1 and not stage.reads_clock
    else:
        gathers = isinstance(stage, Union) and limits.unhurried
    if not (stage.needs_order or (gathers and limits.lead is not None)):
        return Feeder(stage, limits, operator, ports)
    ties = [
        len(in_channels) == 1 and _keeps_ties(source, limits)
        for in_channels, source in zip(ports.in_channels, stage.inputs, strict=True)
    ]
    if timekeeping is None:
        return OrderedFeeder(stage, limits, operator, ports, ties)
    # A run over files does not load what only live runs need.
    from gridcep.node.device_feeder import DeviceFeeder
    from gridcep.node.fleet_feeder import FleetFeeder
    from gridcep.node.table_feeder import TableFeeder

    if not limits.sorted_input:
        operator.isolate_keys()
        operator.sliced = True
    if stage.looks_up_table:
        return TableFeeder(stage, limits, operator, ports)
    return (DeviceFeeder if timekeeping.device else FleetFeeder)(stage, limits, operator, ports, ties)


def with_leads(
    limits: Mapping[str, Limits], stages: Mapping[str, Stage], senders: Mapping[str, Sequence[str]]
) -> dict[str, Limits]:
    """Keeps urgent events from filling a bounded unit that needs the routine ones first.

    All three are by unit, and `limits` has senders first. The lead halves at each unit on the way up,
    since the overtaking in all queues of a path adds up.
    """
    leads: dict[str, int] = {}
    for name, own in reversed([*limits.items()]):
        if stages[name].needs_order and own.memory is not None and (own.unhurried or not own.lossy):
            lead = 0 if own.unhurried else own.memory // (4 * len(stages[name].inputs))
            leads[name] = min(lead, leads.get(name, lead))
        if name in leads:
            half = leads[name] // 2
            leads |= {sender: min(half, leads.get(sender, half)) for sender in senders[name]}
    return {name: replace(own, lead=leads[name]) if name in leads else own for name, own in limits.items()}


def _keeps_ties(stage: Stage, limits: Limits) -> bool:
    """Whether this stage's events of equal time reach a unit with these limits in the order of their SEQ."""
    origin = stage.behind_filters()
    return (
        limits.single_path
        and isinstance(origin, Source)
        and (origin.priority_expr is None or limits.keeps_arrival_order)
    )
