"""Which raised alarms belong to a query. Queries share an ALARM, and each may filter what comes out of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gridcep.compute.casts import converter
from gridcep.compute.columns import Vector, flags
from gridcep.compute.evaluate import evaluate, holds
from gridcep.compute.python_calls import calls_python
from gridcep.model.expr import Call, Expr
from gridcep.model.types import TEXT
from gridcep.plan.alarm import CLEARED_AT, Alarm
from gridcep.plan.basic import Select
from gridcep.plan.context import Throttle
from gridcep.plan.lookup import Lookup
from gridcep.plan.stage import Stage

# For each alarm, the columns that are known.
_Known = Mapping[str, pa.Array]


class AlarmFilter:
    """Judges raised alarms by their keys, which is all that a status tells of them."""

    def __init__(self, stage: Alarm, alarms: Sequence[Mapping[str, Any]]) -> None:
        self._stage, self._count = stage, len(alarms)
        self._keys = {
            name: values
            for name in stage.keys
            if (
                values := _read(
                    [alarm["key"].get(name) for alarm in alarms], stage.input_schema.field(name).type
                )
            )
            is not None
        }
        # Whether a condition read only keys, and whether one read something else and so had to let all pass.
        self.tests_keys = self.tests_more = False

    def reaching(self, stages: Sequence[Stage]) -> Vector:
        """Which alarms can reach the last of these stages, each of which stands after its inputs."""
        reached = {self._stage.id: (np.ones(self._count, np.bool_), self._keys)}
        for stage in stages:
            if not (inputs := [reached[source.id] for source in stage.inputs if source.id in reached]):
                continue
            passing = np.logical_or.reduce([mask for mask, _ in inputs])
            known = inputs[0][1] if len(inputs) == 1 else {}
            if isinstance(stage, Select):
                if stage.where is not None:
                    passing = passing & self._may_hold(stage.where, known)
                rows = self._rows(known)
                known = {c.name: evaluate(c.expr, rows) for c in stage.columns if _is_known(c.expr, known)}
            elif not isinstance(stage, Lookup | Throttle):
                known = {}
            reached[stage.id] = passing, known
        return reached[stages[-1].id][0]

    def _may_hold(self, condition: Expr, known: _Known) -> Vector:
        if _is_known(condition, known):
            self.tests_keys = True
            return flags(holds(condition, self._rows(known)))
        if isinstance(condition, Call) and condition.function in ("and", "or"):
            combine = np.logical_and if condition.function == "and" else np.logical_or
            return np.asarray(combine.reduce([self._may_hold(part, known) for part in condition.args]))
        # A test of `state` picks one of the two rows that every alarm gives.
        self.tests_more |= condition.columns() != {CLEARED_AT}
        return np.ones(self._count, np.bool_)

    def _rows(self, known: _Known) -> pa.RecordBatch:
        return pa.record_batch({"$none": pa.nulls(self._count), **known})


def _is_known(expr: Expr, known: _Known) -> bool:
    return expr.columns() <= known.keys() and not calls_python(expr)


def _read(texts: list[str | None], kind: pa.DataType) -> pa.Array | None:
    """A status spells keys as text. None unless they can all be read back."""
    spelt, convert = pa.array(texts, TEXT), converter(TEXT, kind)
    values = None if convert is None else convert(spelt, "UTC")
    return values if values is not None and values.null_count == spelt.null_count else None
