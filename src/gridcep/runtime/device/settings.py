"""Whether the inputs and outputs of a process are those that the placement gives to its nodes."""

from dataclasses import dataclass, field

from gridcep.model.errors import ProgramError
from gridcep.model.events import is_hidden
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, upstream
from gridcep.runtime.device.share import Share, listed
from gridcep.runtime.live.contract import EVERY_QUERY
from gridcep.runtime.live.plans import live_sources
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.reach import is_built_in


@dataclass(frozen=True)
class ShareSettings(Settings):
    share: Share = field(kw_only=True)

    def check_inputs(self, plan: Plan) -> None:
        """It needs a way in for its own producers and a way out for its own consumers, and no more."""
        share, fed = self.share, {route.stream.casefold() for route in self.inputs}
        for name in (*(route.stream for route in self.inputs), *self.tables):
            if (source := plan.source(name)).name.casefold() not in share.entrances:
                there, here = listed(share.producers(source.name)), listed(share.here)
                raise ProgramError(f"The placement reads {source.name} on {there}, not on {here}.")
        live = live_sources(plan)
        for name in fed - (live.keys() - self.tables.keys()):
            raise ProgramError(f"{plan.source(name).name} cannot take a live input. A table needs --table.")
        for stage in upstream(query.stage for query in plan.queries):
            if not isinstance(stage, Source) or is_built_in(stage):
                continue
            name = stage.name.casefold()
            has_way_in = name in fed or name in self.tables or (self.has_api and name in live)
            if name in share.entrances and not has_way_in:
                flag = f"--table {stage.name}=PATH" if stage.is_table else f"--input {stage.name}=URL"
                here = listed([node for node in share.producers(stage.name) if node in share.here])
                raise ProgramError(f"The placement reads {stage.name} on {here}. Start it with {flag}.")
        self._check_outputs(plan)

    def _check_outputs(self, plan: Plan) -> None:
        share = self.share
        named = {route.stream for route in self.outputs if not is_hidden(route.stream)}
        taken = {plan.query(name).name for name in named - {EVERY_QUERY}}
        for query in sorted(taken - {flow.query for flow in share.consumed}):
            there, here = listed(share.consumers(query)), listed(share.here)
            raise ProgramError(f"The placement delivers {query} to {there}, not to {here}.")
        for end in share.deployment.consumers:
            if end.node in share.here and not (end.query in taken or EVERY_QUERY in named or self.has_api):
                raise ProgramError(
                    f"The placement delivers {end.query} to {end.node}. "
                    f"Start it with --output {end.query}=PATH_OR_URL."
                )
