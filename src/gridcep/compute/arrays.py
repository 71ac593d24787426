"""Functions that put the items of arrays in an order, for ordered aggregates."""

import numpy as np
import pyarrow as pa

from gridcep.compute import summaries
from gridcep.compute.columns import (
    Vector,
    column,
    flags,
    list_lengths,
    lists,
    lists_like,
    numbers,
    present,
    spread,
    take,
)
from gridcep.compute.signatures import Generic, Library, Signature, type_of_first
from gridcep.model.types import BIGINT, BOOLEAN

_PLACES = pa.list_(BIGINT)


def _owners(arrays: pa.Array) -> Vector:
    return np.repeat(np.arange(len(arrays)), list_lengths(arrays))


def _places_where(arrays: pa.Array, are_tests: bool) -> pa.Array:
    """The places in each array, from 0: all, or those where it is true. NULL if there are none."""
    lengths = list_lengths(arrays)
    places = spread(np.zeros_like(lengths), lengths)
    if are_tests:
        kept = flags(arrays.flatten())
        places, lengths = places[kept], np.bincount(_owners(arrays)[kept], minlength=len(arrays))
    return lists(lengths, column(places, BIGINT), lengths > 0)


def _items_at(arrays: pa.Array, places: pa.Array) -> pa.Array:
    lengths = list_lengths(arrays)
    rows = (np.cumsum(lengths) - lengths)[_owners(places)] + numbers(places.flatten())
    return lists_like(places, take(arrays.flatten(), rows))


def _places_by(places: pa.Array, keys: pa.Array, descending: bool, nulls_first: bool) -> pa.Array:
    values = _items_at(keys, places).flatten()
    known = present(values)
    ranks = np.where(known, summaries.ranks(values, descending), 0)
    return lists_like(
        places, take(places.flatten(), np.lexsort((ranks, known == nulls_first, _owners(places))))
    )


FUNCTIONS: Library = {
    "places_where": [Signature((Generic.ARRAY, BOOLEAN), _PLACES, _places_where, settings=(1,))],
    "places_by": [
        Signature((_PLACES, Generic.ARRAY, BOOLEAN, BOOLEAN), _PLACES, _places_by, settings=(2, 3))
    ],
    "items_at": [Signature((Generic.ARRAY, _PLACES), type_of_first, _items_at)],
}
