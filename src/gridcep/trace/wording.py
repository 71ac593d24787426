"""Times, counts and values as an answer shows them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from gridcep.formats.writers import json_lines
from gridcep.model.time import SECOND, format_duration, to_datetime

MOST_ITEMS = 8
_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Style:
    timezone: str = "UTC"
    # Otherwise the events' times only give their order.
    has_clock: bool = True

    def moment(self, time: int) -> str:
        if not self.has_clock:
            return str(time)
        try:
            return to_datetime(time, self.timezone).isoformat().replace("+00:00", "Z")
        except OverflowError:
            return "the end of time" if time > 0 else "the beginning"

    def values(self, cells: Mapping[str, pa.Array]) -> dict[str, Any]:
        """Arrays of one value each, as JSON has them."""
        if not cells:
            return {}
        row = pa.record_batch(list(cells.values()), names=[f"c{index}" for index in range(len(cells))])
        decoded = msgspec.json.decode(json_lines(row, self.timezone)[0])
        return {name: shortened(decoded.get(f"c{index}")) for index, name in enumerate(cells)}


def shortened(value: Any) -> Any:
    if isinstance(value, str) and len(value) > _LONGEST_VALUE:
        return value[:_LONGEST_VALUE] + "..."
    return [*value[:MOST_ITEMS], "..."] if isinstance(value, list) and value[MOST_ITEMS:] else value


def span(micros: int) -> str:
    """A time that was measured, and so is seldom round."""
    if micros < SECOND:
        return format_duration(micros) if micros else "0 s"
    minutes, rest = divmod(micros, 60 * SECOND)
    parts = ((minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "min"), (rest / SECOND, "s"))
    return " ".join(f"{count:.8g} {unit}" for count, unit in parts if count)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {shown(value)}" for name, value in values.items())


def shown(value: Any) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, bool):
        return str(value).upper()
    return "NULL" if value is None else str(value)
