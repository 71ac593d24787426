"""InfluxDB's line protocol: tags and fields by name, `measurement`, and `time`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from line_protocol_parser import LineFormatError, parse_line

from gridcep.compute.columns import present
from gridcep.formats.frames import Columns
from gridcep.formats.messages import LARGEST_MESSAGE, TOO_LARGE, Decoded, Messages
from gridcep.formats.payloads.contract import MAX_FIELDS, by_column
from gridcep.formats.values.arrays import only
from gridcep.formats.values.times import from_epoch
from gridcep.model.types import BIGINT, TIMESTAMP


class Influx:
    def __init__(self, precision: str | None, time_column: str | None) -> None:
        """The time also fills `time_column`, unless a tag or a field has that name."""
        self._precision, self._time_column = precision, time_column

    def decode(self, messages: Messages, clock: int) -> Iterator[Decoded]:
        part = Decoded()
        rows: list[dict[str, Any]] = []
        times: list[int | None] = []
        names: set[str] = set()
        for index, payload in enumerate(messages.payloads):
            if len(payload) > LARGEST_MESSAGE:
                part.faults.append((index, TOO_LARGE, payload))
                continue
            for line in payload.split(b"\n"):
                if not (line := line.strip()) or line.startswith(b"#"):
                    continue
                try:
                    point = parse_line(line.decode())
                    row = {**point["tags"], **point["fields"], "measurement": point["measurement"]}
                except (LineFormatError, ValueError) as error:
                    part.faults.append((index, f"not line protocol: {str(error).rstrip('.')}", line))
                    continue
                if len(row) > MAX_FIELDS:
                    part.faults.append(
                        (index, f"the line has more than {MAX_FIELDS:,} tags and fields", line)
                    )
                    continue
                names.update(row)
                rows.append(row)
                times.append(point["time"])
                part.owners.append(index)
                # Lines with names of their own would otherwise make a vast and empty table.
                if len(names) > MAX_FIELDS:
                    yield self._with_rows(part, rows, times, clock)
                    part, rows, times, names = Decoded(), [], [], set()
        yield self._with_rows(part, rows, times, clock)

    def _with_rows(
        self, part: Decoded, rows: list[dict[str, Any]], times: list[int | None], clock: int
    ) -> Decoded:
        # Devices send seconds although the protocol says nanoseconds, and the size of the number tells.
        numbers = pa.array(
            [time if time is None or abs(time) < 2**63 else 2**63 - 1 for time in times], BIGINT
        )
        moments = from_epoch(numbers, self._precision).or_else(from_epoch(numbers, self._precision or "ns"))
        micros = np.where(present(numbers), moments.micros, clock)
        time = only(pa.array(micros, TIMESTAMP), moments.valid | ~present(numbers))
        arrays = by_column(rows) | {"time": time}
        if self._time_column and self._time_column.casefold() not in map(str.casefold, arrays):
            arrays[self._time_column] = time
        part.rows = Columns(arrays)
        return part
