"""Avro's binary encoding, one record to a message. A value that is no record fills the column `value`."""

import io
import json
from collections.abc import Iterator
from typing import Any

import fastavro

from gridcep.formats.messages import Decoded, Messages
from gridcep.formats.payloads.contract import each_decoded
from gridcep.formats.payloads.registered import Schema


class Avro:
    def __init__(self, schema: Schema) -> None:
        named: dict[str, Any] = {}
        try:
            for text in (*schema.references.values(), schema.text):
                self._schema = fastavro.parse_schema(json.loads(text), named)
        # The library has no one class for its errors.
        except Exception as error:
            raise ValueError(f"it is not an Avro schema ({type(error).__name__}: {error})") from None

    def decode(self, messages: Messages, clock: int) -> Iterator[Decoded]:
        yield each_decoded(messages.payloads, self._read)

    def _read(self, payload: bytes) -> dict[str, Any]:
        stream = io.BytesIO(payload)
        try:
            value = fastavro.schemaless_reader(stream, self._schema)
        except Exception as error:
            raise ValueError(f"not Avro of this schema: {str(error) or type(error).__name__}") from None
        if stream.tell() < len(payload):
            raise ValueError("not Avro of this schema: bytes are left after the record")
        return value if isinstance(value, dict) else {"value": value}
