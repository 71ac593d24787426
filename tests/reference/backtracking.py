"""MATCH_RECOGNIZE by the book: whole partitions in memory, and every mapping tried in order of preference."""

import itertools
import operator
import statistics

from gridcep.model.events import SEQ, TIME
from gridcep.model.expr import Aggregate, Classifier, Column, Literal, MatchNumber, Navigate
from gridcep.plan.match import RowsPerMatch, SkipTo
from gridcep.plan.pattern import Alternation, Anchor, Concatenation, Exclusion, Permutation, Variable


class CannotSkip(Exception):
    pass


class TooSlow(Exception):
    pass


def recognize(stage, rows, patience=None):
    """The output rows as dicts. Gives up after `patience` steps."""
    partitions = {}
    for row in rows:
        partitions.setdefault(tuple(row[name] for name in stage.partition_by), []).append(row)
    steps = itertools.count() if patience is None else iter(range(patience))
    return [result for part in partitions.values() for result in _partition(stage, part, steps)]


def _partition(stage, rows, steps):
    start, number, covered = 0, 1, 0
    while start < len(rows):
        search = _Search(stage, rows, start, number, steps)
        mapping = next(search.mappings(((stage.pattern, (), False),), (), frozenset()), None)
        if mapping is None:
            if stage.rows is RowsPerMatch.ALL_WITH_UNMATCHED and start >= covered:
                yield _output(stage, rows[start], [None] * len(stage.measures))
            start += 1
            continue
        labels = [name for name, _ in mapping]
        if stage.rows is RowsPerMatch.ONE or not labels:
            shown = [len(labels)] * (stage.rows is not RowsPerMatch.ALL_OMIT_EMPTY)
        else:
            shown = [index + 1 for index, (_, excluded) in enumerate(mapping) if not excluded]
        for running in shown:
            values = [search.value(named.expr, labels, running) for named in stage.measures]
            yield _output(stage, rows[start + max(running - 1, 0)], values)
        covered, number = max(covered, start + len(labels)), number + 1
        start += _skip(stage, labels)


def _output(stage, row, values):
    kept = {name: row[name] for name in (*stage.partition_by, *stage.carried, TIME, SEQ)}
    return kept | {named.name: value for named, value in zip(stage.measures, values, strict=True)}


def _skip(stage, labels):
    if not labels or stage.skip is SkipTo.NEXT_ROW:
        return 1
    if stage.skip is SkipTo.PAST_LAST_ROW:
        return len(labels)
    places = [index for index, name in enumerate(labels) if name in stage.skip_variables] or [0]
    target = places[0 if stage.skip is SkipTo.FIRST else -1]
    if not target:
        raise CannotSkip
    return target


class _Search:
    def __init__(self, stage, rows, start, number, steps):
        self.stage, self.rows, self.start, self.number, self.steps = stage, rows, start, number, steps
        self.definitions = {named.name: named.expr for named in stage.definitions}

    def mappings(self, todo, mapping, passed):
        """`todo` holds (pattern, its place in the unrolled tree, excluded). A place that was `passed` since
        the last row is not entered again, which is what ends an empty cycle."""
        if next(self.steps, None) is None:
            raise TooSlow
        if not todo:
            yield mapping
            return
        (pattern, place, excluded), rest = todo[0], todo[1:]
        at = self.start + len(mapping)
        if place in passed:
            return
        if isinstance(pattern, Variable):
            if self._fits(pattern.name, mapping, at):
                yield from self.mappings(rest, (*mapping, (pattern.name, excluded)), frozenset())
        elif not isinstance(pattern, Anchor) or at == (0 if pattern.at_start else len(self.rows)):
            for way in _ways(pattern, place, excluded):
                yield from self.mappings((*way, *rest), mapping, passed | {place})

    def _fits(self, name, mapping, at):
        if at == len(self.rows):
            return False
        if self.stage.within and self.rows[at][TIME] - self.rows[self.start][TIME] >= self.stage.within:
            return False
        labels = [*(label for label, _ in mapping), name]
        return name not in self.definitions or self.value(self.definitions[name], labels, len(labels)) is True

    def value(self, expr, labels, running, at=None):
        if isinstance(expr, Literal):
            return expr.value
        if isinstance(expr, MatchNumber):
            return self.number
        if isinstance(expr, Column):
            return self.rows[at][expr.name]
        if isinstance(expr, Classifier):
            return labels[at - self.start] if 0 <= at - self.start < len(labels) else None
        if not isinstance(expr, Navigate | Aggregate):
            return _call(expr, [self.value(arg, labels, running, at) for arg in expr.args])
        seen = labels if expr.final else labels[:running]
        places = [
            self.start + i for i, name in enumerate(seen) if not expr.variables or name in expr.variables
        ]
        if isinstance(expr, Aggregate):
            return _aggregate(
                expr, [tuple(self.value(a, labels, running, i) for a in expr.args) for i in places]
            )
        if expr.logical >= len(places):
            return None
        at = places[expr.logical if expr.first else -1 - expr.logical] + expr.physical
        return self.value(expr.args[0], labels, running, at) if 0 <= at < len(self.rows) else None


def _ways(pattern, place, excluded):
    """What may stand in the pattern's place, the preferred first."""

    def at(part, *step):
        return part, (*place, *step), excluded

    if isinstance(pattern, list):
        return pattern
    if isinstance(pattern, Anchor):
        return [[]]
    if isinstance(pattern, Exclusion):
        return [[(pattern.part, (*place, 0), True)]]
    if isinstance(pattern, Concatenation):
        return [[at(part, index) for index, part in enumerate(pattern.parts)]]
    if isinstance(pattern, Alternation):
        return [[at(part, index)] for index, part in enumerate(pattern.parts)]
    if isinstance(pattern, Permutation):
        orders = itertools.permutations(range(len(pattern.parts)))
        return [[at(pattern.parts[index], order, index) for index in order] for order in orders]

    def choice(again):
        return [again, []] if pattern.greedy else [[], again]

    required = [at(pattern.part, index) for index in range(pattern.least)]
    if pattern.most is None:
        loop = []
        again = [required[-1] if required else at(pattern.part, 0), at(loop, "loop")]
        loop.extend(choice(again))
        return [[*required, again[1]]] if required else choice(again)
    optional = []
    for index in reversed(range(pattern.least, pattern.most)):
        optional = [at(choice([at(pattern.part, index), *optional]), "optional", index)]
    return [[*required, *optional]]


_STRICT = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: int(left / right) if right else None,
    "%": lambda left, right: left - right * int(left / right) if right else None,
    "||": operator.add,
    "neg": operator.neg,
    "abs": abs,
    "not": operator.not_,
    "cast": float,
    "lower": str.lower,
    "length": len,
}


def _call(expr, values):
    name = expr.function
    if name in _STRICT:
        return None if None in values else _STRICT[name](*values)
    if name == "in":
        name, values = "or", [None if None in (values[0], item) else values[0] == item for item in values[1:]]
    if name in ("and", "or"):
        decisive = name == "or"
        return decisive if decisive in values else None if None in values else not decisive
    if name == "case":
        return next((then for test, then in zip(values[::2], values[1::2], strict=False) if test), values[-1])
    if name == "coalesce":
        return next((value for value in values if value is not None), None)
    assert name == "is_null"
    return values[0] is None


def _aggregate(total, rows):
    if not total.args:
        return len(rows)
    rows = list(dict.fromkeys(rows)) if total.distinct else rows
    if total.function == "array_agg":
        return [value for (value,) in rows] or None
    rows = [row for row in rows if row[-1] is not None]
    values = [row[0] for row in rows]
    if total.function in ("count", "count_if"):
        return len(values) if total.function == "count" else sum(values)
    if not rows:
        return None
    if total.function in ("min_by", "max_by"):
        return (min if total.function == "min_by" else max)(rows, key=lambda row: row[1])[0]
    simple = {"sum": sum, "min": min, "max": max, "avg": statistics.fmean, "var_pop": statistics.pvariance}
    return simple[total.function](values)
