"""A SELECT over a situation: which parts of it choose and measure events, and which see finished matches.

The first go into the stage. The SELECT is handed back without them, to be bound like any other.
"""

from dataclasses import replace

from gridcep.model.errors import ProgramError
from gridcep.model.expr import Call, Expr, Named, Navigate
from gridcep.plan.situation import Form, steps_named
from gridcep.sql.binder import Binder, Extension
from gridcep.sql.join_kinds import join_kind
from gridcep.sql.names import positions
from gridcep.sql.relation import Attribute, Relation
from gridcep.sql.situation_draft import conjuncts
from gridcep.sql.situation_forms import outline
from gridcep.sql.situation_scopes import (
    NAVIGATIONS,
    ConditionScope,
    MeasureScope,
    is_measure,
    merged,
    unqualified,
)
from gridcep.sql.syntax import Node, branch, token


class _SituationSelect:
    def __init__(self, binder: Binder, select: Node) -> None:
        self._select = select
        self._node, *suffixes = select.child("from")
        self._outline = outline(binder, self._node)
        self._draft = self._outline.draft
        # After anything but a lookup the rows are no longer the matches.
        self._sees_matches = all(
            each.kind == "join" and not each.find("within") and join_kind(each).name not in ("RIGHT", "FULL")
            for each in suffixes
        )
        own, context = self._outline.attributes, self._outline.context
        if context and self._draft.form is Form.AT_LEAST:
            context = [replace(known, qualifier=context[0].qualifier) for known in merged(context)]
        self._steps = [*own, *context]
        self._plain = unqualified(self._draft, own)
        self._lifted: dict[str, Attribute] = {}

    def bound(self) -> tuple[Relation, Node]:
        draft = self._draft
        for written, operand in zip(self._node.all("operand"), draft.operands.values(), strict=True):
            scope = ConditionScope(draft, self._steps, operand.step.name)
            for part in (part for condition in written.inside("where") for part in conjuncts(condition)):
                draft.require(scope.condition(part), part, operand)
        select = self._rewritten() if self._sees_matches else self._select
        draft.infer_keys(self._node)

        keys = [known for known in self._steps if known.qualifier is None]
        aliased = [replace(known, starred=False) for known in self._steps if known.qualifier]
        attributes = [draft.measured(self._timed(known)) for known in (*keys, *self._plain, *aliased)]
        options = self._outline.options
        enclosing = [Named(column.name, draft.measure(column.expr)) for column in self._outline.enclosing]
        matches = draft.relation([*attributes, *self._lifted.values()], self._outline.closings, **options)
        if self._outline.enclosure is not None:
            matches = replace(matches.extended(enclosing), enclosure=self._outline.enclosure)
        return matches, select

    def _rewritten(self) -> Node:
        clauses = []
        for clause in self._select:
            if clause.kind == "select_items":
                items = [item for written in clause for item in self._expanded(written)]
                lifted = (
                    items if self._select.find("group_by") else [self._lift(i, self._repeats) for i in items]
                )
                clauses.append(branch(clause, clause.kind, lifted))
            elif clause.kind != "where":
                clauses.append(clause)
            elif rest := [self._lift(part, True) for part in conjuncts(clause[0]) if not self._chooses(part)]:
                clauses.append(
                    branch(clause, "where", [branch(clause[0], "conjunction", rest)] if rest[1:] else rest)
                )
        return branch(self._select, "select", clauses)

    @property
    def _repeats(self) -> bool:
        """Without a repetition, an aggregate can only be meant to go over all matches."""
        counts = (operand.step.most for operand in self._draft.operands.values())
        return self._outline.options["count"] > 1 or any(most != 1 for most in counts)

    def _chooses(self, part: Node) -> bool:
        """Makes a part of the outer WHERE a condition of steps, if it can be one."""
        if any(is_measure(each, self._draft) for each in part.walk()):
            return False
        try:
            condition = ConditionScope(self._draft, [*self._steps, *self._plain]).condition(part)
        except ProgramError:
            # It may name a table that is joined later. If not, it fails again as a filter.
            return False
        if self._draft.form is Form.AT_LEAST and not self._draft.sole_operands(condition):
            return False
        if self._asks_if_missing(condition):
            return False
        self._draft.require(condition, part)
        return True

    def _asks_if_missing(self, condition: Expr) -> bool:
        """`b.v IS NULL` of a step that may take no event is a question about the match."""
        steps = [self._draft.operands[name].step for name in steps_named(condition)]
        one_of_several = self._draft.form is Form.AT_LEAST and len(steps) < len(self._draft.operands)
        tests_null = any(
            isinstance(p, Call) and p.function in ("is_null", "coalesce") for p in condition.walk()
        )
        return tests_null and (one_of_several or any(step.least == 0 for step in steps))

    def _lift(self, node: Node, aggregates: bool) -> Node:
        """With a column of the stage in the place of each FIRST and LAST, and of each aggregate if asked."""
        if is_measure(node, self._draft) and (aggregates or node[0].text.casefold() in NAVIGATIONS):
            measure = MeasureScope(self._draft, self._steps).measure(node)
            return self._column(node, self._timed(Attribute(node.label, measure)))
        if not node.children or node.kind == "scalar_query":
            return node
        if node.kind == "over":
            # The function itself goes over matches. Its arguments may be measures of one.
            call = branch(node[0], node[0].kind, [self._lift(child, aggregates) for child in node[0]])
            return branch(
                node, "over", [call, *(self._lift(child, aggregates) for child in node.children[1:])]
            )
        return branch(node, node.kind, [self._lift(child, aggregates) for child in node])

    def _column(self, node: Node, attribute: Attribute) -> Node:
        self._lifted[attribute.name] = replace(
            attribute, expr=self._draft.measure(attribute.expr), starred=False
        )
        return branch(node, "column", [token(node, attribute.name)])

    def _expanded(self, item: Node) -> list[Node]:
        """`b.*` as the columns of b, which `*` has under other names."""
        steps = list(self._draft.operands)
        if not (item.kind == "star" and item.children and item[0].kind == "column"):
            return [item]
        if not (found := positions(item[0][0], steps)):
            return [item]
        columns = []
        for known in self._steps:
            if known.qualifier == steps[found[0]] and known.starred:
                value = self._column(
                    item, self._timed(replace(known, name=f"{item.label} {known.name}", qualifier=None))
                )
                columns.append(branch(item, "select_item", [value, token(item, known.name)]))
        return columns

    def _reads_time(self, measure: Expr) -> bool:
        """Whether it is the time column of whichever event it reads."""
        if not isinstance(measure, Navigate):
            return False
        times = {known.expr for known in self._steps if known.is_time}
        steps = measure.variables or self._draft.operands
        return all(Navigate(measure.type, measure.args, (step,)) in times for step in steps)

    def _timed(self, attribute: Attribute) -> Attribute:
        """Marked as the match's time only if it is that of its last event, and no deadline follows."""
        measure, draft = attribute.expr, self._draft
        if (
            not (isinstance(measure, Navigate) and self._reads_time(measure))
            or measure.first
            or measure.logical
        ):
            return replace(attribute, is_time=False)
        operands = list(draft.operands.values())
        closers = operands[-1:] if draft.form is Form.SEQUENCE else operands
        is_last = all(each.step.name in measure.variables and not each.is_special for each in closers)
        return replace(attribute, is_time=is_last)


EXTENSION = Extension(
    selects={"situation": lambda binder, select: _SituationSelect(binder, select).bound()},
    timed=frozenset({"situation"}),
)
