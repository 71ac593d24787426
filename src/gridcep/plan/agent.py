"""The stage of a quality management agent, which measures the sources of one raw stream."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from gridcep.model.events import event_schema, is_hidden
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, TEXT
from gridcep.plan.stage import Stage

# What the gate adds to each event that it admits.
SENSOR = "$sensor"
TARGET = "$target"
# The interval that the sensor has promised, in microseconds; 0 where no source is advertised.
PROMISED = "$promised"
# The event time at which this sensor, in this configuration, took the target over.
TURN = "$turn"
# The driver's clock.
ARRIVED = "$arrived"
STAMPS = (
    pa.field(SENSOR, TEXT),
    pa.field(TARGET, TEXT),
    *(pa.field(name, BIGINT) for name in (PROMISED, TURN, ARRIVED)),
)

# A result either says that the sensor has fallen silent, or holds measurements, NULL while there are too few.
SILENT = "$silent"
INTERVAL = "$interval"
COMPLETENESS = "$completeness"
LATENCY = "$latency"
NOISE = "$noise"
MEASUREMENTS = (INTERVAL, COMPLETENESS, LATENCY, NOISE)
# Prefixes for each numeric column: its mean, and the value now and slope per second of a fitted line.
MEAN, LEVEL, SLOPE = "$mean:", "$level:", "$slope:"

WINDOW_EVENTS = 32


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Agent(Stage):
    """Knows nothing of the policies, so that revising one leaves its windows as they are."""

    kind = "agent"
    operator = "agent.AgentOperator"
    needs_order = True
    adapts_to_columns = True

    @cached_property
    def attributes(self) -> tuple[pa.Field, ...]:
        return tuple(column for column in self.input_schema if not is_hidden(column.name))

    @cached_property
    def numeric(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.attributes if column.type in (DOUBLE, BIGINT))

    @cached_property
    def position(self) -> tuple[str, ...]:
        """The columns x and y, if the stream has both."""
        spellings = {name.casefold(): name for name in self.numeric}
        return (spellings["x"], spellings["y"]) if spellings.keys() >= {"x", "y"} else ()

    @cached_property
    def schema(self) -> pa.Schema:
        trends = [prefix + name for prefix in (MEAN, LEVEL, SLOPE) for name in self.numeric]
        return event_schema(
            [
                *self.attributes,
                *(pa.field(name, TEXT) for name in (SENSOR, TARGET)),
                *(pa.field(name, BIGINT) for name in (TURN, PROMISED)),
                pa.field(SILENT, BOOLEAN),
                *(pa.field(name, DOUBLE) for name in (*MEASUREMENTS, *trends)),
            ]
        )

    @property
    def state_bound(self) -> str:
        return f"the last {WINDOW_EVENTS} events of each target"

    def describe(self) -> str:
        return "quality agent"
