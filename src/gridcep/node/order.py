"""Which units put events back in order, and how far urgent events may run ahead of that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gridcep.node.feeding import Feeder, OrderedFeeder
from gridcep.node.ports import Ports
from gridcep.node.terms import Terms
from gridcep.operators.build import build_operator
from gridcep.plan.basic import Select, Source, Union
from gridcep.plan.stage import Stage


def feeder_for(stage: Stage, terms: Terms, ports: Ports) -> Feeder:
    """A union or a filter too merges by time, if one lane could otherwise fill a later, bounded unit."""
    crew = terms.crew if terms.memory is None and not terms.lossy else None
    operator, timekeeping = build_operator(stage, crew), terms.timekeeping
    operator.lossy = terms.lossy
    if isinstance(stage, Select):
        gathers = terms.skewed and len(ports.lanes[0]) > 1 and not stage.reads_clock
    else:
        gathers = isinstance(stage, Union) and terms.unhurried
    if not (stage.needs_order or (gathers and terms.lead is not None)):
        return Feeder(stage, terms, operator, ports)
    ties = [
        len(lanes) == 1 and _keeps_ties(source, terms)
        for lanes, source in zip(ports.lanes, stage.inputs, strict=True)
    ]
    if timekeeping is None:
        return OrderedFeeder(stage, terms, operator, ports, ties)
    # A run over files does not load what only live runs need.
    from gridcep.node.device_feeder import DeviceFeeder
    from gridcep.node.fleet_feeder import FleetFeeder
    from gridcep.node.table_feeder import TableFeeder

    if not terms.sorted_input:
        operator.isolate_keys()
        operator.sliced = True
    if stage.looks_up_table:
        return TableFeeder(stage, terms, operator, ports)
    return (DeviceFeeder if timekeeping.device else FleetFeeder)(stage, terms, operator, ports, ties)


def with_leads(
    terms: Mapping[str, Terms], stages: Mapping[str, Stage], senders: Mapping[str, Sequence[str]]
) -> dict[str, Terms]:
    """Keeps urgent events from filling a bounded unit that needs the routine ones first.

    All three are by unit, and `terms` has senders first. The lead halves at each unit on the way up,
    since the overtaking in all queues of a path adds up.
    """
    leads: dict[str, int] = {}
    for name, own in reversed([*terms.items()]):
        if stages[name].needs_order and own.memory is not None and (own.unhurried or not own.lossy):
            lead = 0 if own.unhurried else own.memory // (4 * len(stages[name].inputs))
            leads[name] = min(lead, leads.get(name, lead))
        if name in leads:
            half = leads[name] // 2
            leads |= {sender: min(half, leads.get(sender, half)) for sender in senders[name]}
    return {name: replace(own, lead=leads[name]) if name in leads else own for name, own in terms.items()}


def _keeps_ties(stage: Stage, terms: Terms) -> bool:
    """Whether this stage's events of equal time reach a unit with these terms in the order of their SEQ."""
    origin = stage.behind_filters()
    return (
        terms.single_path
        and isinstance(origin, Source)
        and (origin.priority_expr is None or terms.keeps_arrival_order)
    )
