"""The flags that settle how files are read. Each holds for all inputs, or as NAME=VALUE for one."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any, TypeAlias

import typer

from gridcep.formats.options import MEGABYTE, ReadOptions
from gridcep.model.errors import ProgramError, suggestion

_Values: TypeAlias = list[str] | None
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _flag(name: str, values: str, text: str) -> Any:
    panel = "Reading files (write NAME=VALUE for one input only)"
    return typer.Option(name, metavar=values, help=text, rich_help_panel=panel, show_default=False)


DateOrder = Annotated[_Values, _flag("--date-order", "dmy|mdy", "Whether 01/02/2024 has the day first.")]
EpochUnit = Annotated[_Values, _flag("--epoch-unit", "s|ms|us|ns", "The unit of times written as numbers.")]
Columns = Annotated[_Values, _flag("--columns", "A,B,C", "Names for the columns of a file with no header.")]
Decimal = Annotated[_Values, _flag("--decimal", ".|,", "The decimal mark.")]
Separator = Annotated[_Values, _flag("--separator", "CHAR", 'What separates fields; "tab" is a tab.')]
Encoding = Annotated[_Values, _flag("--encoding", "NAME", "The encoding of text, such as cp1250.")]
SortMemory = Annotated[
    _Values, _flag("--sort-memory", "MB", "Megabytes of rows to sort in memory before using disk (64).")
]


@dataclass(frozen=True)
class FileFlags:
    date_order: _Values = None
    epoch_unit: _Values = None
    columns: _Values = None
    decimal: _Values = None
    separator: _Values = None
    encoding: _Values = None
    sort_memory: _Values = None

    def read_options(self, input_names: Iterable[str], timezone: str = "UTC") -> dict[str, ReadOptions]:
        """Options for each input. What is said of one input wins over what is said of all."""
        names = list(input_names)
        shared: dict[str, Any] = {}
        own: dict[str, dict[str, Any]] = {name.casefold(): {} for name in names}
        for option in (spec.name for spec in fields(self)):
            for text in getattr(self, option) or ():
                name, scoped, value = text.partition("=")
                if not (scoped and name):
                    shared[option] = _value(option, text)
                elif name.casefold() in own:
                    own[name.casefold()][option] = _value(option, value)
                else:
                    flag = "--" + option.replace("_", "-")
                    raise ProgramError(f'{flag} names "{name}", which is no input.{suggestion(name, names)}')
        return {name: ReadOptions(timezone, **shared | own[name.casefold()]) for name in names}


def _value(option: str, text: str) -> object:
    if option == "separator":
        return _SEPARATOR_NAMES.get(text.lower(), text)
    if option == "columns":
        return text
    if option == "sort_memory":
        try:
            return int(float(text.lower().removesuffix("mb")) * MEGABYTE)
        except (ValueError, OverflowError):
            raise ProgramError(f'--sort-memory takes a number of megabytes, and not "{text}".') from None
    return text.lower()
