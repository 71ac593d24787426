"""A run to the end of its files on a pool of workers.

Results and rejects are handed on only together with a checkpoint. After a loss, what came since is dropped
and made again, so nothing is lost and nothing comes twice.
"""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import msgspec

from gridcep.compat.formats import run_checkpoint
from gridcep.connectors.files.input import Reread
from gridcep.model.errors import DataError
from gridcep.model.events import Batch, Reject
from gridcep.model.state import State
from gridcep.node.ends import Deliver
from gridcep.plan.graph import Plan, Query
from gridcep.runtime.cluster.carry import carried_checkpoint, transfer_of
from gridcep.runtime.cluster.checkpoint import Checkpoint, Cut
from gridcep.runtime.cluster.coordinator import MOST_LOSSES, Coordinator
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.cluster.files.readers import Doubt
from gridcep.runtime.cluster.files.remote_input import RemoteInput
from gridcep.runtime.cluster.files.share import READING, Reading
from gridcep.runtime.cluster.files.supply import Supply
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.placers import Placer, StrataPlacer
from gridcep.runtime.cluster.reports import report_change
from gridcep.runtime.cluster.rescaling import rescaled
from gridcep.runtime.cluster.worker import WorkerLost
from gridcep.runtime.job import AllRejected
from gridcep.state.manifest import Manifest

_log = logging.getLogger(__name__)

# Results and rejects that wait for a checkpoint, for each worker.
_MOST_HELD_ROWS = 250_000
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
        self.supply = Supply(plan, self._inputs, coordinator)
        self._layout: Layout | None = None
        self._losses = 0
        self._checkpoint_due = self._checkpoint_began = 0.0
        # Those that no checkpoint covers yet.
        self._rejects: list[Reject] = []
        self._fingerprint = ""
        self._manifest: State = {}
        # By stream and file.
        self._rejected: Counter[tuple[str, str]] = Counter()
        self._first_rejects: dict[tuple[str, str], Reject] = {}
        if isinstance(placer, StrataPlacer):
            divisions = {name: opened.division for name, opened in self._inputs.items()}
            placer.readers = {name: [p.node for p in each.portions] for name, each in divisions.items()}

    @property
    def rows(self) -> int:
        return self.supply.rows(self.supply.readings).total()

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
                    self.supply.resolve(doubt)
                doubt = None
                return self._epoch()
            except Doubt as raised:
                doubt = raised
            except Reread:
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
        self.supply.seat_readers(layout)
        report_change(before, layout)
        self._layout = layout
        coordinator.start(self.plan, layout, self._saved, self._arranged.wanted)
        self.supply.begin(layout, self._arranged.until)
        self._rejects = []
        self._checkpoint_due = self._arranged.clock() + self._arranged.checkpoint_seconds
        self._read_all()
        status = coordinator.status()
        self.supply.note(self.supply.readings)
        self._hand_on(self._take_output(coordinator.take_results()))
        self._require_rows()
        return status

    def _rescaled(self, layout: Layout) -> Layout:
        """For a run that goes on with other workers. Its replicas first work off what they hold."""
        coordinator = self.coordinator
        wanted = self._placer.redivide(self.plan, coordinator.pool.workers, layout)
        if wanted.divides_anew(layout):
            coordinator.start(self.plan, layout, self._saved, self._arranged.wanted)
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

    def _require_rows(self) -> None:
        """As in a run on one machine. The checkpoint goes, since the same files would end the same way."""
        for (stream, file), first in self._first_rejects.items():
            if not any(file in at.accepted_from for at in self.supply.saved[stream].portions):
                if self._arranged.ledger is not None:
                    self._arranged.ledger.clear()
                lost = f"Every row of this file was rejected, {self._rejected[stream, file]:,} in all."
                raise AllRejected(f"{lost} The first: {first.cause}", first.place)

    def _read_all(self) -> None:
        """The workers read by themselves. The driver takes their results, and steps in at a deadlock."""
        coordinator, arranged = self.coordinator, self._arranged
        while coordinator.busy or coordinator.relax() or coordinator.stuck_at is not None:
            if not coordinator.busy:
                coordinator.break_deadlock()
            if coordinator.stuck_at is not None:
                coordinator.hurry()
            self._rejects += cast(list[Reject], coordinator.listen())
            if self._rejects and arranged.strict:
                arranged.reject(self._rejects[0])
            if (cut := coordinator.take_checkpoint()) is not None:
                self._commit(cut)
            elif coordinator.busy and not coordinator.is_checkpointing and self._is_checkpoint_due():
                self._checkpoint_began = self._arranged.clock()
                coordinator.begin_checkpoint()
            arranged.on_progress(self)

    def _is_checkpoint_due(self) -> bool:
        coordinator = self.coordinator
        held = len(self._rejects) + sum(batch.num_rows for _, batch in coordinator.results)
        return self._arranged.clock() >= self._checkpoint_due or held > _MOST_HELD_ROWS * len(
            coordinator.reports
        )

    def _commit(self, cut: Cut) -> None:
        self._saved, units = cut.checkpoint, cut.checkpoint.units
        readings = [units.pop(key) for key in list(units) if key.startswith(READING)]
        if self.supply.note([msgspec.msgpack.decode(data, type=Reading) for data in readings]):
            self._losses = 0
        output = self._take_output(cut.results)
        if (ledger := self._arranged.ledger) is not None:
            saved = {"deployment": self._saved.to_state(), "manifest": self._manifest}
            ledger.commit(self._fingerprint, saved | self.supply.to_state(), output)
        self._hand_on(output)
        self.checkpoints += 1
        pause = (self._arranged.clock() - self._checkpoint_began) / _CHECKPOINT_SHARE
        seconds = self._arranged.checkpoint_seconds
        self._checkpoint_due = self._arranged.clock() + max(seconds, min(pause, 10 * seconds))

    def _take_output(self, results: Iterable[tuple[Query, Batch]]) -> State:
        """Rejects go by file and line, since readers report in any order."""
        rejects, self._rejects = self._rejects, []
        rejects.sort(key=lambda r: (r.stream, self._inputs[r.stream].numbers[r.place.file], r.place.line))
        return {"results": {q.name: batch for q, batch in results}, "rejects": msgspec.to_builtins(rejects)}

    def _hand_on(self, output: State) -> None:
        for reject in msgspec.convert(output["rejects"], list[Reject]):
            self._rejected[reject.stream, reject.place.file] += 1
            self._first_rejects.setdefault((reject.stream, reject.place.file), reject)
            self._arranged.reject(reject)
        for name, batch in output["results"].items():
            self._arranged.deliver(self.plan.query(name), batch)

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
        self._saved = checkpoint
        self.supply.restore(saved)
        _log.warning("Going on from the checkpoint, after %s events.", f"{self.rows:,}")
        for output in ledger.commits():
            self._hand_on(output)
