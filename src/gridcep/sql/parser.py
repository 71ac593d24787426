"""Tokens to a syntax tree, by the grammar's LALR tables.

The tables are run here, not by Lark, so that keywords need not be reserved: a word is read as a keyword,
and if the next few tokens then make no sense, the parser goes back and reads it as a name.
"""

import re
from functools import cache
from typing import Any, TypeAlias

from gridcep.model.errors import Document, ProgramError
from gridcep.sql import limits, tables
from gridcep.sql.lexer import END, KEYWORD, SYMBOL, tokenize
from gridcep.sql.syntax import Node

# State, value, where its text starts, and the rest. Never changed, so going back costs nothing.
_Stack: TypeAlias = tuple[int, Any, int, Any]

# A keyword stands once this many more tokens have been read, which keeps parsing linear.
_LOOKAHEAD = 4


def parse_tree(source: Document) -> Node:
    return _parser().parse(tokenize(source))


@cache
def _parser() -> "_Parser":
    return _Parser(tables.load())


class _Parser:
    def __init__(self, stored: dict[str, Any]) -> None:
        self._start: int = stored["start"]
        self._accept: int = stored["accept"]
        self._actions: list[dict[str, int]] = stored["actions"]
        self._defaults: list[int] = stored["defaults"]
        self._rules: list[tuple[str, str, list[bool], bool]] = stored["rules"]
        self._spellings: dict[str, str] = stored["spellings"]
        self._classes = {name: re.compile(words, re.IGNORECASE) for name, words in stored["classes"].items()}

    def parse(self, tokens: list[Node]) -> Node:
        readings = self._readings(tokens)
        stack: _Stack = (self._start, None, 0, None)
        # The stack with which each token was first reached, and the readings not yet tried.
        reached = [stack]
        untried: list[tuple[_Stack, int, int]] = []
        index = reading = 0
        while index < len(tokens):
            if reading + 1 < len(readings[index]):
                untried.append((stack, index, reading + 1))
            after = self._feed(stack, readings[index][reading], tokens[index], tokens[index - 1].end)
            if after is not None:
                stack, index, reading = after, index + 1, 0
                if index == len(reached):
                    reached.append(stack)
            elif untried and untried[-1][1] + _LOOKAHEAD >= len(reached) - 1:
                stack, index, reading = untried.pop()
            else:
                raise self._error(tokens, reached)
        tree: Node = stack[1]
        return tree

    def _readings(self, tokens: list[Node]) -> list[tuple[str, ...]]:
        """For each token, the terminals that it may be, the preferred one first."""
        known: dict[tuple[str, str], tuple[str, ...]] = {}
        readings = []
        for token in tokens:
            key = (token.kind, token.text)
            if key not in known:
                known[key] = self._terminals(*key)
            readings.append(known[key])
        return readings

    def _terminals(self, kind: str, text: str) -> tuple[str, ...]:
        if kind not in ("NAME", KEYWORD, SYMBOL):
            return (kind,)
        spelled = [self._spellings[text.upper()]] if text.upper() in self._spellings else []
        return (*spelled, *(name for name, words in self._classes.items() if words.fullmatch(text)), kind)

    def _feed(self, stack: _Stack, terminal: str, token: Node, end: int) -> _Stack | None:
        """The stack after the token, or None if it cannot come here. `end` is that of the text before it."""
        actions, defaults, rules = self._actions, self._defaults, self._rules
        while action := actions[stack[0]].get(terminal) or defaults[stack[0]]:
            if action > 0:
                return (action - 1, token, token.start, stack)
            symbol, kind, keeps, stands_in = rules[~action]
            parts, start = [], token.start
            for keep in keeps:
                _, value, start, stack = stack
                if keep:
                    parts.append(value)
            if not kind:
                value = parts
            elif stands_in and len(parts) == 1 and type(parts[0]) is Node:
                value = parts[0]
            else:
                value = _node(Node(kind, token.document, start, end), parts, stands_in)
            stack = (actions[stack[0]][symbol] - 1, value, start, stack)
            if stack[0] == self._accept:
                return stack if terminal == END else None
        return None

    def _error(self, tokens: list[Node], reached: list[_Stack]) -> ProgramError:
        from gridcep.sql.syntax_errors import explain

        named = {name: name for name in ("NAME", "STRING", "NUMBER", END, *self._classes)}
        terminals = {f"'{spelling}": name for spelling, name in self._spellings.items()} | named

        def expected(index: int) -> set[str]:
            stack, token = reached[index], tokens[index]
            return {shown for shown, name in terminals.items() if self._feed(stack, name, token, token.end)}

        return explain(tokens[: len(reached)], expected)


def _node(node: Node, parts: list[Any], stands_in: bool) -> Node:
    """`parts` come last first, and the rules that join their parent as nested lists."""
    children: list[Node] = []
    depth = 0
    while parts:
        part = parts.pop()
        if type(part) is list:
            parts.extend(part)
        else:
            children.append(part)
            if part.depth > depth:
                depth = part.depth
    if stands_in and len(children) == 1:
        return children[0]
    if depth >= limits.NESTING:
        raise node.error(
            f"This is nested more than {limits.NESTING} levels deep. Split it into several steps."
        )
    node.children, node.depth = children, depth + 1
    return node
