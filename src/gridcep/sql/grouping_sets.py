"""ROLLUP, CUBE and GROUPING SETS: which groupings a GROUP BY asks for."""

from collections.abc import Callable, Sequence
from itertools import combinations, islice, product

from gridcep.model.expr import Expr
from gridcep.sql.scope import plain_arguments
from gridcep.sql.syntax import Node

MOST_SETS = 64


def grouping_sets(clause: Node, key: Callable[[Node], Expr]) -> list[list[Expr]]:
    """The keys of each."""
    choices = [_sets(item, key) for item in clause]
    sets = list(islice(product(*choices), MOST_SETS + 1))
    if len(sets) > MOST_SETS:
        raise clause.error(f"A GROUP BY may ask for {MOST_SETS} groupings at most.")
    return [[key for part in parts for key in part] for parts in sets]


def _sets(item: Node, key: Callable[[Node], Expr]) -> Sequence[Sequence[Expr]]:
    if item.kind == "grouping_sets":
        return [keys for part in item for keys in _sets(part, key)]
    if item.kind == "key_list":
        return [list(map(key, item))]
    name = item[0].text.upper() if item.kind == "function" else ""
    if name not in ("ROLLUP", "CUBE"):
        return [[key(item)]]
    keys = list(map(key, plain_arguments(item)))
    sizes = range(len(keys), -1, -1)
    if name == "ROLLUP":
        return [keys[:size] for size in sizes]
    return list(islice((chosen for size in sizes for chosen in combinations(keys, size)), MOST_SETS + 1))
