"""Which stages of a live plan keep time for each device, and how the devices' times reach them.

A stage does so if its keys tell the device on every way from a stream: they hold the PRODUCER column, or,
where none is declared, they are made of the stream's own columns. All other stages follow the fleet.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from gridcep.compute.python_calls import calls_python
from gridcep.model.events import is_hidden
from gridcep.model.expr import Call, Column, Expr, columns_of
from gridcep.model.types import BOOLEAN, DOUBLE, TIMESTAMP
from gridcep.plan.basic import Select, Source, Union
from gridcep.plan.graph import Plan
from gridcep.plan.stage import Stage

# The name under which a stage with state passes on the times of its own devices.
PASSED_ON = ""
# Past this many ways into one stage it follows the fleet, since each costs memory for every device.
_MOST_BRANCHES = 64


@dataclass(frozen=True)
class DeviceKey:
    """What tells a stream's devices apart, over the stream's columns."""

    exprs: tuple[Expr, ...]

    @property
    def name(self) -> str:
        return ", ".join(expr.name if isinstance(expr, Column) else repr(expr) for expr in self.exprs)

    @property
    def label(self) -> str:
        return ", ".join(sorted(columns_of(self.exprs)))

    def place_of(self, column: str | None) -> int | None:
        found = (at for at, expr in enumerate(self.exprs) if _is_column(expr, column))
        return next(found, None)


@dataclass(frozen=True)
class Branch:
    """One way by which a device's events, and its times, reach a stage. A union has one for each input."""

    port: int
    # The name of the times that come this way, and for each of the stage's device columns its place in them.
    key: str
    places: tuple[int, ...]
    lateness: int
    delivered: int
    # Whether a device's events of equal time come in their final order.
    keeps_ties: bool


@dataclass(frozen=True)
class Timekeeping:
    """What one stage needs to know of time in a live run."""

    # The columns that name the device. Empty if the stage has no state, or follows the fleet.
    device: tuple[str, ...] = ()
    branches: tuple[Branch, ...] = ()
    # For each port: the number of its first branch, and its streams' LATENESS and DELIVERED WITHIN.
    first_branch: tuple[int, ...] = ()
    lateness: tuple[int, ...] = ()
    delivered: tuple[int, ...] = ()
    # The ports that no stream from outside reaches: those of tables and of built-in streams.
    clockless: frozenset[int] = frozenset()
    # For each port, the streams whose own events come by it, not results made of them.
    raw: tuple[frozenset[str], ...] = ()
    # Whether a later stage puts events in order, and the names of the devices' times that such stages need.
    leads_to_order: bool = False
    passes_on: frozenset[str] = frozenset()
    # Whether this one does, so that an event can be late for it.
    orders: bool = False
    # Whether all its branches come from one stream, so that none can be ahead of another in a device's time.
    one_stream: bool = False

    def branch_of(self, port: int, branch: int, key: str) -> int | None:
        """The number of a port's branch, if the stage keeps time by this key there."""
        number = self.first_branch[port] + branch if self.branches else 0
        fits = number < len(self.branches) and (self.branches[number].port, self.branches[number].key) == (
            port,
            key,
        )
        return number if fits else None

    def passing_nothing_on(self) -> "Timekeeping":
        return replace(self, passes_on=frozenset())


@dataclass(frozen=True)
class DeviceMap:
    # By stage id.
    stages: Mapping[str, Timekeeping]
    # By the name of a stream in lower case.
    keys: Mapping[str, tuple[DeviceKey, ...]]


@dataclass(frozen=True)
class _Way:
    """From a source or from a stage with state, its `origin`, through stages that have none."""

    origin: Stage
    # The columns that are made of the origin's alone.
    columns: Mapping[str, Expr]
    # The device columns of an origin with state.
    device: tuple[str, ...] = ()
    lateness: int = 0
    delivered: int = 0
    has_clocks: bool = True
    keeps_ties: bool = True
    streams: frozenset[str] = frozenset()
    # The stages that it passes, the origin first.
    stages: tuple[str, ...] = ()


def map_devices(plan: Plan) -> DeviceMap:
    ways: dict[str, list[_Way]] = {}
    found: dict[str, Timekeeping] = {}
    keys: dict[str, dict[DeviceKey, None]] = {source.name.casefold(): {} for source in plan.sources}
    wanted: dict[str, set[str]] = {stage.id: set() for stage in plan.stages}
    for stage in plan.stages:
        ports = [ways[source.id] for source in stage.inputs]
        timed = [(port, way) for port, each in enumerate(ports) for way in each if not _is_table(way)]
        device = _device_of(stage, [way for _, way in timed])
        branches = []
        for port, way in timed if device else ():
            name, places = PASSED_ON, _places(way, device)
            if isinstance(way.origin, Source):
                key = DeviceKey(tuple(sorted((way.columns[column] for column in device), key=repr)))
                keys[way.origin.name.casefold()][key] = None
                name, places = key.name, tuple(key.exprs.index(way.columns[column]) for column in device)
            keeps_ties = len(ports[port]) == 1 and way.keeps_ties
            branches.append(Branch(port, name, places, way.lateness, way.delivered, keeps_ties))
            for passed in way.stages:
                wanted[passed].add(name)
        counts = [sum(not _is_table(way) for way in each) for each in ports]
        found[stage.id] = Timekeeping(
            device,
            tuple(branches),
            tuple(sum(counts[:port]) for port in range(len(ports))),
            tuple(max(way.lateness for way in each) for each in ports),
            tuple(max(way.delivered for way in each) for each in ports),
            frozenset(port for port, each in enumerate(ports) if not any(way.has_clocks for way in each)),
            tuple(frozenset(w.origin.name for w in each if isinstance(w.origin, Source)) for each in ports),
            one_stream=len({name for _, way in timed for name in way.streams}) == 1,
            orders=stage.needs_order and not stage.looks_up_table,
        )
        ways[stage.id] = [
            replace(way, stages=(*way.stages, stage.id)) for way in _onward(stage, ports, device)
        ]
    ordered: set[str] = set()
    for stage in reversed(plan.stages):
        if stage.needs_order or stage.id in ordered:
            ordered.update(source.id for source in stage.inputs)
    return DeviceMap(
        {
            name: replace(own, leads_to_order=name in ordered, passes_on=frozenset(wanted[name]))
            for name, own in found.items()
        },
        {stream: tuple(own) for stream, own in keys.items()},
    )


def _is_table(way: _Way) -> bool:
    return isinstance(way.origin, Source) and way.origin.is_table


def _onward(stage: Stage, ports: Sequence[list[_Way]], device: tuple[str, ...]) -> list[_Way]:
    if isinstance(stage, Source):
        own = (c for c in stage.columns if not is_hidden(c.name) and c.name != stage.time_column)
        columns = {column.name: Column(column.type, column.name) for column in own}
        has_clocks = not (stage.is_table or stage.built_in)
        return [
            _Way(
                stage,
                columns,
                (),
                stage.lateness,
                stage.delivered,
                has_clocks,
                streams=frozenset([stage.name] * has_clocks),
            )
        ]
    if isinstance(stage, Select):
        return [replace(way, columns=_selected(stage, way.columns)) for way in ports[0]]
    before = [way for each in ports for way in each]
    if isinstance(stage, Union) and len(before) <= _MOST_BRANCHES:
        return before
    if stage.looks_up_table or (stage.stateless and len(ports) == 1):
        return [replace(way, columns=_copied(stage, way.columns)) for way in ports[-1]]
    shown = device if set(device) <= set(stage.schema.names) and not stage.answers_at_end else ()
    # A window or a silence that follows the fleet has waited for the batches, so nothing after it need.
    has_waited = not device and stage.waits_always
    return [
        _Way(
            stage,
            {name: Column(stage.schema.field(name).type, name) for name in shown},
            shown,
            max(way.lateness for way in before),
            0 if has_waited else max(way.delivered for way in before),
            any(way.has_clocks for way in before),
            len(before) == 1 and before[0].keeps_ties and not stage.tie_keys,
            frozenset[str]().union(*(way.streams for way in before)),
        )
    ]


def _copied(stage: Stage, known: Mapping[str, Expr]) -> dict[str, Expr]:
    kept = stage.copies_of([set(known)] * len(stage.inputs))
    return {name: expr for name, expr in known.items() if name in kept}


def _selected(stage: Select, known: Mapping[str, Expr]) -> dict[str, Expr]:
    made = (c for c in stage.columns if (read := c.expr.columns()) and read <= known.keys())
    return {
        column.name: column.expr.rewrite(lambda part: known[part.name] if isinstance(part, Column) else None)
        for column in made
        if isinstance(column.expr, Column) or not (calls_python(column.expr) or _is_large(column.expr, known))
    }


def _is_large(expr: Expr, known: Mapping[str, Expr]) -> bool:
    """Strata that each compute on the one before would otherwise make expressions grow without end."""
    return any(not isinstance(known[name], Column) for name in expr.columns())


def _device_of(stage: Stage, ways: Sequence[_Way]) -> tuple[str, ...]:
    if not ways or not all(way.has_clocks for way in ways):
        return ()
    device = [name for name in stage.device_keys if all(_may_name_device(way, name) for way in ways)]
    if any(not isinstance(way.origin, Source) and not _places(way, device) for way in ways):
        return ()
    return tuple(device)


def _may_name_device(way: _Way, column: str) -> bool:
    expr = way.columns.get(column)
    if expr is None or not isinstance(way.origin, Source):
        return isinstance(expr, Column)
    if way.origin.producer_column is not None:
        return _is_column(expr, way.origin.producer_column)
    return expr.type not in (TIMESTAMP, DOUBLE, BOOLEAN) and not pa.types.is_null(expr.type)


def _places(way: _Way, device: Sequence[str]) -> tuple[int, ...]:
    """Empty unless these columns are the very ones that name the devices of the way's origin."""
    names = [expr.name for column in device if isinstance(expr := way.columns[column], Column)]
    return tuple(map(way.device.index, names)) if sorted(names) == sorted(way.device) else ()


def _is_column(expr: Expr, column: str | None) -> bool:
    plain = expr.args[0] if isinstance(expr, Call) and expr.function == "cast" else expr
    return isinstance(plain, Column) and plain.name == column
