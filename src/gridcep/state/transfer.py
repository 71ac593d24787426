"""Carries saved units over to a plan: each is kept, migrated or reset.

A unit's name starts with the label of its stage, as in `label@producer`. A channel is named `unit/number`,
`unit>query`, or after a query.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from gridcep.model.state import State
from gridcep.plan.graph import Plan
from gridcep.state.changes import Changes
from gridcep.state.manifest import STATELESS, Manifest
from gridcep.state.migration import Migration, Renaming
from gridcep.state.pairing import pair

_LABEL = re.compile(r"[^@/> ]*")


def label_of(name: str) -> str:
    found = _LABEL.match(name)
    return found[0] if found else ""


class Transfer:
    """`widths` gives the number of input channels of each input of the old units, where that is not one."""

    def __init__(
        self,
        old: Manifest,
        plan: Plan,
        new: Manifest | None = None,
        widths: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.old, self.new = old, new or Manifest.of(plan)
        self.is_identity = old == self.new
        same = {label: label for label in old.stages}
        # By the label of a new stage, the old one whose state it takes, and the one whose place it takes.
        self.origins, self.forerunners = (same, same) if self.is_identity else pair(old, self.new)
        self.heirs: dict[str, list[str]] = defaultdict(list)
        for label, origin in self.origins.items():
            self.heirs[origin].append(label)
        self._stages = {stage.id: stage for stage in plan.stages}
        self._widths = widths or {}
        self._queries = {name.casefold(): name for name in self.new.queries}
        # The old stages and queries for which events were waiting that have no place now.
        self._deprived: set[str] = set()

    def names(self, name: str) -> list[str]:
        """What an old unit, or a channel to or from it, is called now. There may be none, or several."""
        label = label_of(name)
        return [heir + name[len(label) :] for heir in self.heirs.get(label, ())]

    @cached_property
    def successors(self) -> Mapping[str, Sequence[str]]:
        """By the label of an old stage, those that take its place, with its state or without."""
        found = defaultdict(list)
        for label, forerunner in self.forerunners.items():
            found[forerunner].append(label)
        return found

    def query(self, name: str) -> str | None:
        return self._queries.get(name.casefold())

    def results(self, query: str) -> Renaming:
        """From an old query's columns to those of the query that has its name now."""
        now = self.new.queries[self._queries[query.casefold()]]
        return Renaming(self.old.stages[self.old.queries[query]].columns, self.new.stages[now].columns)

    def migration(self, label: str) -> Migration:
        old, new = self.old.stages[self.origins[label]], self.new.stages[label]
        earlier = (
            old.inputs if old.ports == new.ports else [old.inputs[old.ports.index(p)] for p in new.ports]
        )
        inputs = [
            (Renaming(self.old.stages[was].columns, self.new.stages[now].columns), self._stages[now].schema)
            for was, now in zip(earlier, new.inputs, strict=True)
        ]
        return Migration(old, new, Renaming(self.old.input_columns(old), self.new.input_columns(new)), inputs)

    def units(self, saved: Mapping[str, State]) -> dict[str, State]:
        """The snapshots of the units that go on, under their new names."""
        if self.is_identity:
            return dict(saved)
        carried: dict[str, State] = {}
        for name, state in saved.items():
            origin = label_of(name)
            placed: set[str] = set()
            for heir in self.names(name):
                migration = self.migration(label_of(heir))
                carried[heir] = migration.unit(state, self._widths.get(name)) | {"outlets": {}}
                if migration.loses_results(state):
                    self._deprived.add(origin)
                for out_channel, queue in state["outlets"].items():
                    if migration.results.is_complete or not has_events(queue) or not migration.inputs:
                        for renamed in self._out_channels(name, heir, out_channel):
                            carried[heir]["outlets"][renamed] = self.queue(label_of(heir), queue)
                            placed.add(out_channel)
            if not self.heirs.get(origin) and _has_input(state):
                self._deprived.add(origin)
            for out_channel, queue in state["outlets"].items():
                if out_channel not in placed and has_events(queue):
                    self._deprived.add(self._consumer(name, out_channel) or label_of(out_channel))
        return carried

    def changes(self) -> Changes:
        """After `units`. A query is reset if anything that it had, or that fed it, is lost."""
        if self.is_identity:
            return Changes(tuple(self.new.queries), (), (), ())
        before = {name.casefold(): name for name in self.old.queries}
        stayed = [name for name in self.new.queries if name.casefold() in before]
        reset = {name for name in stayed if not self._is_kept(before[name.casefold()], name)}
        return Changes(
            kept=tuple(name for name in stayed if name not in reset),
            reset=tuple(name for name in stayed if name in reset),
            added=tuple(name for name in self.new.queries if name.casefold() not in before),
            removed=tuple(name for name in self.old.queries if self.query(name) is None),
        )

    def _is_kept(self, earlier: str, name: str) -> bool:
        old, new = self.old.upstream(self.old.queries[earlier]), self.new.upstream(self.new.queries[name])
        had = {entry.signature for label in old if (entry := self.old.stages[label]).role not in STATELESS}
        has = {label for label in new if self.new.stages[label].role not in STATELESS}
        return (
            all(
                label in (self.forerunners if self.new.stages[label].refills else self.origins)
                for label in has
            )
            and had == {self.new.stages[label].signature for label in has}
            and self._deprived.isdisjoint({earlier, *old})
        )

    def _consumer(self, unit: str, out_channel: str) -> str | None:
        query = out_channel.removeprefix(f"{unit}>")
        return query if query in self.old.queries else None

    def _out_channels(self, unit: str, heir: str, out_channel: str) -> Iterator[str]:
        """What an output channel of `unit` is called in its heir, if that still sends there."""
        sender = label_of(heir)
        if (earlier := self._consumer(unit, out_channel)) is not None:
            readers = [self.query(earlier)] if self.query(earlier) else self.changes().added
            for query in readers:
                if query is not None and self.new.queries[query] == sender:
                    yield query if out_channel == earlier else f"{heir}>{query}"
            return
        receiver, _, in_channel = out_channel.rpartition("/")
        for name in self.names(receiver):
            if sender in self.new.stages[label_of(name)].inputs:
                yield f"{name}/{self.in_channel(label_of(name), int(in_channel), self._widths.get(receiver))}"

    def in_channel(self, label: str, earlier: int, widths: Sequence[int] | None) -> int:
        """The position that an input channel has now in a unit of a new stage."""
        migration = self.migration(label)
        return (
            earlier
            if migration.old.ports == migration.new.ports
            else migration.in_channels(widths).index(earlier)
        )

    def queue(self, label: str, queue: list[Any]) -> list[Any]:
        """What waits in an output channel, in the columns of a new stage."""
        schema, migration = self._stages[label].schema, self.migration(label)
        return [
            [kind, migration.results(rest[0], schema), *rest[1:]] if kind == "events" else [kind, *rest]
            for kind, *rest in queue
        ]


def _has_input(unit: State) -> bool:
    """Whether events wait for its operator."""
    ordered = (unit["reorder"] or {}).get("ports", ())
    return any(ordered) or any(has_events(in_channel[2]) for in_channel in unit["lanes"])


def has_events(queue: list[Any]) -> bool:
    return any(message[0] == "events" for message in queue)
