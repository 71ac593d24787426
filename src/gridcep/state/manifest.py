"""What is stored beside a plan's state, so that another plan can tell which of it is of use."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gridcep.model.events import PRIORITY, SEQ, TIME
from gridcep.model.expr import columns_of
from gridcep.model.types import type_name
from gridcep.plan.basic import Select, Source, Union
from gridcep.plan.graph import Plan
from gridcep.plan.sharing import SharedFilter
from gridcep.plan.stage import Stage
from gridcep.plan.unnest import Unnest
from gridcep.state.contents import contents
from gridcep.state.spelling import Speller, digest, operands

# Saved manifests have roles, not stages.
STATELESS = (Source.kind, Select.kind, Union.kind, Unnest.kind)
_OF_EVERY_STAGE = (TIME, SEQ, PRIORITY)


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One stage. Its state can serve another with the same signature and version, whose needs it meets."""

    role: str
    signature: str
    version: int = 1
    # Each query that it is a part of, in lower case, with its ordinal among that query's stages of this role.
    names: tuple[tuple[str, int], ...] = ()
    inputs: tuple[str, ...] = ()
    # What each input is known by, whatever its position.
    ports: tuple[str, ...] = ()
    # Digests of which events it gives, of the order of its columns, and by name, of the values in each.
    events: str = ""
    order: str = ""
    columns: dict[str, str] = {}
    # Digests of the input columns that it reads, and of what its operator retains.
    needs: tuple[str, ...] = ()
    # Of those, the ones that a snapshot lists by position.
    slots: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    # Whether all that its operator holds is the rows of a table, which it can be given again.
    refills: bool = False


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    # By the label under which the state is stored, which means nothing by itself. Inputs come first.
    stages: dict[str, Entry]
    # The label of each query's last stage.
    queries: dict[str, str]
    pinned: tuple[str, ...] = ()

    @staticmethod
    def of(plan: Plan) -> "Manifest":
        names = _names(plan)
        described: dict[str, _Described] = {}
        for stage in plan.stages:
            described[stage.id] = _describe(stage, [described[source.id] for source in stage.inputs])
        stages = {
            stage.id: msgspec.structs.replace(
                described[stage.id].entry, names=tuple(names[stage.id]), version=stage.state_version
            )
            for stage in plan.stages
        }
        return Manifest(stages, {query.name: query.stage.id for query in plan.queries}, plan.pinned)

    @staticmethod
    def from_state(state: Any) -> "Manifest":
        return msgspec.convert(state, Manifest)

    def to_state(self) -> Any:
        return msgspec.to_builtins(self)

    def check_references(self) -> None:
        """Raises a ValueError, for a file that people can edit."""
        known: set[str] = set()
        for label, entry in self.stages.items():
            if not known.issuperset(entry.inputs) or len(entry.inputs) != len(entry.ports):
                raise ValueError(f"the inputs of its stage {label} are unknown")
            known.add(label)
        if unknown := set(self.queries.values()) - known:
            raise ValueError(f"it has no stage {min(unknown)}")

    def input_columns(self, entry: Entry) -> dict[str, str]:
        return _merged([self.stages[label] for label in entry.inputs], entry.ports)

    def upstream(self, label: str) -> set[str]:
        """This stage and all that feed it."""
        found, pending = set(), [label]
        while pending:
            if (label := pending.pop()) not in found:
                found.add(label)
                pending += self.stages[label].inputs
        return found

    def outline(self) -> dict[str, tuple[str, list[tuple[str, str]]]]:
        """What each query gives. Plans that agree in this have the same results."""
        last = {name: self.stages[label] for name, label in self.queries.items()}
        return {name: (entry.events, list(entry.columns.items())) for name, entry in last.items()}


@dataclass(frozen=True)
class _Described:
    entry: Entry
    # Its events are those of `origin`, the last stage that is no Select, which pass all of `filters`.
    origin: str
    filters: frozenset[str] = frozenset()
    on_tables: bool = False

    @property
    def events(self) -> str:
        return digest(self.origin, sorted(self.filters))


def _names(plan: Plan) -> dict[str, list[tuple[str, int]]]:
    names = defaultdict(list)
    for query, stages in plan.own_stages.items():
        seen: Counter[str] = Counter()
        for stage in stages:
            seen[stage.kind] += 1
            names[stage.id].append((query.casefold(), seen[stage.kind]))
    return names


def _describe(stage: Stage, inputs: Sequence[_Described]) -> _Described:
    if isinstance(stage, Source):
        found = _source(stage)
    elif isinstance(stage, Select):
        found = _select(stage, inputs[0])
    else:
        found = _operator(stage, inputs)
    labels = tuple(source.id for source in stage.inputs)
    return replace(
        found,
        entry=msgspec.structs.replace(
            found.entry, inputs=labels, events=found.events, order=digest(list(found.entry.columns))
        ),
    )


def _source(stage: Source) -> _Described:
    signature = digest(stage.kind, stage.name, stage.time_column, stage.is_table, stage.key)
    columns = {
        c.name: c.name if c.name in _OF_EVERY_STAGE else digest(c.name, type_name(c.type))
        for c in stage.schema
    }
    return _Described(Entry(stage.kind, signature, columns=columns), signature, on_tables=stage.is_table)


def _select(stage: Select, source: _Described) -> _Described:
    """All that it holds is events in its queues, which are good for any filter and projection."""
    speller = Speller(source.entry.columns)
    tests = frozenset(map(speller.expr, operands(stage.where) if stage.where else ()))
    columns = {column.name: speller.output(column) for column in stage.columns} | {TIME: TIME, SEQ: SEQ}
    needs = {source.entry.columns[name] for name in columns_of(stage.expressions) & speller.columns.keys()}
    meaning: list[object] = [stage.kind, source.events]
    if isinstance(stage, SharedFilter):
        meaning += ["shared", sorted(tests)]
        columns, tests, needs = source.entry.columns, frozenset(), set()
    elif source.on_tables:
        # A table's rows pass only once, so another filter or projection must get them again.
        meaning += [sorted(tests), sorted(columns.values())]
    entry = Entry(stage.kind, digest(*meaning), ports=("0",), columns=columns, needs=tuple(sorted(needs)))
    return replace(source, entry=entry, filters=source.filters | tests)


def _operator(stage: Stage, inputs: Sequence[_Described]) -> _Described:
    ports = tuple(map(str, range(len(inputs))))
    if purpose := stage.purpose_column:
        ports = tuple(digest(each.events, each.entry.columns.get(purpose)) for each in inputs)
    read = _merged([each.entry for each in inputs], ports)
    speller = Speller(read, stage.variables)
    if (test := stage.prefilter) is not None:
        # Whether the planner drops useless rows ahead of it makes no difference.
        inputs = [replace(inputs[0], filters=inputs[0].filters - set(map(speller.expr, operands(test))))]
    fed_by = sorted(zip(ports, (each.events for each in inputs), strict=True))
    signature = digest(stage.kind, fed_by, list(_meaning(stage, speller)))
    slots, retained = contents(stage, speller)
    needs = tuple(sorted({*(() if stage.adapts_to_columns else read.values()), *slots, *retained}))
    on_tables = all(each.on_tables for each in inputs)
    entry = Entry(
        stage.kind,
        signature,
        ports=ports,
        columns=_outputs(stage, speller),
        needs=needs,
        slots=slots,
        variables=speller.variables,
        refills=stage.refillable and inputs[0].on_tables,
    )
    return _Described(entry, signature, on_tables=on_tables)


def _meaning(stage: Stage, speller: Speller) -> Iterable[tuple[str, object]]:
    for name, value in stage.meaning().items():
        if name in stage.naming:
            parts = value if isinstance(value, tuple) else (value,)
            yield name, [speller.column(p) if isinstance(p, str) else speller.setting("", p) for p in parts]
        elif name == "conditions":
            yield name, replace(speller, keys=stage.shared_keys).setting(name, value)
        else:
            yield name, speller.setting(name, value)


def _outputs(stage: Stage, speller: Speller) -> dict[str, str]:
    computed = {named.name: named.expr for named in stage.computed}

    def spelled(name: str) -> str:
        if name in _OF_EVERY_STAGE:
            return name
        if name in computed:
            return digest("computed", speller.expr(computed[name]))
        return digest("passed", speller.columns[name]) if name in speller.columns else digest("own", name)

    return {name: spelled(name) for name in stage.schema.names}


def _merged(inputs: Sequence[Entry], ports: Sequence[str]) -> dict[str, str]:
    """In the order of `Stage.input_schema`."""
    if len(inputs) == 1:
        return inputs[0].columns
    given: Mapping[str, list[tuple[str, str]]] = defaultdict(list)
    for port, source in zip(ports, inputs, strict=False):
        for name, values in source.columns.items():
            given[name].append((port, values))
    return {name: name if name in _OF_EVERY_STAGE else digest(sorted(each)) for name, each in given.items()}
