"""Match stages and batches for the matcher's tests, without the SQL front end."""

import pyarrow as pa

from gridcep.compute.functions import call
from gridcep.model.events import SEQ, TIME
from gridcep.model.expr import Column, Literal, Named, Navigate
from gridcep.model.types import BIGINT, TEXT
from gridcep.plan.basic import Source
from gridcep.plan.match import Match
from gridcep.plan.pattern import Concatenation, Quantified, Variable

SOURCE = Source(name="events", columns=(pa.field("key", TEXT), pa.field("v", BIGINT), pa.field("tag", TEXT)))
V, TAG = Column(BIGINT, "v"), Column(TEXT, "tag")


def constant(value):
    return Literal(TEXT if isinstance(value, str) else BIGINT, value)


def f(name, *args):
    return call(name, [constant(arg) if isinstance(arg, int | str) else arg for arg in args])


def at(expr, variables="", **where):
    return Navigate(expr.type, (expr,), tuple(variables), **where)


def chain(text):
    """A pattern such as "A X*? B+", with variables of one letter."""
    counts = {"+": (1, None), "*": (0, None), "?": (0, 1)}
    return Concatenation(
        tuple(
            Quantified(Variable(word[0]), *counts[word[1]], len(word) == 2) if word[1:] else Variable(word)
            for word in text.split()
        )
    )


def stage(pattern, definitions, measures=None, **options):
    measures = {"first": at(V, first=True), "last": at(V)} if measures is None else measures
    return Match(
        inputs=(SOURCE,),
        partition_by=options.pop("partition_by", ("key",)),
        pattern=chain(pattern) if isinstance(pattern, str) else pattern,
        definitions=tuple(Named(*item) for item in definitions.items()),
        measures=tuple(Named(*item) for item in measures.items()),
        **options,
    )


def events(values, *, times=None, keys=None, tags=None):
    count = len(values)
    times = list(range(count)) if times is None else times
    columns = {"key": keys or ["k"] * count, "v": values, "tag": tags or [None] * count}
    return pa.record_batch(columns | {TIME: times, SEQ: times and list(range(count))}, schema=SOURCE.schema)
