"""The engine of `serve`."""

from gridcep.model.events import Batch
from gridcep.model.state import State
from gridcep.node.ends import Deliver
from gridcep.plan.graph import Plan
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.embedded import Changes, Runtime


class ServeEngine(Runtime):
    """It can also go on from the state of a deployment."""

    def __init__(self, plan: Plan, deliver: Deliver) -> None:
        super().__init__(plan, deliver, wall_clock)
        # Results that the deployment had yet to deliver. They wait until the outputs are open.
        self._owed: list[tuple[str, Batch]] = []

    def restore(self, state: State) -> Changes:
        if "cluster" not in state:
            return super().restore(state)
        from gridcep.runtime.cluster.live.to_serve import as_served

        state, changes = as_served(state, self.plan)
        super().restore(state)
        self._owed = state["ready"]
        return changes

    def run(self, until: int | None = None) -> None:
        while self._owed:
            name, batch = self._owed.pop(0)
            self._deliver(self.plan.query(name), batch)
        super().run(until)
