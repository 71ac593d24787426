"""The driver's side of reading in a run over files: who reads what, and from where after a checkpoint."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

import msgspec

from gridcep.compat.formats import reading_state
from gridcep.model.state import State
from gridcep.model.time import BEGINNING
from gridcep.plan.graph import Plan
from gridcep.plan.ties import needs_numbers
from gridcep.runtime.cluster.coordinator import Coordinator
from gridcep.runtime.cluster.files.gate import Cut
from gridcep.runtime.cluster.files.readers import Doubt, Position, Progress
from gridcep.runtime.cluster.files.remote_input import RemoteInput
from gridcep.runtime.cluster.files.share import Feeding, FileReport, FileShare, Reading
from gridcep.runtime.cluster.layout import Layout
from gridcep.runtime.cluster.share import Share
from gridcep.runtime.cluster.worker import Order


@dataclass
class Saved:
    """How far a stream had come at the last checkpoint."""

    portions: list[Progress] = field(default_factory=list)
    numbered: bool = False
    # By place in the routing. At first one stands for all.
    cuts: list[Cut] = field(default_factory=lambda: [Cut()])
    rows: int = 0

    @property
    def start(self) -> Position:
        return min(cut.position for cut in self.cuts)

    def unread(self) -> list[int]:
        """The portions that may still have an event for some gate."""
        start = self.start[0]
        return [number for number, at in enumerate(self.portions) if not at.done or at.time >= start]


class SourceCoordinator:
    def __init__(self, plan: Plan, inputs: Mapping[str, RemoteInput], coordinator: Coordinator) -> None:
        self._plan, self._coordinator, self._inputs = plan, coordinator, inputs
        self.saved = {source.name: Saved() for source in plan.sources}
        for name, opened in inputs.items():
            count, files = len(opened.division.portions), len(opened.division.files)
            numbered = count > 1 and needs_numbers(plan, plan.source(name), files)
            self.saved[name] = Saved([Progress()] * count, numbered)
        self._rows_before = Counter[str]()

    @property
    def readings(self) -> list[Reading]:
        """As the workers last reported."""
        return [each.reading for each in self._coordinator.reports.values() if isinstance(each, FileReport)]

    def rows(self, readings: Iterable[Reading]) -> Counter[str]:
        """By stream, the events that have gone in."""
        rows = self._rows_before.copy()
        for reading in readings:
            rows.update(reading.entered)
        return rows

    @property
    def fraction_read(self) -> float:
        now = {name: dict(enumerate(self.saved[name].portions)) for name in self._inputs}
        for name, portions in (pair for reading in self.readings for pair in reading.portions.items()):
            now[name] |= portions
        return min((fmean(at.fraction for at in own.values()) for own in now.values()), default=1.0)

    def note(self, readings: Sequence[Reading]) -> bool:
        """Takes each worker's part in a checkpoint, where the next epoch begins. True if it is further on."""
        before = sum(saved.rows for saved in self.saved.values())
        for name, rows in self.rows(readings).items():
            saved = self.saved[name]
            saved.rows = rows
            for reading in readings:
                for number, progress in reading.portions.get(name, {}).items():
                    saved.portions[number] = progress
                for place, cut in reading.cuts.get(name, {}).items():
                    saved.cuts[place] = cut
        return sum(saved.rows for saved in self.saved.values()) > before

    def was_accepted(self, stream: str, file: str) -> bool:
        return any(file in at.accepted_from for at in self.saved[stream].portions)

    def to_state(self) -> State:
        inputs = {name.casefold(): opened.to_state() for name, opened in self._inputs.items()}
        return {"streams": msgspec.to_builtins(self.saved), "inputs": inputs}

    def restore(self, state: State) -> None:
        labels = {name: opened.labels() for name, opened in self._inputs.items()}
        self.saved = msgspec.convert(reading_state(state, labels)["streams"], dict[str, Saved])
        self._rows_before = Counter({name: saved.rows for name, saved in self.saved.items()})

    def resolve(self, doubt: Doubt) -> None:
        source = self._plan.source(doubt.stream)
        opened = self._inputs[source.name]
        opened.follow(opened.workers)
        opened.resolve(doubt, source)

    def seat_readers(self, layout: Layout, *, after_loss: bool) -> None:
        """Each goes beside its producer's source unit, if its files can be seen from there."""
        wired = layout.wired
        for routing in (routing for routing in wired.routings if routing.stream in self._inputs):
            opened, unread = self._inputs[routing.stream], self.saved[routing.stream].unread()
            beside = {
                node: wired.by_name[u].node for node, u in zip(routing.producers, routing.units, strict=True)
            }
            nodes = (portion.node for portion in opened.division.portions)
            preferred = list(map(beside.get, nodes, opened.workers))
            moving = {
                number for number in unread if after_loss or preferred[number] != opened.workers[number]
            }
            opened.follow([worker if number in moving else None for number, worker in enumerate(preferred)])

    def first_orders(self, layout: Layout, until: int | None) -> Iterator[tuple[str, Order]]:
        """For a new epoch. From then on the workers need no word from the driver."""
        self._rows_before = Counter({name: saved.rows for name, saved in self.saved.items()})
        wired = layout.wired
        feedings = {
            routing.stream: self._feedings(routing.stream, [wired.by_name[u].node for u in routing.units])
            for routing in wired.routings
        }
        for worker in self._coordinator.pool.workers:
            own = {name: by_worker[worker] for name, by_worker in feedings.items()}
            if any(feeding.briefs or feeding.cuts for feeding in own.values()):
                yield worker, partial(_begin, feedings=own, until=until)

    def _feedings(self, name: str, hosts: Sequence[str]) -> dict[str, Feeding]:
        """By worker. `hosts` has that of each source unit."""
        saved, opened = self.saved[name], self._inputs.get(name)
        saved.cuts = saved.cuts if saved.cuts[1:] else saved.cuts * len(hosts)
        readers = {} if opened is None else {number: opened.workers[number] for number in saved.unread()}
        latest = max((at.time for at in saved.portions if at.done), default=BEGINNING)
        workers = self._coordinator.pool.workers
        feedings = {worker: Feeding(readers, {}, {}, latest, saved.numbered) for worker in workers}
        for place, host in enumerate(hosts):
            feedings[host].cuts[place] = saved.cuts[place]
        if opened is not None and readers:
            briefs, division, start = opened.briefs(self._plan.source(name)), opened.division, saved.start
            for number, worker in readers.items():
                brief = replace(briefs[number], after=saved.portions[number], start=start)
                home = division.portions[number].node if division.is_own else None
                feedings[worker].briefs[number] = brief, home
        return feedings


def _begin(share: Share, feedings: Mapping[str, Feeding], until: int | None) -> None:
    assert isinstance(share, FileShare)
    share.begin(feedings, until)
