"""A running server's rules: its program file, and the edits made to it since.

Edits outlast a restart. One gives way when the file's own statement of that name changes.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec
import pyarrow as pa

from gridcep.model.errors import Error, Place, ProgramError, suggestion
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan, Query
from gridcep.quality.policies import marked
from gridcep.runtime.live.assumptions import assume
from gridcep.sql.compile import compile_plan, parse, parse_statements
from gridcep.sql.script import BARE_NAME, InputNeed, Script
from gridcep.sql.usage import usage_of

SUBMITTED = "rule"

_COMMENT = r"--[^\n]*+|/\*.*?(?:\*/|\Z)"
_QUOTED = r'"(?:[^"\n]|"")*+"|`(?:[^`\n]|``)*+`'
_PIECE = re.compile(rf"(?P<blank>\s++|{_COMMENT})|'(?:[^']|'')*+'?|{_QUOTED}|\w++|.", re.DOTALL)


class NoSuchRule(ProgramError):
    pass


class RuleExists(ProgramError):
    pass


@dataclass(frozen=True)
class Statement:
    name: str
    # Without the closing semicolon.
    text: str
    line: int = field(default=1, compare=False)
    # The characters before it on that line.
    indent: int = field(default=0, compare=False)


def split(program: str) -> list[Statement]:
    statements = []
    pieces: list[re.Match[str]] = []
    line, counted = 1, 0
    for piece in [*_PIECE.finditer(program), None]:
        if piece is not None and piece[0] != ";":
            if not piece["blank"]:
                pieces.append(piece)
        elif pieces:
            start = pieces[0].start()
            line, counted = line + program.count("\n", counted, start), start
            indent = start - program.rfind("\n", 0, start) - 1
            statements.append(Statement(_name(pieces), program[start : pieces[-1].end()], line, indent))
            pieces = []
    return statements


def _name(pieces: list[re.Match[str]]) -> str:
    if len(pieces) < 3 or pieces[0][0].upper() != "CREATE":
        return BARE_NAME
    name = pieces[2][0]
    return name[1:-1].replace(name[0] * 2, name[0]) if name[0] in '"`' else name


@dataclass(frozen=True)
class Rules:
    file: str
    text: str
    timezone: str = "UTC"
    # Whether results carry the events that caused them. That changes every stage, so None keeps it as it was.
    evidence: bool | None = None
    # By name in lower case: the statement that stands in for the file's, or None where it was removed.
    edits: Mapping[str, str | None] = field(default_factory=dict)
    # Whether a quality controller runs, which marks the results of queries that have a policy.
    supervised: bool = False
    # Whether a program's only stream may go undeclared.
    may_infer: bool = False
    # By the name of such a stream in lower case, its first good event as JSON.
    samples: Mapping[str, str] = field(default_factory=dict)
    # In lower case, the queries that keep the layout of their saved state. None keeps them as they were.
    pinned: tuple[str, ...] | None = None

    def pinning(self, pinned: tuple[str, ...] | None) -> "Rules":
        """Unless it has pins of its own."""
        return replace(self, pinned=pinned) if self.pinned is None else self

    def compile_pinned(self, pinned: tuple[str, ...]) -> Plan:
        return replace(self, pinned=pinned).compile()

    def awaited(self, plan: Plan) -> Source | None:
        """The stream whose columns are only provisional, since it has had no good event yet."""
        source = undeclared(plan)
        return None if source is None or source.name.casefold() in self.samples else source

    def statements(self) -> list[Statement]:
        texts = {**_texts(self.text), **self.edits}
        return [statement for text in texts.values() if text is not None for statement in split(text)]

    def put(self, submitted: str, *, exists: bool | None = None) -> "Rules":
        """Adds and replaces statements. `exists` says whether they must, or must not, be there already."""
        parse_statements(submitted, SUBMITTED)
        statements = split(submitted)
        if not statements:
            raise ProgramError("The rule is empty.")
        for statement in statements:
            if exists:
                self._require(statement.name)
            elif exists is not None and self._has(statement.name):
                raise RuleExists(f'"{statement.name}" exists already. Replace it, or use another name.')
        if len(_texts(submitted)) < len(statements):
            raise ProgramError("Each statement needs a name of its own: CREATE STREAM name AS SELECT ...")
        return replace(self, edits={**self.edits, **_texts(submitted)})

    def remove(self, name: str) -> "Rules":
        self._require(name)
        pinned = self.pinned and tuple(each for each in self.pinned if each != name.casefold())
        return replace(self, edits={**self.edits, name.casefold(): None}, pinned=pinned)

    def after(self, earlier: "Rules") -> "Rules":
        """This file, with those of the earlier edits that it does not overrule."""
        before, now = _texts(earlier.text), _texts(self.text)
        kept = {name: text for name, text in earlier.edits.items() if before.get(name) == now.get(name)}
        evidence = earlier.evidence if self.evidence is None else self.evidence
        pinned = earlier.pinned and tuple(name for name in earlier.pinned if name in now or kept.get(name))
        return replace(self, edits=kept, evidence=evidence, samples=earlier.samples, pinned=pinned)

    def compile(self, submitted: str = "") -> Plan:
        """An error in one of the statements `submitted` points into that text."""
        if not self.edits:
            return _compile(self.text, self)
        statements = self.statements()
        merged = "".join(f"{statement.text};\n" for statement in statements)
        try:
            return _compile(merged, self)
        except Error as error:
            if error.place is not None:
                error.place = self._trace(error.place, split(merged), split(submitted))
            raise

    def _trace(self, place: Place, merged: list[Statement], submitted: list[Statement]) -> Place:
        inside = next((statement for statement in reversed(merged) if statement.line <= place.line), None)
        if inside is None:
            return place
        alone = [Statement(inside.name, inside.text)]
        texts = ((SUBMITTED, submitted), (self.file, split(self.text)), (inside.name, alone))
        file, origin = next((file, each) for file, written in texts for each in written if each == inside)
        indent = origin.indent if place.line == inside.line and place.column else 0
        line, text = place.line - inside.line + origin.line, " " * indent + place.line_text
        return replace(place, file=file, line=line, column=place.column + indent, line_text=text)

    def _has(self, name: str) -> bool:
        return {**_texts(self.text), **self.edits}.get(name.casefold()) is not None

    def _require(self, name: str) -> None:
        if not self._has(name):
            known = [statement.name for statement in self.statements()]
            raise NoSuchRule(f'There is no rule "{name[:200]}".{suggestion(name, known)}')


def running_query(plan: Plan, name: str) -> Query:
    try:
        return plan.query(name)
    except ProgramError as error:
        raise NoSuchRule(error.message) from None


def undeclared(plan: Plan) -> Source | None:
    return next((source for source in plan.sources if not source.declared), None)


def _texts(program: str) -> dict[str, str | None]:
    return {statement.name.casefold(): statement.text for statement in split(program)}


def _compile(text: str, rules: Rules) -> Plan:
    script = parse(text, rules.file)

    def compile_with(inferred: Mapping[str, pa.Schema]) -> Plan:
        return compile_plan(
            script,
            inferred=inferred,
            timezone=rules.timezone,
            evidence=bool(rules.evidence),
            pinned=rules.pinned or (),
        )

    need = _inferable(script, rules)
    if need is None:
        plan = compile_with({})
    else:
        event = msgspec.json.decode(rules.samples.get(need.name.casefold(), "{}"))
        plan = assume(need, usage_of(script), event, lambda schema: compile_with({need.name: schema}))
    return marked(plan) if rules.supervised else plan


def _inferable(script: Script, rules: Rules) -> InputNeed | None:
    """Only a lone stream: its first event changes the plan, which would lose what another had brought."""
    streams = [need for need in script.inputs() if not need.is_table]
    lone = streams[0] if rules.may_infer and len(streams) == 1 and streams[0].columns is None else None
    for need in script.inputs():
        if need.columns is None and (need is not lone or need.name.casefold() in rules.edits):
            declared = [other.name for other in script.inputs() if other.columns is not None]
            hint = suggestion(need.name, declared) or (
                f" For example: CREATE STREAM {need.name} (ts TIMESTAMP, ...) TIME ts;"
            )
            raise ProgramError(f'serve needs "{need.name}" to be declared.{hint}', need.place)
    return lone
