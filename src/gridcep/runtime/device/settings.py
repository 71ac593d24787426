"""What a region's server is asked to do, and whether its inputs and outputs are those of the placement."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from gridcep.compat.pins import placement_pins
from gridcep.model.errors import ProgramError
from gridcep.model.events import is_hidden
from gridcep.placement.deployment import Deployment
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, upstream
from gridcep.runtime.device.region import Region, producers
from gridcep.runtime.live.contract import EVERY_QUERY
from gridcep.runtime.live.plans import live_sources
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.mishaps import listed
from gridcep.runtime.reach import is_built_in


@dataclass(frozen=True, kw_only=True)
class RegionSettings(Settings):
    placement: Path
    nodes: list[str]
    # Those of the whole placement that control sensors.
    controllers: list[str] = field(default_factory=list)

    @property
    def first_rules(self) -> Rules:
        """All nodes must agree on evidence, so it does not depend on which have an API."""
        given = Deployment.from_json(self.placement.read_bytes(), str(self.placement))
        pinned = placement_pins(given.manifest, self.rules.compile_pinned)
        return replace(self.rules, evidence=bool(self.rules.evidence), pinned=pinned)

    def check_inputs(self, plan: Plan) -> None:
        """That depends on the placement, so it is left to `check_region`."""

    def check_region(self, region: Region) -> None:
        """It needs a way in for its own producers and a way out for its own consumers, and no more."""
        plan, fed = (
            region.plan,
            {route.stream.casefold() for route in self.inputs if not is_hidden(route.stream)},
        )
        for name in (*fed, *self.tables):
            if (source := plan.source(name)).name.casefold() not in region.sources:
                there, here = listed(producers(region.deployment, source.name)), listed(region.here)
                raise ProgramError(f"The placement reads {source.name} on {there}, not on {here}.")
        live = live_sources(plan)
        for name in fed - (live.keys() - self.tables.keys()):
            raise ProgramError(f"{plan.source(name).name} cannot take a live input. A table needs --table.")
        for stage in upstream(query.stage for query in plan.queries):
            if not isinstance(stage, Source) or is_built_in(stage):
                continue
            name = stage.name.casefold()
            has_way_in = name in fed or name in self.tables or (self.has_api and name in live)
            if name in region.sources and not has_way_in:
                flag = f"--table {stage.name}=PATH" if stage.is_table else f"--input {stage.name}=URL"
                here = listed(
                    [node for node in producers(region.deployment, stage.name) if node in region.here]
                )
                raise ProgramError(f"The placement reads {stage.name} on {here}. Start it with {flag}.")
        self._check_outputs(region)

    def _check_outputs(self, region: Region) -> None:
        named = {route.stream.casefold() for route in self.outputs}
        taken = {query.name for query in region.plan.queries if query.name.casefold() in named}
        for query in sorted(taken - region.delivered):
            there, here = listed(region.consumers(query)), listed(region.here)
            raise ProgramError(f"The placement delivers {query} to {there}, not to {here}.")
        for end in region.deployment.consumers:
            if end.node in region.here and not (end.query in taken or EVERY_QUERY in named or self.has_api):
                raise ProgramError(
                    f"The placement delivers {end.query} to {end.node}. "
                    f"Start it with --output {end.query}=PATH_OR_URL."
                )
