"""Which units put events back in order, and how far urgent events may run ahead of that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gridcep.node.terms import Terms
from gridcep.operators.ordering import Reorder
from gridcep.plan.basic import Source, Union
from gridcep.plan.stage import Stage


def reorder_for(stage: Stage, terms: Terms, ports: Sequence[int]) -> Reorder | None:
    """A union too merges by time, if one input could otherwise fill a bounded unit that waits for another."""
    if not (stage.needs_order or (isinstance(stage, Union) and terms.unhurried and terms.lead is not None)):
        return None
    inputs = enumerate(stage.inputs)
    return Reorder(stage, [ports.count(port) == 1 and _keeps_ties(source, terms) for port, source in inputs])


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
