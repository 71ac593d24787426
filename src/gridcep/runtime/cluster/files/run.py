"""A run to the end of its files on a pool of workers.

Results and rejects are handed on only together with a checkpoint. After a loss, what came since is dropped
and made again, so nothing is lost and nothing comes twice.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import msgspec

from gridcep.compat.formats import run_checkpoint
from gridcep.connectors.files.input import Reread
from gridcep.model.errors import DataError
from gridcep.model.events import Reject
from gridcep.model.state import State
from gridcep.node.ends import Deliver
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.carry import carried_checkpoint, transfer_of
from gridcep.runtime.cluster.checkpoint import Checkpoint, Cut
from gridcep.runtime.cluster.coordinator import MOST_LOSSES, Coordinator
from gridcep.runtime.cluster.errors import WorkerLost
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.cluster.files.output import Output
from gridcep.runtime.cluster.files.readers import Doubt
from gridcep.runtime.cluster.files.remote_input import RemoteInput
from gridcep.runtime.cluster.files.share import READING, Reading
from gridcep.runtime.cluster.files.source_coordinator import SourceCoordinator
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.placers import Placer, StrataPlacer
from gridcep.runtime.cluster.reports import report_change
from gridcep.runtime.cluster.rescaling import rescaled
from gridcep.runtime.cluster.worker import Order
from gridcep.runtime.job import AllRejected
from gridcep.state.manifest import Manifest

_log = logging.getLogger(__name__)

# Results and rejects that wait for a checkpoint, for each worker.
_MOST_HELD_ROWS = 250_000
_ROWS_PER_MERGE = 400_000
_CHECKPOINT_SHARE = 0.05


@dataclass(frozen=True)
class Arrangements:
    deliver: Deliver
    reject: Callable[[Reject], None]
    wanted: Collection[str]
    until: int | None = None
    # Whether the first reject ends the run, so that it should not wait for a checkpoint.
    strict: bool = False
    checkpoint_seconds: float = 5.0
    ledger: Ledger | None = None
    clock: Callable[[], float] = time.monotonic
    # Called between any two replies of the workers.
    on_progress: Callable[["FileRun"], None] = lambda run: None


class FileRun:
    def __init__(
        self,
        plan: Plan,
        inputs: Mapping[str, RemoteInput],
        coordinator: Coordinator,
        placer: Placer,
        arrangements: Arrangements,
    ) -> None:
        self.plan, self.coordinator = plan, coordinator
        self.checkpoints = self.recoveries = 0
        self._inputs = {plan.source(name).name: opened for name, opened in inputs.items()}
        self._placer, self._arranged = placer, arrangements
        self._saved = Checkpoint()
        self.sources = SourceCoordinator(plan, self._inputs, coordinator)
        self._layout: Layout | None = None
        self._losses = 0
        self._checkpoint_due = self._checkpoint_began = 0.0
        self._fingerprint = ""
        self._manifest: State = {}
        self._output = Output(plan, arrangements.deliver, arrangements.reject)
        if isinstance(placer, StrataPlacer):
            divisions = {name: opened.division for name, opened in self._inputs.items()}
            placer.readers = {name: [p.node for p in each.portions] for name, each in divisions.items()}

    @property
    def rows(self) -> int:
        return self.sources.rows(self.sources.readings).total()

    def run(self) -> dict[str, Any]:
        """Gives the deployment's last status."""
        ledger = self._arranged.ledger
        if ledger is not None:
            self._resume(ledger)
        lost = [node for opened in self._inputs.values() for node in opened.division.lost]
        if lost and self._saved.layout is None:
            raise DataError(
                f"{lost[0]} is lost, so it cannot be asked for its files. Run again once it is back."
            )
        doubt = None
        while True:
            try:
                if doubt is not None:
                    self.sources.resolve(doubt)
                doubt = None
                return self._epoch()
            except Doubt as raised:
                doubt = raised
            except (Reread, AllRejected):
                # The same files would end the same way.
                if ledger is not None:
                    ledger.clear()
                raise
            except WorkerLost as lost:
                self._losses += 1
                self.recoveries += 1
                if self._losses > MOST_LOSSES:
                    raise DataError(f"Workers keep dying before a checkpoint. Last: {lost}") from None
                self.coordinator.pool.regroup()

    def _epoch(self) -> dict[str, Any]:
        coordinator = self.coordinator
        before = self._layout or self._saved.layout
        layout = self._placer.place(self.plan, coordinator.pool.workers, before)
        if before is not None:
            # A query that has missed some of the input cannot give its answer any more.
            missed = dict.fromkeys([*before.suspended, *layout.suspended])
            if missed.keys() != set(layout.suspended):
                running = replace(layout, suspended=tuple(missed)).running(self.plan)
                layout = self._placer.place(running, coordinator.pool.workers, before)
            layout = replace(layout, suspended=tuple(dict.fromkeys([*missed, *layout.suspended])))
        if self._layout is None and before is not None:
            layout = before = self._rescaled(layout)
        self.sources.seat_readers(layout, after_loss=self.recoveries > 0)
        report_change(before, layout)
        self._layout = layout
        self._start(layout, dict(self.sources.first_orders(layout, self._arranged.until)))
        self._checkpoint_due = self._arranged.clock() + self._arranged.checkpoint_seconds
        self._read_all()
        status = coordinator.status()
        self._output.add(coordinator.take_results())
        self.sources.note(self.sources.readings)
        self._output.hand_on(self._take_commit(None))
        self._output.require_rows(self.sources.was_accepted)
        return status

    def _start(self, layout: Layout, orders: Mapping[str, Order] | None = None) -> None:
        self.coordinator.start(self.plan, layout, self._saved, self._arranged.wanted, orders=orders)
        self._output.begin(layout.deployment)

    def _rescaled(self, layout: Layout) -> Layout:
        """For a run that goes on with other workers. Its replicas first work off what they hold."""
        coordinator = self.coordinator
        wanted = self._placer.redivide(self.plan, coordinator.pool.workers, layout)
        if wanted.divides_anew(layout):
            self._start(layout)
            coordinator.settle()
            self._checkpoint_began = self._arranged.clock()
            coordinator.begin_checkpoint()
            while (cut := coordinator.take_checkpoint()) is None:
                coordinator.listen()
            self._commit(cut)
            if (divided := rescaled(self._saved, self.plan, wanted, live=False)) is None:
                return layout
            self._saved = divided
        return wanted

    def _read_all(self) -> None:
        """The workers read by themselves. The driver takes their results, and steps in at a deadlock."""
        coordinator, arranged, output = self.coordinator, self._arranged, self._output
        while coordinator.busy or coordinator.relax() or coordinator.stuck_at is not None:
            if not coordinator.busy:
                coordinator.break_deadlock()
            if coordinator.stuck_at is not None:
                coordinator.hurry()
            rejects = cast(list[Reject], coordinator.listen())
            if rejects and arranged.strict:
                arranged.reject(rejects[0])
            output.add(coordinator.results, rejects)
            coordinator.results.clear()
            if (cut := coordinator.take_checkpoint()) is not None:
                self._commit(cut)
            elif coordinator.busy and not coordinator.is_checkpointing:
                self._merge_or_checkpoint()
            arranged.on_progress(self)

    def _merge_or_checkpoint(self) -> None:
        """Results are put in order while the workers go on, so that little is left for the end."""
        now, workers = self._arranged.clock(), len(self.coordinator.reports)
        if now >= self._checkpoint_due or self._output.uncommitted > _MOST_HELD_ROWS * workers:
            self._checkpoint_began = now
            self.coordinator.begin_checkpoint()
        elif self._output.unmerged > _ROWS_PER_MERGE and len(readings := self.sources.readings) == workers:
            self._output.merge(_watermarks(readings))

    def _commit(self, cut: Cut) -> None:
        self._saved, units = cut.checkpoint, cut.checkpoint.units
        parts = [units.pop(key) for key in list(units) if key.startswith(READING)]
        readings = [msgspec.msgpack.decode(part, type=Reading) for part in parts]
        if self.sources.note(readings):
            self._losses = 0
        self._output.add(cut.results)
        output = self._take_commit(_watermarks(readings))
        if (ledger := self._arranged.ledger) is not None:
            saved = {"deployment": self._saved.to_state(), "manifest": self._manifest}
            saved |= {"early": self._output.early, **self.sources.to_state()}
            ledger.commit(self._fingerprint, saved, output)
        self._output.hand_on(output)
        self.checkpoints += 1
        pause = (self._arranged.clock() - self._checkpoint_began) / _CHECKPOINT_SHARE
        seconds = self._arranged.checkpoint_seconds
        self._checkpoint_due = self._arranged.clock() + max(seconds, min(pause, 10 * seconds))

    def _take_commit(self, watermarks: Mapping[str, int] | None) -> State:
        self._output.merge(watermarks)
        return self._output.take_commit({name: opened.numbers for name, opened in self._inputs.items()})

    def _resume(self, ledger: Ledger) -> None:
        arranged, plan = self._arranged, self.plan
        manifest, files = Manifest.of(plan), [opened.identity() for opened in self._inputs.values()]
        sources = sorted((source.name, str(source.schema)) for source in plan.sources)
        described = sources, sorted(manifest.outline().items()), files, sorted(arranged.wanted)
        self._fingerprint = hashlib.sha256(repr((*described, arranged.until)).encode()).hexdigest()
        self._manifest = manifest.to_state()
        if (saved := ledger.peek()) is not None:
            saved = run_checkpoint(saved, plan, files, arranged.wanted, self._fingerprint)
        lost = [node for opened in self._inputs.values() for node in opened.division.lost]
        if lost and saved is not None and saved["fingerprint"] != self._fingerprint:
            raise DataError(
                f"{lost[0]} is lost, and the other nodes' files are not those of the checkpoint. "
                "The checkpoint is kept: run the same command once the node is back."
            )
        if (saved := ledger.load(saved, self._fingerprint)) is None:
            return
        checkpoint = Checkpoint.from_state(saved["deployment"])
        transfer = transfer_of(checkpoint, Manifest.from_state(saved["manifest"]), plan)
        checkpoint = carried_checkpoint(checkpoint, transfer)
        if reset := transfer.changes().reset:
            _log.warning("The checkpoint does not fit %s any more. Starting afresh.", ", ".join(reset))
            ledger.clear()
            return
        self._saved, self._output.early = checkpoint, saved.get("early", {})
        self.sources.restore(saved)
        _log.warning("Going on from the checkpoint, after %s events.", f"{self.rows:,}")
        for output in ledger.commits():
            self._output.hand_on(output)


def _watermarks(readings: Iterable[Reading]) -> dict[str, int]:
    """By query, the lowest among its units."""
    pairs = sorted((pair for reading in readings for pair in reading.watermarks), reverse=True)
    return dict(pairs)
