"""Carries a deployment's checkpoint over to another plan, or to the same one under other labels."""

from dataclasses import replace

from gridcep.model.state import State, decode, encode
from gridcep.placement.fitting import relabelled
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.checkpoint import Checkpoint
from gridcep.runtime.cluster.layout import Layout, lasting_name
from gridcep.runtime.cluster.names import entry_key, result_channel
from gridcep.state.manifest import Manifest
from gridcep.state.transfer import Transfer, label_of


def transfer_of(checkpoint: Checkpoint, old: Manifest, plan: Plan) -> Transfer:
    units = checkpoint.layout.deployment.units if checkpoint.layout else ()
    # A channel to all replicas of a stage goes by the stage's label.
    widths = {name: [len(port) for port in u.inputs] for u in units for name in (u.stage, lasting_name(u))}
    return Transfer(old, plan, widths=widths)


def carried_layout(layout: Layout | None, transfer: Transfer) -> Layout | None:
    """Only fit to be inherited from: it lacks the new stages, and still has those that are gone."""
    if layout is None or transfer.is_identity:
        return layout
    keyed = tuple(label for stage in layout.keyed for label in transfer.successors.get(stage, ()))
    divided_by = {
        label: places
        for stage, places in layout.divided_by.items()
        for label in transfer.successors.get(stage, ())
    }
    deployment = relabelled(layout.deployment, transfer)
    return replace(layout, deployment=deployment, keyed=keyed, divided_by=divided_by)


def carried_checkpoint(checkpoint: Checkpoint, transfer: Transfer) -> Checkpoint:
    if transfer.is_identity:
        return checkpoint
    checkpoint = checkpoint.whole()
    units: dict[str, State] = {}
    entering: dict[str, bytes] = {}
    for name, saved in checkpoint.units.items():
        if name.startswith("$"):
            entering[name] = saved
        elif (unit := name.removeprefix(entry_key(""))) == name:
            units[name] = decode(saved)
        else:
            entering |= {entry_key(heir): saved for heir in transfer.names(unit)}
    carried = {name: encode(state) for name, state in transfer.units(units).items()}
    kept = set(transfer.changes().kept)
    consumers: dict[str, State] = {}
    for channel, state in checkpoint.consumers.items():
        unit, _, earlier = channel.partition(">")
        if (query := transfer.query(earlier)) is not None and query in kept:
            heirs = (heir for heir in transfer.names(unit) if label_of(heir) == transfer.new.queries[query])
            consumers |= {result_channel(query, heir): state for heir in heirs}
    layout = carried_layout(checkpoint.layout, transfer)
    return Checkpoint(layout, carried | entering, consumers, checkpoint.in_flight)
