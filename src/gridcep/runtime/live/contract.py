"""What the server needs of the engine behind it, and what it offers a supervisor beside it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Deliver
from gridcep.node.incidents import Incidents
from gridcep.node.unit import Unit
from gridcep.node.watch import Watch
from gridcep.plan.graph import Plan
from gridcep.runtime.embedded import Changes

# Names that start with "$" are channels: they have inputs or outputs as streams do, but no rule sees them.
REJECTS = "$rejects"
LATE = "$late"
# As the name of an output: the results of all queries, those added later included.
EVERY_QUERY = "*"


class Engine(Protocol):
    """The same calls must give the same results, in any order, since recovery repeats them.

    Results are delivered only during a call. One that is not delivered yet belongs in the snapshot.
    """

    watch: Watch

    @property
    def backlog(self) -> int: ...

    def push(self, source: str, batch: Batch) -> None: ...

    def advance(self, source: str, watermark: int) -> None: ...

    def tell(self, source: str, clocks: Clocks) -> None:
        """After a step's events, and before its watermark."""

    def report(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Adds events to a built-in stream, if a rule reads it."""

    def run(self) -> None: ...

    def deadline(self) -> int | None:
        """The earliest watermark that may bring a result."""

    def wakeup(self) -> int | None:
        """The earliest time on the server's clock that may bring one."""

    def incidents(self) -> Incidents: ...

    def guard(self, before_step: Callable[[Unit], None] | None) -> None:
        """Has this called before each step of a unit in this process."""

    def revive(self) -> None:
        """Stages that have stopped, and keys that are set aside, start afresh."""

    def snapshot(self) -> State: ...

    def restore(self, state: State) -> Changes: ...

    def replan(self, plan: Plan) -> Changes: ...

    def status(self) -> dict[str, Any]: ...


@runtime_checkable
class Paced(Protocol):
    """An engine that can leave work for later, so that urgent events need not wait in their broker."""

    def run_for(self, micros: int) -> bool:
        """Says whether work may be left. None is left in the plan's `supervised_stages`."""

    def waiting(self, source: str) -> int: ...


MakeEngine: TypeAlias = Callable[[Plan, Deliver], Engine]
# Sends JSON objects to the outputs of a channel.
Publish: TypeAlias = Callable[[str, Sequence[Mapping[str, Any]]], None]


class Supervisor(Protocol):
    """Stands between the sources and the engine. It must read no clock: recovery repeats every call."""

    def attach(self, plan: Plan, engine: Engine, publish: Publish) -> None:
        """Called first, and again after each change of the rules."""

    def receive(self, channel: str, message: dict[str, Any], clock: int) -> None:
        """A message from an input of a channel. An Error makes it a reject."""

    def gate(self, source: str, batch: Batch, clock: int) -> Batch:
        """The events that may enter the engine, with the same columns."""

    def tick(self, clock: int) -> None:
        """Ends each step."""

    def due(self) -> int | None:
        """The clock at which it needs a step even if nothing arrives."""

    def snapshot(self) -> State: ...

    def restore(self, state: State) -> None: ...

    def status(self) -> dict[str, Any]: ...
