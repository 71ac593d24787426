"""Drops, as they are read, the rows that every query would filter out first. The queries still filter."""

from collections.abc import Callable, Generator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import groupby
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import filled, flags
from gridcep.compute.evaluate import holds
from gridcep.connectors.files.survey import Survey
from gridcep.formats.chunks import CODED_TEXT, Chunk
from gridcep.formats.converters import Converter
from gridcep.formats.values.arrays import WALL_TIME, Mask
from gridcep.formats.values.conversion import convert
from gridcep.model.events import is_hidden
from gridcep.model.expr import Call, Column, Expr, Literal, conjuncts, connected
from gridcep.model.types import TIMESTAMP
from gridcep.plan.basic import Select, Source
from gridcep.plan.graph import Plan

# A column's least and greatest value in some rows, if they are known.
Bounds: TypeAlias = Callable[[str], pa.Array | None]

_ORDERS = ("<", "<=", ">", ">=")
# They cost little, and cannot fail.
_TESTS = (*_ORDERS, "=", "<>", "in", "is_null", "is_distinct", "not", "and", "or")


def prefilter_of(plan: Plan, source: Source) -> Expr | None:
    """A condition that every row meets which some query goes on with."""
    if source.is_table or source.derived or any(query.stage.id == source.id for query in plan.queries):
        return None
    readers = [stage for stage in plan.stages if any(each.id == source.id for each in stage.inputs)]
    conditions = []
    for stage in readers:
        where = stage.where if isinstance(stage, Select) else None
        if where is None or not (parts := list(filter(_is_simple, conjuncts(where)))):
            return None
        conditions.append(connected("and", parts))
    return connected("or", conditions) if conditions else None


def passing(condition: Expr, columns: Mapping[str, pa.Array]) -> Mask:
    """A test of one dictionary-encoded column is made once for each distinct value."""
    used = {name: columns[name] for name in condition.columns()}
    coded = [name for name, values in used.items() if pa.types.is_dictionary(values.type)]
    if coded and len(used) == 1:
        values = used[coded[0]]
        distinct = pa.concat_arrays([values.dictionary, pa.nulls(1, values.dictionary.type)])
        passes = flags(holds(condition, pa.record_batch({coded[0]: distinct})))
        return np.asarray(passes.take(np.asarray(values.indices.fill_null(len(distinct) - 1))))
    if coded and isinstance(condition, Call) and condition.function in ("and", "or"):
        join = np.logical_and if condition.function == "and" else np.logical_or
        return np.asarray(join.reduce([passing(part, columns) for part in condition.args]))
    plain = used | {name: used[name].dictionary_decode() for name in coded}
    return flags(holds(condition, pa.record_batch(plain)))


def may_pass(condition: Expr, bounds: Bounds) -> bool:
    """False only if no row within these bounds can meet the condition."""
    if not isinstance(condition, Call):
        return True
    if condition.function in ("and", "or"):
        return (all if condition.function == "and" else any)(
            may_pass(part, bounds) for part in condition.args
        )
    tested = [arg for arg in condition.args if not isinstance(arg, Literal)]
    if len(tested) != 1 or not isinstance(column := tested[0], Column):
        return True
    if (ends := bounds(column.name)) is None:
        return True
    if condition.function in _ORDERS:
        return bool(passing(condition, {column.name: ends}).any())
    if condition.function == "=" or (condition.function == "in" and condition.args[0] is column):
        low, high = filled(ends).tolist() if pa.types.is_temporal(ends.type) else ends.to_pylist()
        values = (arg.value for arg in condition.args if isinstance(arg, Literal))
        return any(value is not None and low <= value <= high for value in values)
    return True


def pruned_chunks(
    survey: Survey,
    source: Source,
    converters: Sequence[Converter],
    wanted: Mapping[str, pa.DataType],
    condition: Expr,
    size: int,
    on_skipped: Callable[[int], None],
) -> Generator[Chunk, None, None]:
    """A Parquet file with its text still in dictionaries, and without the row groups that cannot pass."""
    from gridcep.formats.parquet import Parquet

    file = copy(survey.format)
    assert isinstance(file, Parquet)
    # Otherwise a row could be rejected, or rest on its neighbours, and so each must be looked at.
    if not all(_is_as_stored(each, survey) for each in converters):
        yield from file.chunks(wanted, size)
        return
    by_name = {each.target.name: each for each in converters}

    def bounds(group: int, name: str, whole: bool = False) -> pa.Array | None:
        own = by_name[name]
        if (found := file.bounds(group, own.column or "")) is None or (whole and found[1]):
            return None
        ends = convert(found[0], own.target.type, own.parsing).values
        return None if ends.null_count else ends

    def span(group: int) -> list[int] | None:
        if source.time_column is None:
            return [0, 0]
        ends = bounds(group, source.time_column, whole=True)
        return None if ends is None or ends.type != TIMESTAMP else filled(ends).tolist()

    groups = range(len(file.starts) - 1)
    first, last = (span(groups[0]), span(groups[-1])) if groups else (None, None)

    def is_needed(group: int) -> bool:
        # The first and the last group say when the input begins and ends.
        if group in (0, groups[-1]) or may_pass(condition, partial(bounds, group)):
            return True
        if any(bounds(group, name) is None for name, own in by_name.items() if own.target.type == TIMESTAMP):
            return True
        return not (first and last and (own := span(group)) and first[0] <= own[0] and own[1] <= last[1])

    coded = {
        own.column: CODED_TEXT
        for name, own in by_name.items()
        if own.column and name != source.time_column and file.is_coded(own.column)
    }
    for needed, members in groupby(groups, is_needed):
        run = list(members)
        if needed:
            file.stretches = [range(run[0], run[-1] + 1)]
            yield from file.chunks({**wanted, **coded}, 2 * size)
        else:
            on_skipped(file.starts[run[-1] + 1] - file.starts[run[0]])


def _is_as_stored(converter: Converter, survey: Survey) -> bool:
    stored = survey.own_types.get(converter.column or "")
    if stored == WALL_TIME and converter.parsing.timezone == "UTC":
        stored = TIMESTAMP
    return stored == converter.target.type and not (converter.clock or pa.types.is_nested(stored))


def _is_simple(condition: Expr) -> bool:
    if isinstance(condition, Column):
        return not is_hidden(condition.name)
    if not (isinstance(condition, Call) and condition.function in _TESTS and condition.columns()):
        return False
    joins = condition.function in ("and", "or")
    return all(_is_simple(arg) or (isinstance(arg, Literal) and not joins) for arg in condition.args)
