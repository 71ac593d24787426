"""A run to the end of its files on a fleet of workers.

Results and rejects are handed on only together with a checkpoint. After a loss, what came since is dropped
and made again, so nothing is lost and nothing comes twice.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from gridcep.connectors.files.input import Reread
from gridcep.model.errors import DataError
from gridcep.model.events import Reject
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.ends import Deliver
from gridcep.node.messages import End, Message, Watermark
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.coordinator import MOST_LOSSES, Checkpoint, Coordinator
from gridcep.runtime.cluster.ledger import Ledger
from gridcep.runtime.cluster.placers import Placer
from gridcep.runtime.cluster.readers import Progress, Reading
from gridcep.runtime.cluster.remote_input import RemoteInput
from gridcep.runtime.cluster.reports import report_change
from gridcep.runtime.cluster.share import Share
from gridcep.runtime.cluster.worker import WorkerLost

_log = logging.getLogger(__name__)

_MOST_HELD_ROWS = 1_000_000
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
        self._saved_progress = {s.name: Progress(done=s.name not in self._inputs) for s in plan.sources}
        self.progress = dict(self._saved_progress)
        self._tables = {source.name for source in plan.sources if source.is_table}
        self._reading: set[str] = set()
        self._rejects: list[Reject] = []
        self._losses = 0
        self._checkpoint_due = 0.0
        self._fingerprint = ""

    @property
    def rows(self) -> int:
        return sum(progress.rows for progress in self.progress.values())

    def run(self) -> dict[str, Any]:
        """Gives the deployment's last status."""
        ledger = self._arranged.ledger
        if ledger is not None:
            self._resume(ledger)
        while True:
            try:
                return self._incarnation()
            except Reread:
                if ledger is not None:
                    ledger.clear()
                raise
            except WorkerLost as lost:
                self._losses += 1
                self.recoveries += 1
                if self._losses > MOST_LOSSES:
                    raise DataError(f"Workers keep dying before a checkpoint. Last: {lost}") from None
                self.coordinator.fleet.regroup()

    def _incarnation(self) -> dict[str, Any]:
        coordinator = self.coordinator
        before = coordinator.layout if self._losses else self._saved.layout
        layout = self._placer.place(self.plan, coordinator.fleet.workers, before)
        if before is not None:
            # A query that has missed some of the input cannot give its answer any more.
            missed = dict.fromkeys([*before.suspended, *layout.suspended])
            if missed.keys() != set(layout.suspended):
                running = replace(layout, suspended=tuple(missed)).running(self.plan)
                layout = self._placer.place(running, coordinator.fleet.workers, before)
            layout = replace(layout, suspended=tuple(dict.fromkeys([*missed, *layout.suspended])))
        report_change(before, layout)
        coordinator.start(self.plan, layout, self._saved, self._arranged.wanted)
        for stream, opened in self._inputs.items():
            if not self._saved_progress[stream].done:
                opened.follow(layout.entries[stream])
        self.progress, self._rejects, self._reading = dict(self._saved_progress), [], set()
        self._checkpoint_due = time.monotonic() + self._arranged.checkpoint_seconds
        self._read_all()
        self._finish()
        status = coordinator.status()
        self._hand_on(self._take_output())
        return status

    def _read_all(self) -> None:
        coordinator = self.coordinator
        self._end_tables(name for name in self._tables if self.progress[name].done)
        while not all(progress.done for progress in self.progress.values()):
            due = self._is_checkpoint_due()
            for stream in () if due else self._streams_to_read():
                self._reading.add(stream)
                order = partial(Share.read, stream=stream, after=self.progress[stream])
                coordinator.tell(coordinator.layout.entries[stream], order)
            if coordinator.fleet.busy:
                for reading in coordinator.listen():
                    assert isinstance(reading, Reading)
                    self._note(reading)
                self._arranged.on_progress(self)
            elif due:
                self._checkpoint()
            else:
                coordinator.break_standstill()
                coordinator.settle()

    def _streams_to_read(self) -> list[str]:
        """Tables first, and then only the streams that are furthest behind, so that none waits long."""
        waiting = {name: progress.watermark for name, progress in self.progress.items() if not progress.done}
        if tables := self._tables & waiting.keys():
            return sorted(tables - self._reading)
        behind = min(waiting.values())
        return [
            name
            for name, watermark in waiting.items()
            if watermark == behind and name not in self._reading and not self.coordinator.backlog(name)
        ]

    def _note(self, reading: Reading) -> None:
        stream = reading.stream
        self._reading.remove(stream)
        self.progress[stream] = reading.progress
        self._inputs[stream].fraction_read = reading.progress.fraction
        if reading.rejects and self._arranged.strict:
            self._arranged.reject(reading.rejects[0])
        self._rejects += reading.rejects
        if stream in self._tables:
            self._end_tables([stream] if reading.progress.done else [])
            return
        # A stream that has ended keeps pace with the others.
        ended = [name for name, each in self.progress.items() if each.done and name not in self._tables]
        self.coordinator.feed((name, Watermark(self._latest())) for name in ended)

    def _latest(self) -> int:
        streams = (each for name, each in self.progress.items() if name not in self._tables)
        return max((progress.watermark for progress in streams), default=BEGINNING)

    def _end_tables(self, names: Iterable[str]) -> None:
        marks: list[Message] = [Watermark(FOREVER), End()]
        self.coordinator.feed((name, mark) for name in names for mark in marks)

    def _finish(self) -> None:
        """Time stops at the last event, or at `until` if that is later."""
        coordinator, until = self.coordinator, self._arranged.until
        marks: list[Message] = [Watermark(max(self._latest(), BEGINNING if until is None else until)), End()]
        coordinator.feed((name, mark) for name in self.progress if name not in self._tables for mark in marks)
        coordinator.settle()
        while coordinator.stuck_at is not None:
            coordinator.break_standstill()
            coordinator.settle()

    def _is_checkpoint_due(self) -> bool:
        held = len(self._rejects) + sum(batch.num_rows for _, batch in self.coordinator.results)
        due = time.monotonic() >= self._checkpoint_due or held > _MOST_HELD_ROWS
        return due and self.progress != self._saved_progress

    def _checkpoint(self) -> None:
        started = time.monotonic()
        self._saved, self._saved_progress = self.coordinator.checkpoint(), dict(self.progress)
        output = self._take_output()
        if (ledger := self._arranged.ledger) is not None:
            state = {"deployment": self._saved.to_state(), "progress": msgspec.to_builtins(self.progress)}
            ledger.commit(self._fingerprint, state, output)
        self._hand_on(output)
        self.checkpoints += 1
        self._losses = 0
        pause = (time.monotonic() - started) / _CHECKPOINT_SHARE
        seconds = self._arranged.checkpoint_seconds
        self._checkpoint_due = time.monotonic() + max(seconds, min(pause, 10 * seconds))

    def _take_output(self) -> State:
        rejects, self._rejects = self._rejects, []
        results = {query.name: batch for query, batch in self.coordinator.take_results()}
        return {"results": results, "rejects": msgspec.to_builtins(rejects)}

    def _hand_on(self, output: State) -> None:
        for reject in msgspec.convert(output["rejects"], list[Reject]):
            self._arranged.reject(reject)
        for name, batch in output["results"].items():
            self._arranged.deliver(self.plan.query(name), batch)

    def _resume(self, ledger: Ledger) -> None:
        arranged, plan = self._arranged, self.plan
        described = (
            [(stage.id, str(stage.schema)) for stage in plan.stages],
            [(opened.files, opened.stamps()) for opened in self._inputs.values()],
            [(name, plan.query(name).stage.id) for name in sorted(arranged.wanted)],
        )
        self._fingerprint = hashlib.sha256(repr(described).encode()).hexdigest()
        if (saved := ledger.load(self._fingerprint)) is None:
            return
        self._saved = Checkpoint.from_state(saved["deployment"])
        self.progress = self._saved_progress = msgspec.convert(saved["progress"], dict[str, Progress])
        _log.warning("Going on from the checkpoint, after %s events.", f"{self.rows:,}")
        for output in ledger.commits():
            self._hand_on(output)
