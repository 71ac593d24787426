"""The values of :NAME in a program."""

import re
from collections.abc import Mapping
from itertools import pairwise

from gridcep.model.errors import ProgramError, suggestion
from gridcep.sql import lexer
from gridcep.sql.literals import time_unit

_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"


def with_parameters(text: str, file: str, values: Mapping[str, str]) -> str:
    """The program with a constant in the place of each :NAME. No value can become more than one constant."""
    if not values:
        return text
    source, folded = lexer.document(text, file), {name.casefold(): value for name, value in values.items()}
    parts, done, used = [], 0, {}
    for sign, name in pairwise(lexer.tokenize(source)):
        if sign.source == ":" and name.kind in ("NAME", lexer.KEYWORD) and sign.end == name.start:
            used[name.text.casefold()] = name.text
            if name.text.casefold() not in folded:
                raise name.error(
                    f"This has no value. Give --param {name.text}=VALUE.{suggestion(name.text, values)}"
                )
            space = " " * (source.text[sign.start - 1 : sign.start] not in " \n(")
            parts += [source.text[done : sign.start], space, _constant(folded[name.text.casefold()])]
            done = name.end
    for given in values:
        if given.casefold() not in used:
            hint = suggestion(given, used.values())
            raise ProgramError(f"{file} has no :{given} for --param to give.{hint}")
    return "".join(parts) + source.text[done:]


def _constant(value: str) -> str:
    duration = re.fullmatch(rf"{_NUMBER} +([A-Za-z]+)", value)
    if re.fullmatch(rf"(?i){_NUMBER}|true|false|null|'(?:[^']|'')*'", value) or (
        duration and time_unit(duration[1])
    ):
        return value
    return "'" + value.replace("'", "''") + "'"
