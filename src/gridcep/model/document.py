"""The values of a YAML or JSON file, each knowing where it stands so that an error can point at it."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from gridcep.model.errors import Document, Place, ProgramError, suggestion

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*)", re.ASCII)
_LARGEST = 1e15

# Each table starts with the unit of a bare number.
MILLISECONDS = {"ms": 1.0, "us": 1e-3, "µs": 1e-3, "s": 1e3, "min": 6e4, "h": 3.6e6, "d": 8.64e7}
BITS_PER_SECOND = {
    prefix + unit: scale * bits
    for unit, bits in (("bit/s", 1), ("bps", 1), ("B/s", 8))
    for prefix, scale in (("", 1.0), ("k", 1e3), ("M", 1e6), ("G", 1e9), ("K", 1e3))
}
PER_SECOND = {"/s": 1.0, "/min": 1 / 60, "/h": 1 / 3600, "/d": 1 / 86400, "Hz": 1.0}
EVENTS = {"events": 1.0}
BYTES = {"B": 1.0, "kB": 1e3}


@dataclass(eq=False, slots=True)
class Entry:
    """A scalar stays text until it is asked for as something else, so a node may be called `no` or `007`."""

    value: "str | list[Entry] | dict[str, Entry] | None"
    document: Document
    offset: int = 0
    length: int = 1
    # In a mapping: the key that it stands under.
    key: "Entry | None" = None

    @property
    def place(self) -> Place:
        return self.document.place(self.offset, self.length)

    @property
    def key_place(self) -> Place:
        return (self.key or self).place

    def error(self, message: str) -> ProgramError:
        return ProgramError(message, self.place)

    def mapping(self) -> Mapping[str, "Entry"]:
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self._expected("keys with values")
        return self.value

    def fields(self, known: Collection[str], required: Iterable[str] = ()) -> dict[str, "Entry"]:
        """A mapping with none but these keys. An empty value counts as absent."""
        for name, entry in self.mapping().items():
            if name not in known:
                hint = suggestion(name, known) or f" The keys here are: {', '.join(known)}."
                raise ProgramError(f'There is no key "{name}".{hint}', entry.key_place)
        given = {name: entry for name, entry in self.mapping().items() if entry.value is not None}
        for name in required:
            if name not in given:
                raise self.error(f'"{name}" is missing here.')
        return given

    def items(self) -> list["Entry"]:
        """A list; a lone value is a list of one."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value.strip():
            raise self._expected("a name or a value")
        return self.value.strip()

    def one_of(self, known: Collection[str], what: str) -> str:
        name = self.text()
        if name not in known:
            raise self.error(f'There is no {what} "{name}".{suggestion(name, known)}')
        return name

    def flag(self) -> bool:
        word = self.text().casefold()
        if word not in ("true", "false", "yes", "no"):
            raise self._expected("true or false")
        return word in ("true", "yes")

    def number(self, units: Mapping[str, float] | None = None) -> float:
        """A finite number of either sign, in the first of `units`."""
        found = _QUANTITY.fullmatch(self.value.strip()) if isinstance(self.value, str) else None
        if found is None or (found[2] and not units):
            raise self._expected("a number")
        scale = 1.0
        if units and (unit := found[2].replace(" ", "")):
            if unit not in units:
                raise self.error(f'"{found[2]}" is not a unit here. Use one of: {", ".join(units)}.')
            scale = units[unit]
        number = float(found[1].replace("_", "")) * scale
        if not math.isfinite(number) or abs(number) > _LARGEST:
            raise self.error(f"{self._subject} is too large; the limit is {_LARGEST:g}.")
        return number

    def amount(self, units: Mapping[str, float] | None = None) -> float:
        """A number that is not negative."""
        if (number := self.number(units)) < 0:
            raise self.error(f"{self._subject} cannot be negative.")
        return number

    def positive(self, units: Mapping[str, float] | None = None) -> float:
        if (number := self.number(units)) < 1 / _LARGEST:
            raise self.error(f"{self._subject} must be above zero.")
        return number

    def count(self, units: Mapping[str, float] | None = None) -> int:
        if not (number := self.amount(units)).is_integer():
            raise self._expected("a whole number")
        return int(number)

    @property
    def _subject(self) -> str:
        return f'"{self.key.value}"' if self.key else "This"

    def _expected(self, what: str) -> ProgramError:
        match self.value:
            case str():
                found = f'"{self.value[:40]}"'
            case None:
                found = "nothing"
            case _:
                found = "a list" if isinstance(self.value, list) else "keys with values"
        return self.error(f"{self._subject} should hold {what}, but holds {found}.")
