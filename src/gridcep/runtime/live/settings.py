"""What a server is asked to do, and whether that fits its rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gridcep.connectors.live.schemes import open_source
from gridcep.model.errors import ProgramError
from gridcep.model.events import Batch, is_hidden
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, upstream
from gridcep.runtime.live.contract import EVERY_QUERY
from gridcep.runtime.live.inputs import Opener
from gridcep.runtime.live.outputs import Route
from gridcep.runtime.live.plans import live_sources
from gridcep.runtime.live.recent import USUAL_BYTES
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.watermarks import Timing
from gridcep.runtime.reach import is_built_in
from gridcep.sql.script import BARE_NAME


@dataclass(frozen=True)
class Settings:
    rules: Rules
    state: Path
    inputs: Sequence[Route] = ()
    outputs: Sequence[Route] = ()
    # By name in lower case, what reads all the rows of a table.
    tables: Mapping[str, Callable[[Source], Batch]] = field(default_factory=dict)
    timing: Timing = field(default_factory=Timing)
    checkpoint_seconds: float = 5.0
    outbox_bytes: float = 2**30
    # Whether events may be posted and recent results are kept.
    has_api: bool = False
    # A deployment subscribes on other machines.
    opener: Opener = open_source
    # How much recent input a server with an API keeps, to say why a query did not fire. May be 0.
    why_bytes: float = USUAL_BYTES

    @property
    def first_rules(self) -> Rules:
        """For a new state folder, which keeps evidence if there is an API to show it."""
        return replace(self.rules, evidence=self.has_api) if self.rules.evidence is None else self.rules

    def check_routes(self, plan: Plan, rules: Rules) -> None:
        """At the start. The output of a query that was removed while running may stay on the command line."""
        for name in self.tables:
            if not plan.source(name).is_table:
                raise ProgramError(f"{plan.source(name).name} is a stream. Give it with --input.")
        for route in self.outputs:
            name = route.stream
            if not (is_hidden(name) or name == EVERY_QUERY or name.casefold() in rules.edits):
                _require_query(plan, name)
        self.check_inputs(plan)

    def check_inputs(self, plan: Plan) -> None:
        """Each input needs its stream, and whatever a query reads needs a way in."""
        live, fed = live_sources(plan), {route.stream.casefold() for route in self.inputs}
        for name in (route.stream for route in self.inputs if not is_hidden(route.stream)):
            source = plan.source(name)
            if name.casefold() not in live or name.casefold() in self.tables:
                raise ProgramError(
                    f"{source.name} cannot take a live input. A table needs a TIME column for that, "
                    "and otherwise comes from a file, by --table alone."
                )
        for route in self.inputs:
            if route.address.scheme == "replay" and not (
                is_hidden(route.stream) or plan.source(route.stream).declared
            ):
                raise ProgramError(f"replay: needs {route.stream} to be declared, with CREATE STREAM.")
        for stage in upstream(query.stage for query in plan.queries):
            if not isinstance(stage, Source) or is_built_in(stage):
                continue
            name = stage.name.casefold()
            if not (name in fed or name in self.tables or (self.has_api and name in live)):
                flag = f"--table {stage.name}=PATH" if stage.is_table else f"--input {stage.name}=URL"
                raise ProgramError(f"Nothing feeds {stage.name}. Start the server with {flag}.", stage.place)


def _require_query(plan: Plan, name: str) -> None:
    if [query.name for query in plan.queries] == [BARE_NAME] and name.casefold() != BARE_NAME:
        raise ProgramError(
            f'There is no query "{name}". A SELECT without a name is called "{BARE_NAME}": '
            f"write --output {BARE_NAME}=..."
        )
    plan.query(name)
