"""SEQUENCE, ALL OF, ANY OF and AT LEAST as they are written: their steps, ports, keys and clauses."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gridcep.compute.functions import cast
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Column, Expr, Literal, Named, Navigate
from gridcep.model.types import BIGINT, TIMESTAMP
from gridcep.plan.basic import Select
from gridcep.plan.situation import CLOSES, FITS, MOST_REQUIRED, MOST_STEPS, Form, Pick, Step
from gridcep.plan.stage import Stage
from gridcep.sql.binder import Binder
from gridcep.sql.contexts import during
from gridcep.sql.literals import duration, whole_number
from gridcep.sql.names import new_name
from gridcep.sql.relation import Attribute, Enclosure
from gridcep.sql.situation_draft import Draft, Operand, Port, is_known
from gridcep.sql.syntax import Node

_FORMS = {
    "sequence": Form.SEQUENCE,
    "all_of": Form.ALL_OF,
    "any_of": Form.AT_LEAST,
    "at_least": Form.AT_LEAST,
}
_CLAUSES = {
    "situation_context": "DURING",
    "partition_by": "PARTITION BY",
    "within": "WITHIN",
    "pick": "PICK",
    "consume": "CONSUME",
}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass
class Outline:
    """A situation before its conditions and measures are bound."""

    draft: Draft
    # The keys that have a name, and each step's attributes under its alias.
    attributes: list[Attribute]
    # Those that the context offers.
    context: list[Attribute] = field(default_factory=list)
    closings: list[Stage] = field(default_factory=list)
    # The context around the matches, and the columns that it wants of them.
    enclosure: Enclosure | None = None
    enclosing: list[Named] = field(default_factory=list)
    # The stage's fields.
    options: dict[str, Any] = field(default_factory=dict)


def outline(binder: Binder, node: Node) -> Outline:
    for kind, word in _CLAUSES.items():
        if len(clauses := node.all(kind)) > 1:
            raise clauses[1].error(f"{word} is given twice.")
    options = _options(node)
    draft = _draft(binder, node, options["pick"])
    _check_limits(draft, node, options)
    result = Outline(draft, [], options=options)
    own = {port: port.relation for port in draft.ports}
    for key in node.inside("partition_by"):
        _add_key(draft, key.label, _in_every_port(draft, key), key)
    if differing := node[0].find("differing"):
        options["distinct"] = _distinct(draft, differing, options["count"]).name
    if context := node.find("situation_context"):
        _enclose(result, context[0])
    result.attributes += _named_keys(draft)
    for name, operand in draft.operands.items():
        result.attributes += draft.attributes(operand, own[operand.port].qualified(name).attributes)
    return result


def _options(node: Node) -> dict[str, Any]:
    form, pick, within = node[0], node.find("pick"), node.find("within")
    operands = ", ".join(f"{'NOT ' * bool(each.find('absent'))}{_name(each)}" for each in node.all("operand"))
    return {
        "within": duration(within[0]) if within else None,
        "pick": Pick[pick[1].text.upper()] if pick else Pick.NEXT,
        "consume": node.find("consume") is not None,
        "count": whole_number(form[0], "The number", 1, MOST_REQUIRED) if form.kind == "at_least" else 1,
        "label": f"{form.label.lower()} ({operands})",
        "place": form.place,
    }


def _name(operand: Node) -> str:
    named = operand.find("operand_alias") or operand.find("stream_name")
    if named is None:
        raise operand.error("Give this query a name, after its closing parenthesis.")
    return new_name(named[0])


def _draft(binder: Binder, node: Node, pick: Pick) -> Draft:
    form, written = _FORMS[node[0].kind], node.all("operand")
    if len(written) > MOST_STEPS:
        raise written[MOST_STEPS].error(f"A situation may have {MOST_STEPS} steps at most.")
    ports: dict[object, Port] = {}
    ranks: dict[Port, int] = {}
    operands: dict[str, Operand] = {}
    for each in written:
        step, source = _step(each, form, pick), each.child("stream_name", "query")
        if step.name.casefold() in operands:
            raise each.error(f'Two steps are named "{step.name}". Give each its own alias.')
        identity = source[0].text.casefold() if source.kind == "stream_name" else source
        if identity not in ports:
            ports[identity] = Port(binder.relation(source))
            ranks[ports[identity]] = binder.rank(source)
            binder.refuse_table(source)
            if node.find("within") or len(ports) > 1:
                for port in ports.values():
                    binder.require_time(port.relation, source if port is ports[identity] else written[0])
        operands[step.name.casefold()] = Operand(step, ports[identity])
    return Draft(binder, form, list(operands.values()), sorted(ranks, key=ranks.__getitem__))


def _step(operand: Node, form: Form, pick: Pick) -> Step:
    absent, quantifier = operand.find("absent"), operand.find("row_quantifier")
    if form is Form.AT_LEAST and (extra := absent or quantifier):
        raise extra.error("An operand of ANY OF or AT LEAST takes no NOT or count. Use ALL OF or SEQUENCE.")
    if quantifier is None:
        return Step(_name(operand), absent=absent is not None)
    if absent:
        raise quantifier.error("NOT takes no count: one event is enough to rule a match out.")
    step = Step(_name(operand), *_count(quantifier))
    if step.most is not None and step.most < max(step.least, 1):
        raise quantifier.error("The most that a step takes must be 1 or more, and not below the least.")
    if step.is_range and (form is not Form.SEQUENCE or pick is not Pick.NEXT):
        raise quantifier.error("A range needs SEQUENCE and PICK NEXT. Give an exact count here, such as {3}.")
    return step


def _count(quantifier: Node) -> tuple[int, int | None]:
    if quantifier.words in _COUNTS:
        return _COUNTS[quantifier.words]
    first, last = quantifier[1], quantifier[-2]
    least = whole_number(first, "A count", most=MOST_REQUIRED) if first.kind == "NUMBER" else 0
    return least, whole_number(last, "A count") if last.kind == "NUMBER" else None


def _check_limits(draft: Draft, node: Node, options: dict[str, Any]) -> None:
    steps = [operand.step for operand in draft.operands.values()]
    written = dict(zip(steps, node.all("operand"), strict=True))
    present = [step for step in steps if not step.absent]
    if not present:
        raise node[0].error("Some step must be without NOT. To notice that nothing comes, use SILENCE OF.")
    if not present[0].least:
        raise written[present[0]].error("The first step must take at least one event.")
    if sum(step.required for step in steps) > MOST_REQUIRED:
        raise node[0].error(f"A match may require {MOST_REQUIRED:,} events at most. Count more in a window.")
    if options["within"] is not None:
        return
    for step in [steps[0], steps[-1]] if draft.form is Form.SEQUENCE else steps:
        if step.absent:
            raise written[step].error(f"Say with WITHIN for how long there must be no {step.name}.")
    if steps[-1].is_range:
        raise written[steps[-1]].error(f"Say with WITHIN for how long to collect {steps[-1].name}.")


def _in_every_port(draft: Draft, node: Node) -> list[Expr]:
    try:
        return [draft.binder.scope(port.relation).key(node) for port in draft.ports]
    except ProgramError as error:
        advice = "Every operand must have it. Where their names differ, write a condition such as b.y = a.x."
        if len(draft.ports) > 1:
            error.message += f" {advice}"
        raise


def _add_key(draft: Draft, name: str, exprs: Sequence[Expr], node: Node) -> Column:
    for key in draft.keys:
        if all(port.supplies[key.name] == expr for port, expr in zip(draft.ports, exprs, strict=True)):
            return key
    draft.keys.append(draft.shared(name, exprs, node))
    return draft.keys[-1]


def _named_keys(draft: Draft) -> list[Attribute]:
    """The columns that are a key under one name in every port."""
    found = {}
    for key in draft.keys:
        spellings = []
        for port in draft.ports:
            value = port.supplies[key.name]
            plain = (value, *value.children[:1]) if getattr(value, "function", "") == "cast" else (value,)
            spellings.append({a.name.casefold(): a.name for a in port.relation.visible if a.expr in plain})
        for folded, name in spellings[0].items():
            if all(folded in others for others in spellings):
                found[folded] = Attribute(name, key)
    return list(found.values())


def _distinct(draft: Draft, node: Node, count: int) -> Column:
    operands = list(draft.operands.values())
    if node.children:
        column = draft.shared("$distinct", _in_every_port(draft, node[0]), node[0])
        for operand in operands:
            operand.filters.append(is_known(operand.port.supplies[column.name]))
        return column
    if count > len(operands):
        raise node.error(f"There are not {count} operands. To count different values, write DISTINCT column.")
    return Column(BIGINT, FITS)


def _enclose(result: Outline, name: Node) -> None:
    draft = result.draft
    scopes = [during(draft.binder, port.relation, name) for port in draft.ports]
    known = [len(port.relation.attributes) for port in draft.ports]
    for port, scoped in zip(draft.ports, scopes, strict=True):
        port.relation = scoped.relation
    instance = [
        _add_key(draft, names[0], [s.relation.column(n) for s, n in zip(scopes, names, strict=True)], name)
        for names in zip(*(scoped.keys for scoped in scopes), strict=True)
    ]
    first = scopes[0]
    if first.end is not None:
        result.options["expiry"] = draft.shared("$end", [Column(TIMESTAMP, first.end)] * len(scopes), name)
        result.enclosing.append(Named(first.end, Navigate(TIMESTAMP, (result.options["expiry"],))))
    if all(
        first.relation.column(own).type == key.type for own, key in zip(first.keys, instance, strict=True)
    ):
        result.enclosure = first.relation.enclosure
        result.enclosing += map(Named, first.keys, instance)
    if first.closings is not None:
        given = (Column(first.closings.schema.field(key).type, key) for key in first.keys)
        columns = [
            Named(key.name, cast(value, key.type, draft.binder.timezone))
            for key, value in zip(instance, given, strict=True)
        ]
        result.closings = [
            Select(inputs=(first.closings,), columns=(*columns, Named(FITS, Literal(BIGINT, CLOSES))))
        ]
        result.options["instance"] = tuple(key.name for key in instance)
    present = [operand for operand in draft.operands.values() if not operand.step.absent]
    for operand in present if draft.form is Form.AT_LEAST else present[:1]:
        added = operand.port.relation.attributes[known[draft.ports.index(operand.port)] :]
        offered = [replace(a, name=f"${a.name}", is_time=False) for a in added if a.qualifier]
        result.context += [replace(a, name=a.name[1:]) for a in draft.attributes(operand, offered)]
