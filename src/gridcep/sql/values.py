"""VALUES. No input brings such rows, so they are spread from constant arrays."""

import pyarrow as pa

from gridcep.model.expr import Column, Named
from gridcep.model.types import TIMESTAMP
from gridcep.plan.basic import Source
from gridcep.plan.unnest import Unnest
from gridcep.plan.window import Whole, Window
from gridcep.sql.binder import Binder
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.syntax import Node

MOST_ROWS = 1_000
# A stream without events, which ends when the others do.
NOTHING = Source(name="$nothing", columns=(pa.field("ts", TIMESTAMP),), time_column="ts", built_in=True)


def one_row() -> Relation:
    """Without columns. It comes at the end of the input."""
    return Relation(Window(inputs=(NOTHING,), shape=Whole(), keys=(), aggregates=()), (), timed=False)


def values(binder: Binder, node: Node) -> Relation:
    if len(node.children) > MOST_ROWS:
        raise node[MOST_ROWS].error(f"VALUES may have {MOST_ROWS:,} rows. Put more into a table's file.")
    scope, width = binder.scope(one_row()), len(node[0].children)
    for row in node:
        if len(row.children) != width:
            raise row.error(f"This row has {len(row.children)} values, and the first has {width}.")
    with node.blamed():
        arrays = [scope.call("array", *(scope.bind(row[at]) for row in node)) for at in range(width)]
    named = tuple(Named(f"col{at}", array) for at, array in enumerate(arrays))
    stage = Unnest(inputs=(scope.relation.stage,), kept=(), arrays=named, number="$number", place=node.place)
    columns = (Attribute(each.name, Column(each.expr.type.value_type, each.name)) for each in named)
    return Relation(stage, tuple(columns), timed=False)


def constant_arrays(rows: Relation) -> tuple[Named, ...]:
    """If these are the rows of VALUES as written, its columns."""
    stage = rows.stage
    is_written = isinstance(stage, Unnest) and stage.inputs[0].id == one_row().stage.id
    return stage.arrays if isinstance(stage, Unnest) and is_written else ()
