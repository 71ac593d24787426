"""The grammar's LALR tables, which Lark computes and the package keeps as JSON.

Computing them takes seconds and Lark's own cache is a pickle, so the build runs this file. It must
therefore import nothing of gridcep.
"""

import contextlib
import hashlib
import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent
_STORED = _FOLDER / "tables.json"
_FORMAT = 1


def load() -> dict[str, Any]:
    """The stored tables, or new ones if the grammar has changed since they were stored."""
    text = grammar()
    with contextlib.suppress(OSError, ValueError):
        stored: dict[str, Any] = json.loads(_STORED.read_bytes())
        if stored.get("key") == _key(text):
            return stored
    tables = compute(text)
    with contextlib.suppress(OSError):
        _store(tables)
    return tables


def grammar() -> str:
    files = sorted(_FOLDER.glob("*.lark"), key=lambda path: (path.name != "core.lark", path.name))
    return "\n".join(path.read_text(encoding="utf-8") for path in files)


def compute(text: str) -> dict[str, Any]:
    """An action above 0 shifts to that state less 1; one below 0 reduces by that rule's complement."""
    from lark import Lark
    from lark.parsers.lalr_analysis import Shift

    lark = Lark(re.sub(r'(?<=[A-Z])"i\b', '"', text), parser="lalr", lexer="basic", maybe_placeholders=False)
    table = lark.parse_interactive("").parser_state.parse_conf.parse_table
    numbers = {rule: number for number, rule in enumerate(lark.rules)}
    states = [
        _with_default(
            {
                str(symbol): target + 1 if action is Shift else ~numbers[target]
                for symbol, (action, target) in table.states[state].items()
            }
        )
        for state in range(len(table.states))
    ]
    patterns = [(str(terminal.name), terminal.pattern) for terminal in lark.terminals]
    return {
        "key": _key(text),
        "start": table.start_states["start"],
        "accept": table.end_states["start"],
        "actions": [actions for actions, _ in states],
        "defaults": [default for _, default in states],
        "rules": [_rule(rule) for rule in lark.rules],
        "spellings": {pattern.value.upper(): name for name, pattern in patterns if pattern.type == "str"},
        "classes": {name: pattern.value for name, pattern in patterns if pattern.type == "re"},
    }


def _with_default(actions: dict[str, int]) -> tuple[dict[str, int], int]:
    """A state's commonest reduction is stored once. It may delay an error, but never past a shift."""
    reductions = Counter(action for action in actions.values() if action < 0)
    default = max(sorted(reductions), key=reductions.__getitem__, default=0)
    return {symbol: action for symbol, action in sorted(actions.items()) if action != default}, default


def _rule(rule: Any) -> list[Any]:
    """Symbol; kind of node (none joins its parent); which parts it keeps; whether a lone one stands in."""
    symbol = str(rule.origin.name)
    keeps = [
        not (part.is_term and part.filter_out) or rule.options.keep_all_tokens for part in rule.expansion
    ]
    kind = "" if symbol.startswith("_") else str(rule.alias or symbol)
    return [symbol, kind, keeps[::-1], rule.options.expand1 and not rule.alias]


def _key(text: str) -> str:
    return hashlib.sha256(f"{_FORMAT}\n{text}".encode()).hexdigest()


def _store(tables: dict[str, Any]) -> None:
    partial = _STORED.with_suffix(f".{os.getpid()}.tmp")
    partial.write_text(json.dumps(tables, separators=(",", ":")), encoding="utf-8")
    partial.replace(_STORED)
