"""SELECT, and what surrounds it: WITH, FROM, UNION, ORDER BY and LIMIT."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gridcep.compute.aggregates import aggregate
from gridcep.compute.functions import common_type
from gridcep.model.errors import ProgramError
from gridcep.model.events import PRIORITY, SEQ, is_hidden
from gridcep.model.expr import Aggregate, Column, Expr, Literal, Named, SortKey
from gridcep.model.types import BIGINT, TEXT, type_name
from gridcep.plan.basic import Select, Sort, Union
from gridcep.plan.over import WHOLE_PARTITION
from gridcep.sql import event_model, limits, literals
from gridcep.sql.binder import Binder, Extension, renamed
from gridcep.sql.grouping import Grouping, GroupScope, Lift, distinct, group, lifted
from gridcep.sql.grouping_sets import grouping_sets
from gridcep.sql.names import nearest, new_name, positions
from gridcep.sql.over import first_of_each, has_over, with_over
from gridcep.sql.over_calls import OverCall, Spec, check_windows
from gridcep.sql.recursion import reads_itself, recursive
from gridcep.sql.relation import CAUSES, Attribute, Relation
from gridcep.sql.resolver import NoSuchColumn
from gridcep.sql.scope import Scope
from gridcep.sql.shapes import unnest_outputs
from gridcep.sql.subqueries import QueryScope, has_subquery, with_subqueries
from gridcep.sql.syntax import Node
from gridcep.sql.values import one_row, values
from gridcep.sql.windows import PENDING_BOUNDS, group_window, with_bounds

_SORT_KEY = "$order"


def _query(binder: Binder, node: Node) -> Relation:
    for named in (named for clause in node.all("with") for named in clause.all("named_query")):
        if node.child("with").find("recursive") and reads_itself(binder, named, named):
            binder.named[named] = recursive(binder, named)
        else:
            binder.named[named] = renamed(binder.relation(named.child("query")), named)
    body, order = node.child("select", "values", "union", "query"), node.inside("order_by")
    if body.kind == "select":
        relation, keys = _select(binder, body, order)
    else:
        relation = binder.relation(body)
        scope = binder.scope(relation)
        keys = [scope.sort_key(key, _output(key[0], relation.visible)) for key in order]
    return _sorted(binder, relation, keys, node)


def _sorted(binder: Binder, relation: Relation, keys: Sequence[SortKey], node: Node) -> Relation:
    limit, offset = node.find("limit"), node.find("offset")
    if not (keys or limit or offset):
        return relation
    skipped = literals.whole_number(offset[0], "OFFSET") if offset else 0
    most = skipped + literals.whole_number(limit[0], "LIMIT") if limit else None
    # Without priorities of their own, no rows can overtake others after the sort.
    ahead = Select(inputs=(relation.stage,), columns=relation.passed(relation.columns_but(PRIORITY)))
    stage = Sort(inputs=(ahead,), keys=tuple(keys), limit=most, place=node.place)
    kept = (Attribute(a.name, a.expr) for a in relation.attributes if a.name != _SORT_KEY)
    result = Relation(stage, tuple(kept), timed=False, priority=relation.priority)
    if not skipped:
        return result
    after = binder.scope(result).call(">=", Column(BIGINT, SEQ), Literal(BIGINT, skipped))
    return result.extended(where=after, label=f"OFFSET {skipped}")


def _select(binder: Binder, node: Node, order: Sequence[Node] = ()) -> tuple[Relation, list[SortKey]]:
    """The result, in which hidden attributes hold what it is to be sorted by."""
    source = node.find("from")
    if source is None and node in binder.statement.node.inside("query"):
        raise node.error("This SELECT has no FROM. Name the stream that it reads.")
    first = None
    if source and source[0].kind in binder.language.selects:
        first, node = binder.language.selects[source[0].kind](binder, node)
    relation, node = group_window(binder, _from(binder, source, first) if source else one_row(), node)
    relation, node = unnest_outputs(binder, relation, node)
    where = next((_where(binder, relation, node, test) for test in node.inside("where")), None)
    if where is not None and has_subquery(where):
        if any(part in PENDING_BOUNDS for part in where.walk()):
            relation = with_bounds(binder.scope(relation), relation)
        relation, (where,) = with_subqueries(binder, relation, [where], filters=True)
    scope = QueryScope(binder, relation)
    scope.windows = node.inside("windows")
    check_windows(scope.windows)
    outputs = _select_list(scope, node.child("select_items"))
    scope.aliases = outputs[:]
    keys = [scope.sort_key(key, _output(key[0], outputs)) for key in order]
    firsts = [scope.key(key, _output(key, outputs)) for key in node.inside("distinct_on")]
    for key, written in zip(keys, order, strict=True):
        if node.find("distinct") and all(output.expr != key.expr for output in outputs):
            raise written.error("With DISTINCT, ORDER BY can only use what is selected.")
    places = [_place(expr, outputs) for expr in (*(key.expr for key in keys), *firsts)]
    result = _rows(binder, scope, node, outputs, where)
    if node.find("distinct"):
        result = distinct(binder.environment, result, node)
    placed = [result.attributes[at].expr for at in places]
    keys = [replace(key, expr=expr) for key, expr in zip(keys, placed, strict=False)]
    if clause := node.find("distinct_on"):
        result = first_of_each(binder, result, placed[len(keys) :], keys, clause)
    return result, keys


def _where(binder: Binder, relation: Relation, select: Node, test: Node) -> Expr:
    """A name that no input column has may be that of an output."""
    scope = QueryScope(binder, relation)
    try:
        return scope.row_condition(test)
    except NoSuchColumn:
        outputs = QueryScope(binder, relation)
        outputs.windows, plain = select.inside("windows"), []
        with suppress(ProgramError):
            plain = [
                each for each in _select_list(outputs, select.child("select_items")) if _is_of_row(each.expr)
            ]
        scope.aliases = plain
        return scope.row_condition(test)


def _is_of_row(expr: Expr) -> bool:
    return not any(isinstance(part, Aggregate | OverCall | Grouping) for part in expr.walk())


def _place(expr: Expr, outputs: list[Attribute]) -> int:
    """Where it stands among the outputs, to which it is added as a hidden one if need be."""
    if all(output.expr != expr for output in outputs):
        outputs.append(Attribute(_SORT_KEY, expr))
    return [output.expr for output in outputs].index(expr)


def _rows(
    binder: Binder, scope: GroupScope, node: Node, outputs: list[Attribute], where: Expr | None
) -> Relation:
    """After WHERE, GROUP BY, HAVING, OVER and QUALIFY."""
    having, qualify = (next(map(scope.condition, node.inside(kind)), None) for kind in ("having", "qualify"))
    if having is not None and has_over(having):
        raise node.child("having").error("HAVING comes before OVER. Filter by a window's value with QUALIFY.")
    sets = _grouping_sets(scope, node)
    exprs, last_filter = [*(output.expr for output in outputs), *filter(None, [qualify])], "where"
    if node.find("group_by") or scope.aggregates or scope.groupings or having is not None:
        relation, lift = _grouped(binder, scope, sets, where, node)
        exprs, where, last_filter = list(map(lift, exprs)), having and lift(having), "having"
        if where is not None:
            relation, (where,) = with_subqueries(binder, relation, [where], filters=True)
        hidden = []
    else:
        relation = with_bounds(scope, scope.relation)
        hidden = [attribute for attribute in relation.attributes if is_hidden(attribute.name)]
    if qualify is not None or any(has_over(expr) or has_subquery(expr) for expr in exprs):
        if where is not None:
            relation = relation.extended(where=where, label=node.child(last_filter)[0].label)
        relation, exprs = with_over(binder, *with_subqueries(binder, relation, exprs))
        where, last_filter = qualify and exprs.pop(), "qualify"
    named = [
        *zip((output.name for output in outputs), exprs, strict=True),
        *((a.name, a.expr) for a in hidden),
    ]
    label = "".join(test.label for test in node.inside(last_filter))
    return relation.projected([relation.describing(*each) for each in named], where, label)


def _grouping_sets(scope: GroupScope, select: Node) -> list[list[Expr]]:
    clause = select.find("group_by")
    if clause is None:
        return [[]]
    key = clause[0]
    if clause.label.upper() == "GROUP BY ALL" and not (scope.find(key[0]) or _output(key, scope.aliases)):
        own = (output.expr for output in scope.aliases if output.expr.columns())
        sets = [[scope.key(key, e) for e in own if _is_of_row(e)]]
    else:
        sets = grouping_sets(clause, lambda key: scope.group_key(key, _position(key, scope.aliases)))
    if any(has_subquery(key) for keys in sets for key in keys):
        raise clause.error("GROUP BY cannot use a subquery. Give it a name in an inner query.")
    return sets


def _grouped(
    binder: Binder, scope: GroupScope, sets: Sequence[Sequence[Expr]], where: Expr | None, select: Node
) -> tuple[Relation, Lift]:
    if len(sets) == 1 and not scope.groupings:
        return group(scope, sets[0], where, select)
    keys = list(dict.fromkeys(key for own in sets for key in own))
    for grouping, node in scope.groupings.items():
        if not (0 < len(grouping.keys) < 63 and set(grouping.keys) <= set(keys)):
            raise node.error("GROUPING takes keys of GROUP BY.")
    parts = []
    for own in sets:
        relation, lift = group(scope, own, where, select)
        row = [lift(key) if key in own else Literal(key.type, None) for key in keys]
        row += map(lift, scope.aggregates)
        bits = (
            sum((key not in own) << at for at, key in enumerate(reversed(g.keys))) for g in scope.groupings
        )
        row += (Literal(BIGINT, number) for number in bits)
        parts.append((relation.projected([relation.describing("value", value) for value in row]), select))
    united = _all_of(binder, parts)
    columns = (attribute.expr for attribute in united.attributes)
    results = dict(zip([*keys, *scope.aggregates, *scope.groupings], columns, strict=True))
    return united, partial(lifted, scope, results)


def _select_list(scope: GroupScope, items: Node) -> list[Attribute]:
    outputs: list[Attribute] = []
    scope.aliases = outputs
    for item in items:
        outputs += _outputs(scope, item)
        if len(outputs) > limits.COLUMNS:
            raise item.error(f"A SELECT may have {limits.COLUMNS:,} columns at most.")
    return outputs


def _outputs(scope: GroupScope, item: Node) -> list[Attribute]:
    if item.kind == "star":
        return [Attribute(known.name, scope.read(known, item)) for known in _starred(scope, item)]
    if item.kind == "changed_star":
        return _changed(scope, item)
    expr = item[0]
    if len(item.children) > 1:
        name = new_name(item[1])
    elif expr.kind in ("column", "dot"):
        name = expr[-1].text
    else:
        name = expr.label
    return [Attribute(name, scope.bind(expr))]


def _changed(scope: GroupScope, item: Node) -> list[Attribute]:
    """The columns of `*` after EXCLUDE and REPLACE."""
    columns = _outputs(scope, item[0])
    names, changes = [column.name for column in columns], dict[int, Expr | None]()
    written = [
        *((name, None) for name in item.inside("excluded")),
        *((name, value) for value, name in item.inside("replaced")),
    ]
    for name, value in written:
        if not (found := positions(name, names)) or found[0] in changes:
            raise name.error(f'There is no column "{name.text}" left to change.{nearest(name, names)}')
        new = None if value is None else scope.bind(value)
        changes.update(dict.fromkeys(found, new))
    kept = [
        Attribute(own.name, expr) for at, own in enumerate(columns) if (expr := changes.get(at, own.expr))
    ]
    if not kept:
        raise item.error("This leaves no column.")
    return kept


def _starred(scope: Scope, star: Node) -> Sequence[Attribute]:
    if not star.children:
        return [attribute for attribute in scope.relation.visible if attribute.starred]
    if star[0].kind != "column" or not (members := scope.members(star[0][0])):
        hint = nearest(star[0][0], scope.qualifiers()) if star[0].kind == "column" else ""
        raise star.error(f'Nothing in FROM is named "{star[0].label}".{hint}')
    return [attribute for attribute in members if not is_hidden(attribute.name)]


def _position(key: Node, outputs: Sequence[Attribute]) -> Expr | None:
    if key.kind != "number":
        return None
    return outputs[literals.whole_number(key, "A column's position", 1, len(outputs)) - 1].expr


def _output(key: Node, outputs: Sequence[Attribute]) -> Expr | None:
    """In ORDER BY, a name means an output column first."""
    if key.kind != "column":
        return _position(key, outputs)
    found = {outputs[at].expr for at in positions(key[0], [output.name for output in outputs])}
    if len(found) > 1:
        raise key.error(f'More than one output column is named "{key[0].text}".')
    return found.pop() if found else None


def _from(binder: Binder, node: Node, first: Relation | None = None) -> Relation:
    relation = first or binder.relation(node[0])
    for suffix in node.children[1:]:
        relation = with_bounds(binder.scope(relation), relation)
        relation = binder.language.suffixes[suffix.kind](binder, relation, suffix)
    return relation


def _union(binder: Binder, node: Node) -> Relation:
    """INTERSECT binds more tightly than UNION and EXCEPT."""
    terms: list[tuple[Node, Relation, Node]] = [(node, binder.relation(node[0]), node[0])]
    for kind, term in zip(node.children[1::2], node.children[2::2], strict=True):
        relation = binder.relation(term)
        if kind.words.startswith("INTERSECT"):
            kind, relation = terms[-1][0], _compared(binder, terms.pop()[1:], (relation, term), kind)
        terms.append((kind, relation, term))
    parts = [terms[0][1:]]
    for kind, relation, term in terms[1:]:
        if kind.words.startswith("EXCEPT"):
            left = parts[0] if len(parts) == 1 else (_all_of(binder, parts), term)
            parts = [(_compared(binder, left, (relation, term), kind), term)]
            continue
        parts.append((relation, term))
        if kind.words != "UNION ALL":
            parts = [(distinct(binder.environment, _all_of(binder, parts), kind), term)]
    return parts[0][0] if len(parts) == 1 else _all_of(binder, parts)


def _compared(
    binder: Binder, left: tuple[Relation, Node], right: tuple[Relation, Node], kind: Node
) -> Relation:
    """EXCEPT and INTERSECT group the rows of both sides. With ALL, the n-th copies of a row form a group."""
    sides = []
    for side, row in enumerate(_aligned(binder, [left, right])):
        relation, term = (left, right)[side]
        row = [attribute for attribute in row if not is_hidden(attribute.name)]
        copy: Expr = Literal(BIGINT, 1)
        if kind.words.endswith("ALL"):
            keys = tuple(binder.scope(relation).key(term, attribute.expr) for attribute in row)
            relation, (copy,) = with_over(
                binder, relation, [Spec(keys, (), WHOLE_PARTITION, kind.place).ranking("row_number")]
            )
        sides.append(
            (
                relation.projected([*row, Attribute("copy", copy), Attribute("side", Literal(BIGINT, side))]),
                term,
            )
        )
    both = _all_of(binder, sides)
    scope, (*row, copies, marks) = GroupScope(binder.environment, both), both.attributes
    keys = tuple(scope.key(kind, attribute.expr) for attribute in row)
    first, last = aggregate("min", [marks.expr]), aggregate("max", [marks.expr])
    scope.aggregates = dict.fromkeys([first, last])
    grouped, lift = group(scope, [*keys, copies.expr], None, kind)
    test = (
        scope.call("<", first, last)
        if kind.words.startswith("INTERSECT")
        else scope.call("=", last, Literal(BIGINT, 0))
    )
    outputs = [
        grouped.describing(attribute.name, lift(key)) for attribute, key in zip(row, keys, strict=True)
    ]
    return grouped.projected(outputs, lift(test), kind.words)


def _all_of(binder: Binder, parts: Sequence[tuple[Relation, Node]]) -> Relation:
    relations = [relation for relation, _ in parts]
    rows = _aligned(binder, parts)
    by_data = any(relation.has(PRIORITY) for relation in relations)
    selects = []
    for relation, row in zip(relations, rows, strict=True):
        hidden = []
        if by_data:
            hidden.append(Named(PRIORITY, event_model.priority_of(relation)))
        if binder.evidence:
            hidden.append(
                Named(CAUSES, relation.column(CAUSES) if relation.has(CAUSES) else Literal(TEXT, None))
            )
        selects.append(relation.projected(row, hidden=hidden))
    attributes = [
        replace(
            same[0],
            is_time=all(a.is_time for a in same),
            bound=same[0].bound if len({a.bound for a in same}) == 1 else None,
            in_step=False,
            of_time=same[0].of_time if len({a.of_time for a in same}) == 1 else None,
        )
        for same in zip(*(select.attributes for select in selects), strict=True)
    ]
    stage = Union(inputs=tuple(select.stage for select in selects), place=parts[0][1].place)
    return Relation(
        stage, tuple(attributes), all(r.timed for r in relations), min(r.priority for r in relations)
    )


def _aligned(binder: Binder, parts: Sequence[tuple[Relation, Node]]) -> list[list[Attribute]]:
    """Each part's attributes with the names of the first part's, and with types that all share."""
    first = parts[0][0]
    shared = [f"${name}" for name in event_model.FUNCTIONS if name in binder.statement.functions]
    shared = [
        name for name in shared if all(sum(a.name == name for a in r.attributes) == 1 for r, _ in parts)
    ]
    rows = [[*r.visible, *(a for name in shared for a in r.attributes if a.name == name)] for r, _ in parts]
    types = [attribute.expr.type for attribute in rows[0]]
    for row, (relation, term) in zip(rows, parts, strict=True):
        if len(row) != len(types):
            raise term.error(
                f"This part of the UNION has {len(relation.visible)} columns, "
                f"and the first has {len(first.visible)}."
            )
        for at, attribute in enumerate(row):
            try:
                types[at] = common_type([types[at], attribute.expr.type])
            except ProgramError:
                raise term.error(
                    f'"{attribute.name}" is {type_name(attribute.expr.type)} here, '
                    f"but column {at + 1} of the UNION is {type_name(types[at])}."
                ) from None
    cast = binder.scope(first).cast
    return [
        [
            replace(a, name=named.name, expr=cast(a.expr, kind))
            for a, named, kind in zip(row, rows[0], types, strict=True)
        ]
        for row in rows
    ]


EXTENSION = Extension(
    relations={
        "query": _query,
        "select": lambda binder, node: _select(binder, node)[0],
        "union": _union,
        "values": values,
        "from": _from,
        "stream_name": Binder.stream,
        "table_name": Binder.stream,
        "stream": lambda binder, node: binder.aliased(binder.stream(node[0]), node),
        "subquery": lambda binder, node: binder.aliased(binder.relation(node[0]), node),
    },
    timed=frozenset({"within"}),
)
