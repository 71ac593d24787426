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
from gridcep.node.messages import End, Mark, Watermark
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.coordinator import MOST_LOSSES, Checkpoint, Coordinator
from gridcep.runtime.cluster.dealer import Dealer, total
from gridcep.runtime.cluster.file_share import Feeding, FileShare, Offer, Turn
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.ledger import Ledger
from gridcep.runtime.cluster.placers import Placer, StrataPlacer
from gridcep.runtime.cluster.readers import Doubt, Progress
from gridcep.runtime.cluster.remote_input import RemoteInput
from gridcep.runtime.cluster.reports import report_change
from gridcep.runtime.cluster.share import Report, Share
from gridcep.runtime.cluster.worker import Worker, WorkerLost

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
        # By stream, how far each portion had come at the last checkpoint.
        self._saved_portions = {source.name: [Progress(done=True)] for source in plan.sources}
        for name, opened in self._inputs.items():
            self._saved_portions[name] = [Progress()] * len(opened.division.portions)
        self.progress = self._saved_progress()
        self._tables = {source.name for source in plan.sources if source.is_table}
        self._dealers: dict[str, Dealer] = {}
        self._rejects: list[Reject] = []
        self._layout: Layout | None = None
        self._losses = 0
        self._checkpoint_due = 0.0
        self._fingerprint = ""
        if isinstance(placer, StrataPlacer):
            divisions = {name: opened.division for name, opened in self._inputs.items()}
            placer.readers = {name: [p.node for p in each.portions] for name, each in divisions.items()}

    @property
    def rows(self) -> int:
        return sum(progress.rows for progress in self.progress.values())

    def run(self) -> dict[str, Any]:
        """Gives the deployment's last status."""
        ledger = self._arranged.ledger
        if ledger is not None:
            self._resume(ledger)
        doubt = None
        while True:
            try:
                if doubt is not None:
                    self._resolve(doubt)
                doubt = None
                return self._incarnation()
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
                self.coordinator.fleet.regroup()

    def _resolve(self, doubt: Doubt) -> None:
        source = self.plan.source(doubt.stream)
        opened = self._inputs[source.name]
        opened.follow(opened.workers)
        opened.resolve(doubt, source)

    def _incarnation(self) -> dict[str, Any]:
        coordinator = self.coordinator
        before = self._layout or self._saved.layout
        layout = self._placer.place(self.plan, coordinator.fleet.workers, before)
        if before is not None:
            # A query that has missed some of the input cannot give its answer any more.
            missed = dict.fromkeys([*before.suspended, *layout.suspended])
            if missed.keys() != set(layout.suspended):
                running = replace(layout, suspended=tuple(missed)).running(self.plan)
                layout = self._placer.place(running, coordinator.fleet.workers, before)
            layout = replace(layout, suspended=tuple(dict.fromkeys([*missed, *layout.suspended])))
        self._seat_readers(layout)
        report_change(before, layout)
        self._layout = layout
        coordinator.start(self.plan, layout, self._saved, self._arranged.wanted)
        self._begin_reading(layout)
        self._checkpoint_due = time.monotonic() + self._arranged.checkpoint_seconds
        self._read_all()
        self._finish()
        status = coordinator.status()
        self._hand_on(self._take_output())
        return status

    def _seat_readers(self, layout: Layout) -> None:
        """Each goes beside its producer's source unit, if its files can be seen from there."""
        wired = layout.wired
        for routing in (routing for routing in wired.routings if routing.stream in self._inputs):
            opened, saved = self._inputs[routing.stream], self._saved_portions[routing.stream]
            beside = {
                node: wired.by_name[u].node for node, u in zip(routing.producers, routing.units, strict=True)
            }
            portions = zip(opened.division.portions, opened.workers, saved, strict=True)
            opened.follow(
                [None if at.done else beside.get(each.node, worker) for each, worker, at in portions]
            )

    def _begin_reading(self, layout: Layout) -> None:
        coordinator, wired = self.coordinator, layout.wired
        self._rejects, self._dealers = [], {}
        feedings: dict[str, dict[str, Feeding]] = {worker: {} for worker in coordinator.fleet.workers}
        for routing in wired.routings:
            stream, saved = routing.stream, self._saved_portions[routing.stream]
            units = {unit: wired.by_name[unit].node for unit in routing.units}
            opened = self._inputs.get(stream)
            self._dealers[stream] = Dealer(stream, opened.workers if opened else [""], units, saved)
            if opened is None or total(saved).done:
                continue
            briefs, division = opened.briefs(self.plan.source(stream)), opened.division
            homes = [portion.node if division.is_own else None for portion in division.portions]
            for worker, own in feedings.items():
                unread = [n for n, at in enumerate(saved) if opened.workers[n] == worker and not at.done]
                own[stream] = Feeding(
                    opened.workers, {n: replace(briefs[n], after=saved[n]) for n in unread}, homes
                )
                if unread:
                    # A reader's worker may have no unit.
                    coordinator.reports.setdefault(worker, Report())
        coordinator.fleet.ask({worker: partial(_begin, feedings=own) for worker, own in feedings.items()})
        self.progress = self._saved_progress()

    def _saved_progress(self) -> dict[str, Progress]:
        return {name: total(portions) for name, portions in self._saved_portions.items()}

    def _read_all(self) -> None:
        coordinator = self.coordinator
        self._end_tables(name for name in self._tables if self.progress[name].done)
        while not all(self.progress[name].done for name in self._dealers):
            if not (due := self._is_checkpoint_due()):
                self._give_orders()
            if coordinator.fleet.busy:
                for answer in coordinator.listen():
                    self._note(answer)
                self._arranged.on_progress(self)
            elif due:
                self._checkpoint()
            else:
                coordinator.break_standstill()
                coordinator.settle()

    def _give_orders(self) -> None:
        for stream in self._streams_to_deal():
            if turns := self._dealers[stream].deal():
                self._play(turns)
                self._note_progress(stream)
                self._keep_pace(stream)
        for stream, dealer in self._dealers.items():
            for worker, number in dealer.reads():
                self.coordinator.tell(worker, partial(_read, stream=stream, number=number))

    def _streams_to_deal(self) -> list[str]:
        """Tables first, and then only the streams that are furthest behind, so that none waits long."""
        waiting = {
            name: self.progress[name].watermark for name in self._dealers if not self.progress[name].done
        }
        if tables := self._tables & waiting.keys():
            return sorted(tables)
        behind = min(waiting.values())
        return [
            name for name, mark in waiting.items() if mark == behind and not self.coordinator.backlog(name)
        ]

    def _note(self, answer: object) -> None:
        if isinstance(answer, str):
            self._dealers[answer].note_answer()
            return
        assert isinstance(answer, Offer)
        rejects = self._dealers[answer.stream].hear(answer)
        if rejects and self._arranged.strict:
            self._arranged.reject(rejects[0])
        self._rejects += rejects
        self._note_progress(answer.stream)

    def _note_progress(self, stream: str) -> None:
        self.progress[stream] = total(self._dealers[stream].portions)
        self._inputs[stream].note_fraction(self.progress[stream].fraction)

    def _keep_pace(self, stream: str) -> None:
        """A stream that has ended keeps pace with the others."""
        if stream in self._tables:
            self._end_tables([stream] if self.progress[stream].done else [])
            return
        ended = [name for name, each in self.progress.items() if each.done and name not in self._tables]
        self._mark(ended, [Watermark(self._latest())])

    def _mark(self, streams: Iterable[str], marks: list[Mark]) -> None:
        for stream in streams:
            if stream in self._dealers:
                self._play(self._dealers[stream].mark(marks))

    def _play(self, turns: Mapping[str, Turn]) -> None:
        for worker, turn in turns.items():
            self.coordinator.tell(worker, partial(_play, turn=turn))

    def _latest(self) -> int:
        streams = (each for name, each in self.progress.items() if name not in self._tables)
        return max((progress.watermark for progress in streams), default=BEGINNING)

    def _end_tables(self, names: Iterable[str]) -> None:
        self._mark(names, [Watermark(FOREVER), End()])

    def _finish(self) -> None:
        """Time stops at the last event, or at `until` if that is later."""
        coordinator, until = self.coordinator, self._arranged.until
        last = Watermark(max(self._latest(), BEGINNING if until is None else until))
        self._mark((name for name in self.progress if name not in self._tables), [last, End()])
        coordinator.settle()
        while coordinator.stuck_at is not None:
            coordinator.break_standstill()
            coordinator.settle()

    def _is_checkpoint_due(self) -> bool:
        held = len(self._rejects) + sum(batch.num_rows for _, batch in self.coordinator.results)
        due = time.monotonic() >= self._checkpoint_due or held > _MOST_HELD_ROWS
        return due and self.progress != self._saved_progress()

    def _checkpoint(self) -> None:
        started = time.monotonic()
        self._saved = self.coordinator.checkpoint()
        self._saved_portions |= {name: dealer.portions for name, dealer in self._dealers.items()}
        output = self._take_output()
        if (ledger := self._arranged.ledger) is not None:
            state = {
                "deployment": self._saved.to_state(),
                "progress": msgspec.to_builtins(self.progress),
                "portions": msgspec.to_builtins(self._saved_portions),
                "inputs": {name.casefold(): opened.to_state() for name, opened in self._inputs.items()},
            }
            ledger.commit(self._fingerprint, state, output)
        self._hand_on(output)
        self.checkpoints += 1
        self._losses = 0
        pause = (time.monotonic() - started) / _CHECKPOINT_SHARE
        seconds = self._arranged.checkpoint_seconds
        self._checkpoint_due = time.monotonic() + max(seconds, min(pause, 10 * seconds))

    def _take_output(self) -> State:
        # Readers report in any order.
        rejects, self._rejects = sorted(self._rejects, key=self._origin), []
        results = {query.name: batch for query, batch in self.coordinator.take_results()}
        return {"results": results, "rejects": msgspec.to_builtins(rejects)}

    def _origin(self, reject: Reject) -> tuple[str, int, int]:
        return reject.stream, self._inputs[reject.stream].numbers[reject.place.file], reject.place.line

    def _hand_on(self, output: State) -> None:
        for reject in msgspec.convert(output["rejects"], list[Reject]):
            self._arranged.reject(reject)
        for name, batch in output["results"].items():
            self._arranged.deliver(self.plan.query(name), batch)

    def _resume(self, ledger: Ledger) -> None:
        arranged, plan = self._arranged, self.plan
        described = (
            [(stage.id, str(stage.schema)) for stage in plan.stages],
            [opened.identity() for opened in self._inputs.values()],
            [(name, plan.query(name).stage.id) for name in sorted(arranged.wanted)],
        )
        self._fingerprint = hashlib.sha256(repr(described).encode()).hexdigest()
        lost = [node for opened in self._inputs.values() for node in opened.division.lost]
        if lost and (ledger.peek() or {}).get("fingerprint") != self._fingerprint:
            raise DataError(
                f"{lost[0]} is lost, and the other nodes' files are not those of the checkpoint. "
                "The checkpoint is kept: run the same command once the node is back."
            )
        if (saved := ledger.load(self._fingerprint)) is None:
            return
        self._saved = Checkpoint.from_state(saved["deployment"])
        # In the first format every input was one portion.
        portions = saved.get("portions") or {name: [at] for name, at in saved["progress"].items()}
        self._saved_portions = msgspec.convert(portions, dict[str, list[Progress]])
        self.progress = self._saved_progress()
        _log.warning("Going on from the checkpoint, after %s events.", f"{self.rows:,}")
        for output in ledger.commits():
            self._hand_on(output)


def _begin(worker: Worker, feedings: Mapping[str, Feeding]) -> None:
    _of_files(worker.share).begin(feedings)


def _read(share: Share, stream: str, number: int) -> Offer:
    return _of_files(share).read(stream, number)


def _play(share: Share, turn: Turn) -> str:
    return _of_files(share).play(turn)


def _of_files(share: Share | None) -> FileShare:
    assert isinstance(share, FileShare)
    return share
