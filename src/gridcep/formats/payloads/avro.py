"""Avro's binary encoding, one record to a message. A value that is no record fills the column `value`."""

import io
import json
from collections.abc import Iterator
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa

from gridcep.formats.frames import Columns
from gridcep.formats.messages import Decoded, Messages
from gridcep.formats.payloads.contract import by_column, each_decoded
from gridcep.formats.payloads.registered import Schema
from gridcep.model.types import TIMESTAMP

_MICROS = {"timestamp-millis": 1000, "timestamp-micros": 1}


class Avro:
    def __init__(self, schema: Schema) -> None:
        named: dict[str, Any] = {}
        try:
            for text in schema.references.values():
                fastavro.parse_schema(json.loads(text), named)
            own = json.loads(schema.text)
            self._times = _take_times(own)
            self._schema = fastavro.parse_schema(own, named)
        # The library has no one class for its errors.
        except Exception as error:
            raise ValueError(f"it is not an Avro schema ({type(error).__name__}: {error})") from None

    def decode(self, messages: Messages, clock: int) -> Iterator[Decoded]:
        decoded = each_decoded(messages.payloads, self._read)
        arrays = by_column(decoded.rows)
        for name in self._times.keys() & arrays.keys():
            # Cut off beyond the year 9999, where it is rejected all the same.
            most = 2**62 // self._times[name]
            arrays[name] = pa.array(np.asarray(arrays[name]).clip(-most, most) * self._times[name], TIMESTAMP)
        decoded.rows = Columns(arrays)
        yield decoded

    def _read(self, payload: bytes) -> dict[str, Any]:
        stream = io.BytesIO(payload)
        try:
            value = fastavro.schemaless_reader(stream, self._schema)
        except Exception as error:
            raise ValueError(f"not Avro of this schema: {str(error) or type(error).__name__}") from None
        if stream.tell() < len(payload):
            raise ValueError("not Avro of this schema: bytes are left after the record")
        return value if isinstance(value, dict) else {"value": value}


def _take_times(schema: Any) -> dict[str, int]:
    """Leaves a record's timestamps as numbers, which is quicker. Gives the microseconds in their units."""
    units = {}
    # A record that holds itself would have the numbers deeper down too.
    if isinstance(schema, dict) and json.dumps(schema).count(f'{schema.get("name")}"') == 1:
        for field in schema.get("fields", ()):
            if (
                isinstance(kind := field["type"], dict)
                and kind["type"] == "long"
                and kind.get("logicalType") in _MICROS
            ):
                units[field["name"]], field["type"] = _MICROS[kind["logicalType"]], "long"
    return units
