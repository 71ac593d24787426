"""The driver's side of reading in a run over files: who reads on, and whose events go in next."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import msgspec

from gridcep.model.events import Reject
from gridcep.model.state import State
from gridcep.model.time import BEGINNING, FOREVER
from gridcep.node.messages import End, Mark, Watermark
from gridcep.plan.graph import Plan
from gridcep.runtime.cluster.coordinator import Coordinator
from gridcep.runtime.cluster.files.dealer import Dealer, total
from gridcep.runtime.cluster.files.readers import Doubt, Progress
from gridcep.runtime.cluster.files.remote_input import RemoteInput
from gridcep.runtime.cluster.files.share import Feeding, FileShare, Offer, Turn
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.share import Report, Share
from gridcep.runtime.cluster.worker import Worker


class Supply:
    def __init__(self, plan: Plan, inputs: Mapping[str, RemoteInput], coordinator: Coordinator) -> None:
        self.plan, self.coordinator, self._inputs = plan, coordinator, inputs
        # By stream, how far each portion had come at the last checkpoint.
        self._saved_portions = {source.name: [Progress(done=True)] for source in plan.sources}
        for name, opened in self._inputs.items():
            self._saved_portions[name] = [Progress()] * len(opened.division.portions)
        self.progress = self._saved_progress()
        self._tables = {source.name for source in plan.sources if source.is_table}
        self._dealers: dict[str, Dealer] = {}
        self.rejects: list[Reject] = []
        # By stream, the labels of the files that had a good row. Those of a portion come once it is read.
        self.accepted_from: dict[str, set[str]] = {name: set() for name in inputs}

    @property
    def is_done(self) -> bool:
        return all(self.progress[name].done for name in self._dealers)

    @property
    def has_moved(self) -> bool:
        """Since it was last saved."""
        return self.progress != self._saved_progress()

    def save(self) -> State:
        """At rest. The next epoch begins here."""
        self._saved_portions |= {name: dealer.portions for name, dealer in self._dealers.items()}
        return {
            "portions": msgspec.to_builtins(self._saved_portions),
            "inputs": {name.casefold(): opened.to_state() for name, opened in self._inputs.items()},
            "accepted_from": {name: sorted(labels) for name, labels in self.accepted_from.items()},
        }

    def restore(self, saved: State) -> None:
        self._saved_portions = msgspec.convert(saved["portions"], dict[str, list[Progress]])
        for name, opened in self._inputs.items():
            # An older checkpoint knows only which portions had one.
            labels, portions = opened.division.labels(), opened.division.portions
            read = (each for each, at in zip(portions, self._saved_portions[name], strict=True) if at.rows)
            guess = (labels[index] for portion in read for index in portion.files)
            self.accepted_from[name] = set(saved.get("accepted_from", {}).get(name, guess))
        self.progress = self._saved_progress()

    def take_rejects(self) -> list[Reject]:
        """By file and line, since readers report in any order."""
        rejects, self.rejects = sorted(self.rejects, key=self._origin), []
        return rejects

    def end(self, until: int | None) -> None:
        """Time stops at the last event, or at `until` if that is later."""
        last = Watermark(max(self._latest(), BEGINNING if until is None else until))
        self._mark((name for name in self.progress if name not in self._tables), [last, End()])

    def resolve(self, doubt: Doubt) -> None:
        source = self.plan.source(doubt.stream)
        opened = self._inputs[source.name]
        opened.follow(opened.workers)
        opened.resolve(doubt, source)

    def seat_readers(self, layout: Layout) -> None:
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

    def begin(self, layout: Layout) -> None:
        """Once the epoch has started."""
        coordinator, wired = self.coordinator, layout.wired
        self.rejects, self._dealers = [], {}
        feedings: dict[str, dict[str, Feeding]] = {worker: {} for worker in coordinator.pool.workers}
        for routing in wired.routings:
            stream, saved = routing.stream, self._saved_portions[routing.stream]
            units = {unit: wired.by_name[unit].node for unit in routing.units}
            opened = self._inputs.get(stream)
            # Each source unit passes a watermark on to every replica, which takes a call.
            readers, sparing = opened.workers if opened else [""], bool(layout.keyed)
            self._dealers[stream] = Dealer(stream, readers, units, saved, sparing=sparing)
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
        coordinator.pool.ask({worker: partial(_begin, feedings=own) for worker, own in feedings.items()})
        self.progress = self._saved_progress()
        self._end_tables(name for name in self._tables if self.progress[name].done)

    def _saved_progress(self) -> dict[str, Progress]:
        return {name: total(portions) for name, portions in self._saved_portions.items()}

    def give_orders(self) -> None:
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

    def note(self, answer: object) -> None:
        if isinstance(answer, str):
            self._dealers[answer].note_answer()
            return
        assert isinstance(answer, Offer)
        self.accepted_from[answer.stream] |= answer.accepted_from
        self.rejects += self._dealers[answer.stream].hear(answer)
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

    def _origin(self, reject: Reject) -> tuple[str, int, int]:
        return reject.stream, self._inputs[reject.stream].numbers[reject.place.file], reject.place.line


def _begin(worker: Worker, feedings: Mapping[str, Feeding]) -> None:
    _of_files(worker.share).begin(feedings)


def _read(share: Share, stream: str, number: int) -> Offer:
    return _of_files(share).read(stream, number)


def _play(share: Share, turn: Turn) -> str:
    return _of_files(share).play(turn)


def _of_files(share: Share | None) -> FileShare:
    assert isinstance(share, FileShare)
    return share
