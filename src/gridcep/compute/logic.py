"""Comparisons, three-valued logic, choices and arrays."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import (
    Datum,
    column,
    filled,
    flags,
    kernel,
    list_lengths,
    lists,
    only_where,
    present,
    spread,
    take,
)
from gridcep.compute.keys import KeyTable
from gridcep.compute.signatures import Generic, Library, Signature, type_of_first
from gridcep.model.types import BIGINT, BOOLEAN

_COMPARISONS = {
    "=": "equal",
    "<>": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_PAIR = (Generic.COMPARABLE, Generic.COMPARABLE)
# Up to this many constants, comparing with each is quicker than a hash table.
_FEW = 4

_equal = kernel("equal")
_or = kernel("or_kleene")
_if_else = kernel("if_else")
_coalesce = kernel("coalesce")


def is_true(condition: Datum) -> Datum:
    """The condition, with false for NULL."""
    if isinstance(condition, pa.Array) and not condition.null_count:
        return condition
    return _coalesce(condition, pa.scalar(False, BOOLEAN))


def choose(*args: Datum) -> Datum:
    """CASE: conditions and values in turn, then the value if no condition holds."""
    result = args[-1]
    for index in range(len(args) - 3, -1, -2):
        result = _if_else(is_true(args[index]), args[index + 1], result)
    return result


def membership(items: pa.Array) -> Callable[[pa.Array], pa.Array]:
    """IN, for a list of constants."""
    if len(items) <= _FEW:
        scalars = list(items)
        return lambda values: _equals_any(values, *scalars)
    table = KeyTable([items.type])
    table.slots([items.drop_null()])

    def run(values: pa.Array) -> pa.Array:
        found = column(table.find([values]) >= 0, BOOLEAN)
        if items.null_count:
            return only_where(found, found)
        return only_where(values.is_valid(), found) if values.null_count else found

    return run


def _equals_any(values: Datum, *items: Datum) -> Datum:
    return reduce(_or, (_equal(values, item) for item in items))


def _folded(name: str) -> Callable[..., Datum]:
    step = kernel(name)
    return lambda *args: reduce(step, args)


def _is_distinct(left: Datum, right: Datum) -> Datum:
    return _coalesce(pc.not_equal(left, right), pc.xor(pc.is_null(left), pc.is_null(right)))


def _nullif(left: Datum, right: Datum) -> Datum:
    return only_where(pc.invert(is_true(_equal(left, right))), left)


def _extreme(comparison: str) -> Signature:
    beats = kernel(comparison)
    return Signature(
        (Generic.COMPARABLE,),
        type_of_first,
        lambda *args: reduce(lambda best, other: _if_else(beats(other, best), other, best), args),
        repeats=True,
    )


def _array(*items: pa.Array) -> pa.Array:
    rows = len(items[0])
    row_by_row = np.arange(rows * len(items)).reshape(len(items), rows).T.ravel()
    return lists(np.full(rows, len(items)), take(pa.concat_arrays(items), row_by_row))


def _element(arrays: pa.Array, indices: pa.Array) -> pa.Array:
    offsets, index = np.asarray(arrays.offsets).astype(np.int64), filled(indices)
    rows = np.where(index > 0, offsets[:-1] + index - 1, offsets[1:] + index)
    return take(arrays.values, rows, present(arrays) & (rows >= offsets[:-1]) & (rows < offsets[1:]))


def _contains(arrays: pa.Array, wanted: pa.Array) -> pa.Array:
    owners = np.repeat(np.arange(len(arrays)), list_lengths(arrays))
    equal = _equal(arrays.flatten(), take(wanted, owners))
    found = np.bincount(owners[flags(equal)], minlength=len(arrays)) > 0
    unknown = np.bincount(owners[~present(equal)], minlength=len(arrays)) > 0
    return column(found, BOOLEAN, present(arrays, wanted) & (found | ~unknown))


def _same_items(left: pa.Array, right: pa.Array) -> pa.Array:
    """Equality of arrays. A NULL element leaves it unknown, unless another pair differs."""
    lengths = list_lengths(left)
    alike = lengths == list_lengths(right)
    lengths = np.where(alike, lengths, 0)
    items = [take(side.values, spread(np.asarray(side.offsets)[:-1], lengths)) for side in (left, right)]
    owners, differ = np.repeat(np.arange(len(left)), lengths), pc.not_equal(*items)
    alike &= np.bincount(owners[flags(differ)], minlength=len(left)) == 0
    unknown = np.bincount(owners[~present(differ)], minlength=len(left)) > 0
    return column(alike, BOOLEAN, present(left, right) & ~(alike & unknown))


def _cardinality(arrays: pa.Array) -> pa.Array:
    return pc.list_value_length(arrays).cast(BIGINT)


FUNCTIONS: Library = {
    **{sign: [Signature(_PAIR, BOOLEAN, kernel(name), scalars=True)] for sign, name in _COMPARISONS.items()},
    "and": [Signature((BOOLEAN,), BOOLEAN, _folded("and_kleene"), repeats=True, scalars=True)],
    "or": [Signature((BOOLEAN,), BOOLEAN, _folded("or_kleene"), repeats=True, scalars=True)],
    "not": [Signature((BOOLEAN,), BOOLEAN, kernel("invert"))],
    "is_null": [Signature((Generic.ANY,), BOOLEAN, kernel("is_null"))],
    "is_distinct": [Signature(_PAIR, BOOLEAN, _is_distinct, scalars=True)],
    "in": [Signature(_PAIR, BOOLEAN, _equals_any, repeats=True, scalars=True)],
    "coalesce": [Signature((Generic.SAME,), type_of_first, _coalesce, repeats=True, scalars=True)],
    "nullif": [Signature(_PAIR, type_of_first, _nullif, scalars=True)],
    "greatest": [_extreme("greater")],
    "least": [_extreme("less")],
    "array": [Signature((Generic.SAME,), lambda types: pa.list_(types[0]), _array, repeats=True)],
    "element": [Signature((Generic.ARRAY, BIGINT), lambda types: types[0].value_type, _element)],
    "same_items": [Signature((Generic.ARRAY, Generic.ARRAY), BOOLEAN, _same_items)],
    "cardinality": [Signature((Generic.ARRAY,), BIGINT, _cardinality)],
    "contains": [Signature((Generic.ARRAY, Generic.ANY), BOOLEAN, _contains)],
}
