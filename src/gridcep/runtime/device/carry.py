"""Carries a device's units over to the plan of this gridcep. They keep the names that the placement gave."""

from collections.abc import Mapping

from gridcep.model.errors import ProgramError
from gridcep.model.state import State
from gridcep.node.unit import Unit
from gridcep.runtime.device.region import Region
from gridcep.state.manifest import STATELESS, Manifest
from gridcep.state.transfer import Transfer, has_events


def carried_units(state: State, units: Mapping[str, Unit], region: Region) -> dict[str, State]:
    """The other nodes count on what it holds, so nothing may be reset: only idle filters can come and go."""
    transfer = Transfer(Manifest.from_state(state["manifest"]), region.plan, region.manifest)
    if transfer.is_identity and state["units"].keys() == units.keys():
        return dict(state["units"])
    carried = {}
    for name, saved in state["units"].items():
        unit, origin = units.get(name), state["stages"][name]
        waiting = {out_channel: queue for out_channel, queue in saved["outlets"].items() if has_events(queue)}
        if (
            unit
            and transfer.origins.get(unit.stage.id) == origin
            and len(unit.in_channels) == len(saved["lanes"])
        ):
            migration = transfer.migration(unit.stage.id)
            out_channels = {
                key: transfer.queue(unit.stage.id, queue) for key, queue in saved["outlets"].items()
            }
            carried[name] = migration.unit(saved, None) | {"outlets": out_channels}
            is_whole = migration.results.is_complete or not unit.stage.inputs
            loses = migration.loses_results(saved) or any(
                not is_whole or o not in unit.out_channels for o in waiting
            )
        else:
            is_busy = bool(waiting) or any(has_events(in_channel[2]) for in_channel in saved["lanes"])
            loses = is_busy or transfer.old.stages[origin].role not in STATELESS
        if loses:
            raise ProgramError(
                f"What {name} has saved does not fit these rules, or this version of gridcep. "
                "Go back to those that saved it, or start every node with a new --state."
            )
    return carried
