"""--param and --function, which every command takes that reads a program."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from gridcep.compute.installed import NamedFunction, install, load
from gridcep.connectors.text import read_text
from gridcep.model.errors import ProgramError
from gridcep.model.types import named_type
from gridcep.sql.parameters import with_parameters

_FLAGS = {
    "params": typer.Option(
        "--param", metavar="NAME=VALUE", help="The value of :NAME in the program. May repeat."
    ),
    "functions": typer.Option(
        "--function",
        metavar="NAME=MODULE:ATTRIBUTE:TYPE",
        help="A Python function that rules may call. May repeat.",
    ),
}
# Of the one command that this process runs.
_parameters: dict[str, str] = {}


def read_program(path: Path) -> str:
    return with_parameters(read_text(path), str(path), _parameters)


def with_program_flags(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def flagged(params: list[str] | None, functions: list[str] | None, **values: Any) -> None:
        _parameters.clear()
        _parameters.update(map(_parameter, params or ()))
        install(map(_function, functions or ()))
        command(**values)

    parameters = [*inspect.signature(command).parameters.values()]
    parameters += [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[list[str] | None, flag]
        )
        for name, flag in _FLAGS.items()
    ]
    flagged.__dict__["__signature__"] = inspect.Signature(parameters)
    flagged.__annotations__ = {each.name: each.annotation for each in parameters}
    return flagged


def _parameter(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"(\w+)=(.*)", text, re.DOTALL)):
        raise ProgramError(f'--param takes NAME=VALUE, not "{text}".')
    return found[1], found[2]


def _function(text: str) -> NamedFunction:
    if not (found := re.fullmatch(r"(\w+)=(?:python:)?([\w.]+):(\w+):(\w+)", text)):
        raise ProgramError(
            f'--function takes NAME=MODULE:ATTRIBUTE:TYPE, such as pu=grid:per_unit:DOUBLE, not "{text}".'
        )
    function = NamedFunction(found[1], found[2], found[3], found[4], str(Path.cwd()))
    named_type(function.result)
    load(function)
    return function
