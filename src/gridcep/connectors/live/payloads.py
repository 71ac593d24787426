"""What a sink sends for a result: its JSON object with an id, or a CloudEvent."""

from dataclasses import dataclass
from typing import Any

import msgspec

from gridcep.connectors.live.contract import Result

_OBJECT = msgspec.json.Decoder(dict[str, Any])


def folded_fields(result: Result) -> dict[str, Any]:
    """The result's values by the case-folded names of their columns."""
    return {name.casefold(): value for name, value in _OBJECT.decode(result.payload).items()}


def with_id(result: Result) -> bytes:
    """The result's object with one more field, "_id"."""
    separator = b"," if result.payload != b"{}" else b""
    return b'%b%b"_id":%b}' % (result.payload[:-1], separator, msgspec.json.encode(result.id))


def as_cloud_event(result: Result, stream: str) -> bytes:
    envelope = {"specversion": "1.0", "id": result.id, "source": "gridcep", "type": stream}
    return msgspec.json.encode({**envelope, "data": msgspec.Raw(result.payload)})


@dataclass(frozen=True)
class Envelope:
    """How a sink wraps the results of one stream."""

    FORMATS = ("json", "cloudevents")

    stream: str
    format: str

    @property
    def content_type(self) -> str:
        return "application/json" if self.format == "json" else "application/cloudevents+json"

    def wrap(self, result: Result) -> bytes:
        return with_id(result) if self.format == "json" else as_cloud_event(result, self.stream)
