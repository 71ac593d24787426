"""Says what the parser expected, in the user's words."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches

from gridcep.model.errors import ProgramError
from gridcep.sql.lexer import END, KEYWORD, SYMBOL
from gridcep.sql.syntax import Node

# The keywords and signs that may come at a token, each after a "'", and the other terminals by name.
Expected = Callable[[int], set[str]]

_MOST_LISTED = 8
_NOUNS = {
    "NAME": "a name",
    "NUMBER": "a number",
    "STRING": "text in single quotes",
    "UNIT": "a unit of time such as SECONDS",
}
_UNITS = ("MILLISECONDS", "SECONDS", "MINUTES", "HOURS", "DAYS", "WEEKS", "MONTHS", "YEARS")
_OPERATORS = {"+", "-", "*", "/", "%", "||", "=", "<>", "!=", "<", "<=", ">", ">=", ".", "["}
_OPERATORS |= {
    "AND",
    "OR",
    "NOT",
    "IS",
    "IN",
    "LIKE",
    "BETWEEN",
    "FILTER",
    "ESCAPE",
    "OVER",
    "IGNORE",
    "RESPECT",
}
_OPERATORS |= {"AT", "ILIKE", "&", "|", "->", "::"}
_LIKELIEST = (
    ",",
    ")",
    "AS",
    "FROM",
    "THEN",
    "END",
    "PATTERN",
    "DEFINE",
    "WHERE",
    "GROUP",
    "ORDER",
    "JOIN",
    ";",
)
_PHRASES = {
    "AFTER": "AFTER MATCH",
    "GROUP": "GROUP BY",
    "ONE": "ONE ROW PER MATCH",
    "ORDER": "ORDER BY",
    "PARTITION": "PARTITION BY",
}
_PATTERN_CLAUSES = ("PARTITION", "ORDER", "MEASURES", "ONE", "AFTER", "PATTERN", "WITHIN", "SUBSET", "DEFINE")
# What other dialects have.
ADVICE = {
    "WATERMARK": "After the columns, write TIME ts LATENESS 5 SECONDS.",
    "INSERT": "Write CREATE STREAM name AS SELECT.",
    "EXCEPT": "Write a SELECT after EXCEPT.",
    "INTERSECT": "Write a SELECT after INTERSECT.",
    "EMIT": "A result comes out as soon as it is final. There is no EMIT.",
    "FILL": "Write FILL (NULL), (PREVIOUS), (LINEAR) or a constant, after GROUP BY.",
    "QUALIFY": "Write QUALIFY and a condition, after HAVING and before ORDER BY.",
    "TABLESAMPLE": "Every event is read. Choose some with WHERE or LIMIT.",
    "LATERAL": "A query in FROM cannot read the columns beside it. Put the condition in ON.",
    **dict.fromkeys(("IGNORE", "RESPECT"), "This goes with OVER, as in lag(x) IGNORE NULLS OVER (...)."),
    "VALUES": "Write (VALUES (1, 2), (3, 4)) AS name(a, b).",
    "TOP": "Write LIMIT at the end of the query.",
    "UNNEST": "Write FROM stream CROSS JOIN UNNEST(array) AS u(item).",
    ":": "A :name needs a value from --param, and a cast is written x::type.",
}


def explain(tokens: Sequence[Node], expected: Expected) -> ProgramError:
    """The last token is the one that cannot come there."""
    last = len(tokens) - 1
    wanted = expected(last)
    # A misspelt keyword is often taken for an alias, so that the trouble shows one token later.
    for index in (last, last - 1) if last else (last,):
        token = tokens[index]
        if token.kind in ("NAME", SYMBOL) and token.text.upper() in ADVICE:
            return token.error(f"Unexpected {_shown(token)}. {ADVICE[token.text.upper()]}")
        if token.kind == "NAME" and (meant := _meant(token, wanted if index == last else expected(index))):
            return token.error(f"Unexpected {_shown(token)}. Did you mean {meant}?")
    if last > 1 and [token.source.upper() for token in tokens[-3:-1]] == ["WATERMARK", "FOR"]:
        return tokens[-3].error(f"Declare events with CREATE STREAM. {ADVICE['WATERMARK']}")
    found = "the text ends" if tokens[last].kind == END else f"found {_shown(tokens[last])}"
    return tokens[last].error(f"Expected {_listed(wanted)}, but {found}.{_hint(tokens, wanted)}")


def _shown(token: Node) -> str:
    text = token.label if len(token.label) <= 40 else f"{token.label[:37]}..."
    return text if token.kind in ("STRING", "QUOTED") else f'"{text}"'


def _meant(token: Node, wanted: set[str]) -> str | None:
    keywords = [word[1:] for word in wanted if word.startswith("'")] + [*_UNITS] * ("UNIT" in wanted)
    word = token.text.upper()[:40]
    if word in keywords or len(word) < 3:
        return None
    return next(iter(get_close_matches(word, sorted(keywords), n=1, cutoff=0.74)), None)


def _listed(wanted: set[str]) -> str:
    if {"'CASE", "NAME"} <= wanted:
        return "an expression"
    if "'PERMUTE" in wanted:
        return 'a pattern variable or ")"' if "')" in wanted else "a pattern variable"
    words = {word[1:] for word in wanted if word.startswith("'")}
    nouns = [noun for terminal, noun in _NOUNS.items() if terminal in wanted]
    if ";" in words:
        words.discard("(")
    if {"+", "*", "/"} <= words:
        words -= _OPERATORS | {"("}
        nouns = ["an operator"]
    ordered = [word for word in _LIKELIEST if word in words] + sorted(words.difference(_LIKELIEST))
    shown = [_PHRASES.get(word, word) if word[0].isalpha() else f'"{word}"' for word in ordered]
    more = ["another clause"] * (len(shown) > _MOST_LISTED)
    *others, final = [*shown[:_MOST_LISTED], *nouns, *more] or ["something else"]
    return f"{', '.join(others)} or {final}" if others else final


def _hint(tokens: Sequence[Node], wanted: set[str]) -> str:
    token, before = tokens[-1], tokens[-2].source if len(tokens) > 1 else ""
    word = token.source.upper()
    if word in ("CREATE", "SELECT") and "';" in wanted:
        return ' End the statement before it with ";".'
    if before == "," and (token.kind == KEYWORD or word == ")"):
        return " Remove the comma before it."
    if word in _PATTERN_CLAUSES and _is_in_pattern(tokens):
        order = ", ".join(_PHRASES.get(clause, clause) for clause in _PATTERN_CLAUSES)
        return "" if "'AS" in wanted else f" The clauses of MATCH_RECOGNIZE go in this order: {order}."
    if word == "NOT" and {"'PRECISION", "',"} <= wanted:
        return " Columns take no NOT NULL: filter with WHERE."
    if before + word == "==":
        return ' Write one "=".'
    if token.kind == KEYWORD and "NAME" in wanted and "'CASE" not in wanted and "';" not in wanted:
        return f' As a name, it needs quotes: "{token.text}".'
    if "')" in wanted and (word == ";" or token.kind == END) and (opening := _unclosed(tokens)):
        return f' The "(" on line {opening.place.line} is still open.'
    return ""


def _is_in_pattern(tokens: Sequence[Node]) -> bool:
    opening = _unclosed(tokens)
    return opening is not None and tokens[tokens.index(opening) - 1].source.upper() == "MATCH_RECOGNIZE"


def _unclosed(tokens: Sequence[Node]) -> Node | None:
    opened = []
    for token in tokens:
        if token.source == "(":
            opened.append(token)
        elif token.source == ")" and opened:
            opened.pop()
    return opened[-1] if opened else None
