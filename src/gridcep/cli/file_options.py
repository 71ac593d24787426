"""The flags that settle how files are read. Each holds for all inputs, or as NAME=VALUE for one."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias

import typer

from gridcep.formats.options import MEGABYTE, ReadOptions, separator_named
from gridcep.model.errors import ProgramError, suggestion

_Values: TypeAlias = list[str] | None


def _flag(name: str, values: str, text: str) -> Any:
    panel = "Reading files (write NAME=VALUE for one input only)"
    return typer.Option(name, metavar=values, help=text, rich_help_panel=panel, show_default=False)


DateOrder = Annotated[_Values, _flag("--date-order", "dmy|mdy", "Whether 01/02/2024 has the day first.")]
EpochUnit = Annotated[_Values, _flag("--epoch-unit", "s|ms|us|ns", "The unit of times written as numbers.")]
_FLAGS = {
    "timezone": Annotated[
        _Values, _flag("--timezone", "ZONE", "For times without a zone, calendar days and output (UTC).")
    ],
    "date_order": DateOrder,
    "epoch_unit": EpochUnit,
    "time_format": Annotated[
        _Values, _flag("--time-format", "FORMAT", "Such as %d.%m.%Y %H%M; or excel, for a count of days.")
    ],
    "date": Annotated[_Values, _flag("--date", "YYYY-MM-DD", "The day of times that have none.")],
    "header_row": Annotated[_Values, _flag("--header-row", "N", "The line of the header; 0 for none.")],
    "columns": Annotated[
        _Values, _flag("--columns", "A,B,C", "Names for the columns of a file with no header.")
    ],
    "null": Annotated[_Values, _flag("--null", "TEXT", "A value that stands for a missing one. May repeat.")],
    "decimal": Annotated[_Values, _flag("--decimal", ".|,", "The decimal mark.")],
    "separator": Annotated[_Values, _flag("--separator", "CHAR", 'What separates fields; "tab" is a tab.')],
    "encoding": Annotated[_Values, _flag("--encoding", "NAME", "The encoding of text, such as cp1250.")],
    "sheet": Annotated[_Values, _flag("--sheet", "NAME", "The sheet of a workbook.")],
    "member": Annotated[_Values, _flag("--member", "NAME", "The file in a ZIP archive that holds several.")],
    "sort_memory": Annotated[
        _Values, _flag("--sort-memory", "MB", "Megabytes of rows to sort in memory before using disk (64).")
    ],
}
# A "=" in one of these may belong to the value.
_FREE_TEXT = ("null", "sheet", "member", "time_format")


@dataclass(frozen=True)
class FileFlags:
    """The flags that were given, by their option's name."""

    given: Mapping[str, list[str]] = field(default_factory=dict)

    @property
    def timezone(self) -> str:
        """The zone of the calendar and the output, and of the inputs that have none of their own."""
        return next((text for text in reversed(self.given.get("timezone", ())) if "=" not in text), "UTC")

    def read_options(self, input_names: Iterable[str], timezone: str | None = None) -> dict[str, ReadOptions]:
        """Options for each input. What is said of one input wins over what is said of all."""
        names = list(input_names)
        shared: dict[str, Any] = {"timezone": timezone or self.timezone}
        own: dict[str, dict[str, Any]] = {name.casefold(): {} for name in names}
        for option, texts in self.given.items():
            for text in texts:
                name, scoped, value = text.partition("=")
                if scoped and name and name.casefold() in own:
                    chosen = own[name.casefold()]
                elif not (scoped and name) or (option in _FREE_TEXT and not name.isidentifier()):
                    chosen, value = shared, text
                else:
                    flag = "--" + option.replace("_", "-")
                    raise ProgramError(f'{flag} names "{name}", which is no input.{suggestion(name, names)}')
                chosen[option] = (
                    (*chosen.get(option, ()), value) if option == "null" else _value(option, value)
                )
        for chosen in own.values():
            chosen["own_timezone"] = "timezone" in chosen or None
        return {name: ReadOptions(**shared | own[name.casefold()]) for name in names}


def with_file_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command all these flags, which it gets as its parameter `flags`."""

    @functools.wraps(command)
    def flagged(**values: Any) -> None:
        given = {option: texts for option in _FLAGS if (texts := values.pop(option))}
        command(**values, flags=FileFlags(given))

    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "flags"]
    parameters += [
        inspect.Parameter(option, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for option, flag in _FLAGS.items()
    ]
    flagged.__dict__["__signature__"] = inspect.Signature(parameters)
    flagged.__annotations__ = {each.name: each.annotation for each in parameters}
    return flagged


def _value(option: str, text: str) -> object:
    if option == "separator":
        return separator_named(text)
    if option in ("columns", "timezone", *_FREE_TEXT):
        return text
    if option == "header_row":
        return int(text) if text.isdecimal() and len(text) < 10 else text
    if option == "sort_memory":
        try:
            return int(float(text.lower().removesuffix("mb")) * MEGABYTE)
        except (ValueError, OverflowError):
            raise ProgramError(f'--sort-memory takes a number of megabytes, and not "{text}".') from None
    return text.lower()
