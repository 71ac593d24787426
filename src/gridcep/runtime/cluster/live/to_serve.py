"""Turns the state of a deployment into that of `serve`.

The deployment runs in this process until it is at rest, and is then rescaled to one unit for each stage.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeVar

import pyarrow as pa

from gridcep.model.errors import ProgramError
from gridcep.model.state import State, decode
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.cluster.live.history import History
from gridcep.runtime.cluster.names import entry_key, result_channel
from gridcep.runtime.cluster.outbox import Reply
from gridcep.runtime.cluster.placers import StrataPlacer
from gridcep.runtime.cluster.worker import Call, Executor
from gridcep.state.changes import Changes

_T = TypeVar("_T")
_NAME = "serve"


class _OneWorker:
    """A pool in the caller's thread."""

    late = silent = ()

    def __init__(self) -> None:
        self.workers = {_NAME: (_NAME,)}
        self.on_reply: Callable[[], None] = lambda: None
        self._worker = Executor(_NAME)
        self._calls: deque[Call] = deque()

    def tell(self, worker: str, call: Call) -> None:
        self._calls.append(call)

    def replies(self, seconds: float) -> list[Reply]:
        reply, calls = self._worker.execute(self._calls.popleft())
        self._calls.extend(call for _, call in calls)
        return [] if reply is None else [reply]

    def ask(
        self, questions: Mapping[str, Callable[[Executor], _T]], *, patient: bool = True
    ) -> dict[str, _T]:
        return {name: question(self._worker) for name, question in questions.items()}

    def regroup(self) -> None:
        """It cannot be lost."""

    def watch(self) -> bool:
        return False


def as_served(state: State, plan: Plan) -> tuple[State, Changes]:
    """It is carried over to `plan` on the way. The results that are still owed stand under "ready"."""
    engine = ClusterEngine(plan, lambda query, batch: None, _OneWorker(), StrataPlacer([_NAME]))
    changes = engine.restore(state)
    if not engine.is_divided_as_wanted:
        raise ProgramError(
            'The state of a deployment cannot move to "gridcep serve" while a query is stalled or has '
            "stopped. Deploy it again, and first mend or remove that rule."
        )
    state = engine.snapshot()
    history = History.from_state(state["history"])
    saved = history.checkpoint.whole()
    inputs = {s: [*at, decode(saved.units[entry_key(s)])["queue"]] for s, at in state["streams"].items()}
    tables = {
        s: [each for each in given if isinstance(each, pa.RecordBatch)] for s, given in history.tables.items()
    }
    return {
        "manifest": state["manifest"],
        "units": {stage.id: decode(saved.units[stage.id]) for stage in plan.stages},
        "inputs": inputs,
        "tables": tables,
        "queries": {q.name: saved.consumers[result_channel(q.name, q.stage.id)] for q in plan.queries},
        "ready": history.ready,
    }, changes
