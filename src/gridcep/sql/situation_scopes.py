"""What names and calls mean in the expressions of a situation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gridcep.compute.aggregates import is_aggregate
from gridcep.model.events import is_hidden
from gridcep.model.expr import Expr, Navigate
from gridcep.plan.situation import Form, steps_named
from gridcep.sql import event_model
from gridcep.sql.literals import whole_number
from gridcep.sql.names import nearest, positions, unused
from gridcep.sql.relation import Attribute
from gridcep.sql.scope import Scope, plain_arguments
from gridcep.sql.situation_draft import Draft
from gridcep.sql.syntax import Node, branch, token

NAVIGATIONS = ("first", "last")


class ConditionScope(Scope):
    """For the conditions that choose events. In a step's own, a bare name is first of all that step's."""

    def __init__(self, draft: Draft, attributes: Sequence[Attribute], own: str | None = None) -> None:
        super().__init__(
            draft.binder.environment, replace(draft.ports[0].relation, attributes=tuple(attributes))
        )
        self._own = own

    def find(self, name: Node, qualifier: Node | None = None) -> list[Attribute]:
        if qualifier is None and self._own is not None:
            return super().find(name, token(name, self._own)) or super().find(name)
        return super().find(name, qualifier)

    def event_attribute(self, function: str, node: Node) -> Expr:
        alias = event_model.event_alias(node) or (token(node, self._own) if self._own else None)
        found = [known for known in self.members(alias) if known.name == f"${function}"] if alias else []
        if not found:
            raise node.error(f"Name the step whose {function} this is: {function}({self.qualifiers()[0]}).")
        return found[0].expr

    def aggregate(self, node: Node) -> Expr:
        raise node.error(f"{node[0].text}() needs the whole match. Use it in SELECT or the outer WHERE.")


class MeasureScope(ConditionScope):
    """For FIRST, LAST and aggregates over one match. A column that several steps have means all of theirs."""

    def __init__(self, draft: Draft, attributes: Sequence[Attribute]) -> None:
        super().__init__(draft, [*attributes, *merged(attributes)])
        self._steps = list(draft.operands)

    def measure(self, node: Node) -> Expr:
        if node[0].text.casefold() in NAVIGATIONS:
            return self._navigation(node)
        counted: tuple[str, ...] = ()
        if (star := node.find("star")) and star.children and node[0].text.casefold() == "count":
            counted = (self.step_of(star),)
            node = branch(node, node.kind, [child for child in node if child is not star])
        with node.blamed():
            whole = self.aggregate_call(node)
        args, steps = _over_one_event(whole.args, node, counted)
        return replace(whole, args=args, variables=steps)

    def step_of(self, star: Node) -> str:
        """The step that `b.*` names."""
        name = star[0][0] if star[0].kind == "column" else star[0]
        if not (found := positions(name, self._steps)):
            raise name.error(f'No step is named "{name.label}".{nearest(name, self._steps)}')
        return self._steps[found[0]]

    def aggregate(self, node: Node) -> Expr:
        raise node.error("FIRST, LAST and aggregates over a match cannot stand inside each other.")

    def _navigation(self, node: Node) -> Expr:
        written = plain_arguments(node)
        if len(written) not in (1, 2):
            raise node.error(f"Write {node[0].text}(value), or {node[0].text}(value, offset).")
        args, steps = _over_one_event([self.bind(written[0])], node)
        offset = whole_number(written[1], "The offset") if len(written) > 1 else 0
        return Navigate(args[0].type, args, steps, node[0].text.casefold() == "first", offset)


def is_measure(node: Node, draft: Draft) -> bool:
    if node.kind != "function":
        return False
    name = node[0].text.casefold()
    return name not in draft.binder.environment.functions and is_aggregate(name)


def merged(attributes: Sequence[Attribute]) -> list[Attribute]:
    """For each column that is not a key, one without an alias that reads all the steps that have it."""
    keys = {known.name.casefold() for known in attributes if known.qualifier is None}
    groups: dict[tuple[str, Expr], list[Attribute]] = {}
    for known in attributes:
        if isinstance(known.expr, Navigate) and known.name.casefold() not in keys:
            groups.setdefault((known.name.casefold(), known.expr.args[0]), []).append(known)
    return [
        Attribute(
            group[0].name,
            Navigate(column.type, (column,), tuple(min(steps_named(known.expr)) for known in group)),
            starred=group[0].starred,
        )
        for (_, column), group in groups.items()
    ]


def unqualified(draft: Draft, attributes: Sequence[Attribute]) -> list[Attribute]:
    """What `*` and names without an alias mean, beside the keys. Absent steps have nothing to give."""
    present = [a for a in attributes if a.qualifier is None or not draft.operands[a.qualifier].step.absent]
    if draft.form is Form.AT_LEAST:
        return [known for known in merged(present) if not is_hidden(known.name)]
    taken = {known.name for known in attributes if known.qualifier is None}
    keys = {name.casefold() for name in taken}
    own = [a for a in present if a.qualifier and not is_hidden(a.name) and a.name.casefold() not in keys]
    uses = Counter(known.name.casefold() for known in own)
    taken |= {known.name for known in own}
    return [
        replace(
            known,
            name=known.name
            if uses[known.name.casefold()] == 1
            else unused(f"{known.qualifier}_{known.name}", taken),
            qualifier=None,
        )
        for known in own
    ]


def _over_one_event(
    args: Sequence[Expr], node: Node, counted: tuple[str, ...] = ()
) -> tuple[tuple[Expr, ...], tuple[str, ...]]:
    """The arguments over a single row, and the steps whose rows those are. `counted` is the b of `b.*`."""
    read = [part.variables for arg in args for part in arg.walk() if isinstance(part, Navigate)]
    read += [counted] if counted else []
    steps = tuple(step for step in (read[0] if read else ()) if all(step in others for others in read))
    if read and not steps:
        names = " and ".join(sorted(set(counted).union(*map(steps_named, args))))
        raise node.error(f"{node[0].text}() goes through the events of one step, but this names {names}.")
    return tuple(
        a.rewrite(lambda part: part.args[0] if isinstance(part, Navigate) else None) for a in args
    ), steps
