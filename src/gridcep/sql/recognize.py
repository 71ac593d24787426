"""MATCH_RECOGNIZE."""

from collections.abc import Sequence
from dataclasses import replace

from gridcep.compute.aggregates import aggregate
from gridcep.compute.functions import call
from gridcep.model.events import PRIORITY
from gridcep.model.expr import Column, Expr, Named, Navigate, SortKey
from gridcep.model.types import DATE, TIMESTAMP
from gridcep.plan.match import Match, RowsPerMatch, SkipTo
from gridcep.plan.pattern import Alternation, Anchor, Concatenation, Pattern, Quantified, Variable
from gridcep.sql import event_model, literals
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.names import new_name, refuse_repeats, unused
from gridcep.sql.patterns import PatternScope, Variables, label, occurrences, pattern_of
from gridcep.sql.relation import CAUSES, Attribute, Edge, Relation
from gridcep.sql.scope import Scope
from gridcep.sql.syntax import Node
from gridcep.sql.windows import resorted

_ROWS = {
    "ONE ROW PER MATCH": RowsPerMatch.ONE,
    "ALL ROWS PER MATCH": RowsPerMatch.ALL_SHOW_EMPTY,
    "ALL ROWS PER MATCH SHOW EMPTY MATCHES": RowsPerMatch.ALL_SHOW_EMPTY,
    "ALL ROWS PER MATCH OMIT EMPTY MATCHES": RowsPerMatch.ALL_OMIT_EMPTY,
    "ALL ROWS PER MATCH WITH UNMATCHED ROWS": RowsPerMatch.ALL_WITH_UNMATCHED,
}
_SKIPS = {
    "skip_past_last_row": SkipTo.PAST_LAST_ROW,
    "skip_to_next_row": SkipTo.NEXT_ROW,
    "skip_to_first": SkipTo.FIRST,
    "skip_to_last": SkipTo.LAST,
}
# The most variables whose rows serve as a match's evidence.
_MOST_WITNESSES = 16


def _match_recognize(binder: Binder, relation: Relation, node: Node) -> Relation:
    relation, then_by = _ordered(binder.scope(relation.settled()), node)
    scope = binder.scope(relation)
    keys = [_key(scope, key) for key in node.inside("partition_by")]
    relation, names = relation.computed([key.expr for key in keys])
    keys = list(
        {
            name: replace(key, expr=relation.column(name)) for key, name in zip(keys, names, strict=True)
        }.values()
    )
    context = relation.enclosure.keys if relation.enclosure else ()
    written = node.child("pattern")[0]
    pattern = pattern_of(written)
    variables = Variables(pattern, node)
    skip = node.find(*_SKIPS)
    match = Match(
        inputs=(relation.stage,),
        partition_by=tuple(dict.fromkeys([*context, *names])),
        then_by=then_by,
        pattern=pattern,
        definitions=_definitions(binder, relation, variables, node),
        measures=(),
        rows=_rows(node),
        skip=_SKIPS[skip.kind] if skip else SkipTo.PAST_LAST_ROW,
        skip_variables=variables.members[variables.known(skip[0])] if skip and skip.children else (),
        within=_within(binder, relation, node),
        label=node.child("pattern").label.partition("(")[2][:-1].strip(),
        place=written.place,
    )
    refuse_repeats([measure[1] for measure in node.inside("measures")], "measure")
    measuring = PatternScope(binder.environment, relation, variables)
    measures = [
        Named(new_name(measure[1]), measuring.bind(measure[0])) for measure in node.inside("measures")
    ]
    if match.rows is not RowsPerMatch.ONE:
        return binder.aliased(_all_rows(scope, relation, match, keys, measures, node), node)
    if not keys and not measures:
        raise node.error("With ONE ROW PER MATCH, the result has no columns. Add MEASURES or PARTITION BY.")
    return binder.aliased(_one_row(relation, match, keys, measures), node)


def _key(scope: Scope, node: Node) -> Attribute:
    return Attribute(node[-1].text if node.kind in ("column", "dot") else node.label, scope.key(node))


def _ordered(scope: Scope, node: Node) -> tuple[Relation, tuple[SortKey, ...]]:
    """The events in the order asked for, and what breaks ties of time."""
    relation, written = scope.relation, node.inside("order_by")
    keys = [scope.sort_key(key) for key in written]
    if not keys:
        return relation, ()
    first = relation.describing("", keys[0].expr)
    # The results of windows are in order of their bounds, and as far apart if the windows are equally long.
    bound = first.bound
    in_step = (
        bound
        and bound.closed
        and (bound.edge is not Edge.START or bound.shape.size.micros or not node.find("within"))
    )
    if (first.is_time or in_step) and not keys[0].descending:
        relation, names = relation.computed([key.expr for key in keys[1:]])
        return relation, tuple(
            replace(key, expr=relation.column(n)) for key, n in zip(keys[1:], names, strict=True)
        )
    if first.expr.type == DATE:
        keys[0] = replace(keys[0], expr=scope.cast(first.expr, TIMESTAMP))
    return resorted(scope, relation, keys, written[0]), ()


def _within(binder: Binder, relation: Relation, node: Node) -> int | None:
    limit = node.find("within")
    if limit is None:
        return (
            relation.enclosure.longest
            if relation.enclosure and relation.timed and not _has_anchor(node)
            else None
        )
    if not relation.timed and node.find("order_by"):
        raise limit.error("WITHIN needs the first key of ORDER BY to be a TIMESTAMP, in ascending order.")
    binder.require_time(relation, limit)
    return literals.duration(limit[0])


def _has_anchor(node: Node) -> bool:
    return any(part.kind in ("row_start", "row_end") for part in node.child("pattern").walk())


def _rows(node: Node) -> RowsPerMatch:
    written = node.find("rows_per_match")
    rows = _ROWS[written.words] if written else RowsPerMatch.ONE
    for part in node.child("pattern").walk() if rows is RowsPerMatch.ALL_WITH_UNMATCHED else ():
        if part.kind == "row_exclusion":
            raise part.error("A pattern cannot exclude rows when the output is WITH UNMATCHED ROWS.")
    return rows


def _definitions(binder: Binder, relation: Relation, variables: Variables, node: Node) -> tuple[Named, ...]:
    conditions: dict[str, Expr] = {}
    for name, condition in node.inside("definitions"):
        if label(name) in conditions:
            raise name.error(f'"{name.text}" is defined twice. Join the conditions with AND.')
        scope = PatternScope(binder.environment, relation, variables, variables.in_pattern(name))
        conditions[label(name)] = scope.condition(condition)
    return tuple(Named(name, condition) for name, condition in conditions.items())


def _all_rows(
    scope: Scope,
    relation: Relation,
    match: Match,
    keys: Sequence[Attribute],
    measures: Sequence[Named],
    node: Node,
) -> Relation:
    """The standard's order of columns: partition, order, measures, then the rest."""
    carried = relation.columns_but(*match.partition_by)
    columns, measured = _named_apart(measures, relation.stage.schema.names)
    order = [scope.bind(key[0]) for key in node.inside("order_by")]
    rest = [replace(attribute, qualifier=None) for attribute in relation.attributes]
    leading = [
        a for expr in [*(key.expr for key in keys), *order] for a in rest if a.expr == expr and a.starred
    ]
    computed = [key for key in keys if all(key.expr != attribute.expr for attribute in leading)]
    # A key that had to be converted stands in for its column.
    rest = [a for a in rest if all(a.name.casefold() != key.name.casefold() for key in computed)]
    attributes = (
        *computed,
        *leading,
        *measured,
        *(attribute for attribute in rest if attribute not in leading),
    )
    return replace(relation, stage=replace(match, measures=columns, carried=carried), attributes=attributes)


def _one_row(
    relation: Relation, match: Match, keys: Sequence[Attribute], measures: Sequence[Named]
) -> Relation:
    columns, measured = _named_apart(measures, match.partition_by)
    ends, may_be_empty = _endings(match.pattern)
    for at, measure in enumerate(measures):
        expr = measure.expr
        if may_be_empty or not isinstance(expr, Navigate) or expr.first or expr.logical or expr.physical:
            continue
        # It reads the last row, whose time is that of the match.
        if not expr.variables or ends <= set(expr.variables):
            known = relation.describing("", expr.args[0])
            measured[at] = replace(measured[at], is_time=known.is_time, bound=known.bound)
    enclosure = relation.enclosure
    needs = [name for name in enclosure.needs if name not in match.partition_by] if enclosure else []
    kept = [Named(column.name, Navigate(column.type, (column,))) for column in map(relation.column, needs)]
    stage = replace(match, measures=(*columns, *kept, *_hidden_measures(relation, match)))
    # What a context says about itself stays readable.
    hidden_keys = [relation.column(name) for name in (*match.partition_by, *needs)]
    shown = {attribute.name.casefold() for attribute in (*keys, *measured)}
    context = [
        a
        for a in relation.visible
        if not a.starred and a.expr in hidden_keys and a.name.casefold() not in shown
    ]
    return replace(relation, stage=stage, attributes=(*keys, *measured, *context))


def _named_apart(
    measures: Sequence[Named], others: Sequence[str]
) -> tuple[tuple[Named, ...], list[Attribute]]:
    taken = set(others)
    columns, attributes = [], []
    for measure in measures:
        columns.append(Named(unused(measure.name, taken), measure.expr))
        taken.add(columns[-1].name)
        attributes.append(Attribute(measure.name, Column(measure.expr.type, columns[-1].name)))
    return tuple(columns), attributes


def _endings(pattern: Pattern) -> tuple[set[str], bool]:
    """The variables that can take the last row of a match, and whether the match may be empty."""
    match pattern:
        case Variable(name):
            return {name}, False
        case Anchor():
            return set(), True
        case Quantified(part, least):
            ends, may_be_empty = _endings(part)
            return ends, may_be_empty or least == 0
        case Concatenation(parts):
            found: set[str] = set()
            for ends, may_be_empty in map(_endings, reversed(parts)):
                found |= ends
                if not may_be_empty:
                    return found, False
            return found, True
    each = [_endings(part) for part in (pattern.parts if hasattr(pattern, "parts") else (pattern.part,))]
    combine = any if isinstance(pattern, Alternation) else all
    return set().union(*(ends for ends, _ in each)), combine(may_be_empty for _, may_be_empty in each)


def _hidden_measures(relation: Relation, match: Match) -> list[Named]:
    """A match's priority and evidence. Rows that an undefined loop merely passes over count for neither."""
    if not relation.carried():
        return []
    places = list(occurrences(match.pattern))
    defined = {definition.name for definition in match.definitions}
    witnesses = [name for name, repeats in places if name in defined or not repeats] or [
        name for name, _ in places
    ]
    names = tuple(dict.fromkeys(witnesses))
    measures = []
    if relation.has(PRIORITY):
        least = replace(aggregate("min", [relation.column(PRIORITY)]), variables=names)
        measures.append(Named(PRIORITY, event_model.priority_or(least, relation.priority)))
    if relation.has(CAUSES) and names:
        causes: list[Expr] = []
        column = relation.column(CAUSES)
        for name in dict.fromkeys([*names[: _MOST_WITNESSES - 1], names[-1]]):
            first, last = (
                Navigate(column.type, (column,), (name,), first=at_start) for at_start in (True, False)
            )
            is_single = [place for place in places if place[0] == name] == [(name, False)]
            causes += [last] if is_single else [first, call("nullif", [last, first])]
        measures.append(Named(CAUSES, event_model.all_causes(causes)))
    return measures


EXTENSION = Extension(suffixes={"match_recognize": _match_recognize})
