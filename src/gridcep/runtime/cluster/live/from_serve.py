"""Turns the state of `serve` into that of a deployment with one unit for each stage."""

from gridcep.model.events import Batch
from gridcep.model.state import State, encode
from gridcep.model.time import FOREVER
from gridcep.node.messages import End, Message, Watermark
from gridcep.plan.graph import Plan
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.cluster.checkpoint import Checkpoint
from gridcep.runtime.cluster.live.history import History
from gridcep.runtime.cluster.names import entry_key, result_channel
from gridcep.runtime.cluster.strata import stratify
from gridcep.runtime.embedded import Runtime
from gridcep.state.changes import Changes


def as_deployed(state: State, plan: Plan) -> tuple[State, Changes]:
    """It is carried over to `plan` on the way."""
    ready: list[tuple[str, Batch]] = []
    runtime = Runtime(plan, lambda query, batch: ready.append((query.name, batch)), wall_clock)
    changes, state = runtime.restore(state), runtime.snapshot()
    units = {name: encode(unit) for name, unit in state["units"].items()}
    units |= {entry_key(source): encode({"queue": queue}) for source, (*_, queue) in state["inputs"].items()}
    consumers = {result_channel(q.name, q.stage.id): state["queries"][q.name] for q in plan.queries}
    tables: dict[str, list[Message]] = {}
    for source in (source for source in plan.sources if source.is_table):
        watermark = runtime.watermark(source.name)
        marks = [Watermark(watermark), *([End()] if watermark == FOREVER else [])]
        tables[source.id] = [*state["tables"].get(source.id, ()), *marks]
    checkpoint = Checkpoint(stratify(plan, ["serve"], {}), units, consumers)
    return {
        "incarnation": 0,
        "history": History(checkpoint, tables, ready=ready).to_state(),
        "streams": {source: positions for source, (*positions, _) in state["inputs"].items()},
        "manifest": state["manifest"],
    }, changes
