"""UNNEST and UNPIVOT."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from gridcep.model.expr import Column, Expr, Literal, Named
from gridcep.model.types import BIGINT, TEXT, type_name
from gridcep.plan.unnest import Unnest
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.names import new_name, refuse_repeats
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.situation_draft import is_known
from gridcep.sql.syntax import Node, branch, token
from gridcep.sql.table_joins import claim


def _spread(relation: Relation, arrays: Sequence[Expr], node: Node) -> tuple[Unnest, list[Column]]:
    """The stage, and its columns for the items and for their number."""
    relation, names = relation.computed(arrays)
    taken = set(relation.stage.schema.names)
    items = tuple(Named(claim("$item", taken), relation.column(name)) for name in names)
    stage = Unnest(
        inputs=(relation.stage,),
        kept=relation.columns_but(),
        arrays=items,
        number=claim("$number", taken),
        place=node.place,
    )
    return stage, [
        *(Column(item.expr.type.value_type, item.name) for item in items),
        Column(BIGINT, stage.number),
    ]


def _unnest(binder: Binder, relation: Relation, node: Node) -> Relation:
    scope, kind = binder.scope(relation), node.find("join_kind")
    if kind and kind.words not in ("CROSS", "INNER", "LEFT", "LEFT OUTER"):
        raise kind.error("UNNEST goes with a comma, CROSS JOIN, JOIN or LEFT JOIN.")
    written = [
        part for part in node if part.kind not in ("comma", "join_kind", "ordinality", "alias", "join_on")
    ]
    stage, (*items, number) = _spread(relation, _arrays(binder, relation, written), node)
    counted = [Attribute("ordinality", number)] * bool(node.find("ordinality"))
    alias = node.find("alias")
    names = alias.inside("column_names") if alias else ()
    own = [Attribute(alias[0].text if alias and not items[1:] else "unnest", item) for item in items]
    if len(items) == 1 and pa.types.is_struct(items[0].type) and len(names) != 1 + len(counted):
        own = [
            Attribute(name, scope.call("field", items[0], Literal(TEXT, name)))
            for name in items[0].type.names
        ]
    added = binder.aliased(Relation(stage, (*own, *counted)), node)
    spread = replace(relation, stage=stage, attributes=(*relation.attributes, *added.attributes))
    where = next(map(binder.scope(spread).condition, node.inside("join_on")), None)
    outer = kind is not None and kind.words.startswith("LEFT")
    return replace(
        spread,
        stage=replace(
            stage, where=None if isinstance(where, Literal) and where.value else where, outer=outer
        ),
    )


def unnest_outputs(binder: Binder, relation: Relation, select: Node) -> tuple[Relation, Node]:
    """For unnest(array) in a SELECT list: the relation with the items, and a SELECT that reads those."""
    calls: list[Node] = []

    def rewritten(node: Node) -> Node:
        if node.kind == "function" and node[0].text.casefold() == "unnest" and len(node.children) == 2:
            calls.append(node[1])
            return branch(node, "expansion", [branch(node, "column", [token(node, f"unnest {len(calls)}")])])
        return (
            branch(node, node.kind, list(map(rewritten, node)))
            if node.children and node.kind != "query"
            else node
        )

    if "unnest" not in binder.statement.functions or "unnest" in binder.environment.functions:
        return relation, select
    select = branch(
        select, "select", [rewritten(part) if part.kind == "select_items" else part for part in select]
    )
    if not calls:
        return relation, select
    stage, (*items, _) = _spread(relation, _arrays(binder, relation, calls), calls[0])
    added = (Attribute(f"unnest {number}", item, starred=False) for number, item in enumerate(items, 1))
    return replace(relation, stage=stage, attributes=(*relation.attributes, *added)), select


def _arrays(binder: Binder, relation: Relation, written: Sequence[Node]) -> list[Expr]:
    arrays = list(map(binder.scope(relation).bind, written))
    for array, part in zip(arrays, written, strict=True):
        if not pa.types.is_list(array.type):
            raise part.error(f"UNNEST takes an ARRAY, and this is {type_name(array.type)}.")
    return arrays


def _unpivot(binder: Binder, relation: Relation, node: Node) -> Relation:
    scope, (value, name), listed = binder.scope(relation), node.names, node.child("unpivoted")
    refuse_repeats([column[0] for column in listed], "column")
    columns = [scope.attribute(column[0]) for column in listed]
    labels = (
        written[1].text if len(written.children) > 1 else own.name
        for written, own in zip(listed, columns, strict=True)
    )
    with listed.blamed():
        values = scope.call("array", *(column.expr for column in columns))
    stage, (label, item, _) = _spread(
        relation, [scope.call("array", *(Literal(TEXT, text) for text in labels)), values], node
    )
    stage = replace(stage, where=None if node.find("include_nulls") else is_known(item))
    kept = (attribute for attribute in relation.attributes if attribute not in columns)
    attributes = (*kept, Attribute(new_name(name), label), Attribute(new_name(value), item))
    return binder.aliased(replace(relation, stage=stage, attributes=attributes), node)


EXTENSION = Extension(suffixes={"unnest": _unnest, "unpivot": _unpivot})
