"""Message payloads: a JSON object, an array of objects, or CloudEvents in structured JSON mode."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from gridcep.connectors.live.contract import LARGEST_MESSAGE, Messages, Result

_OBJECT = msgspec.json.Decoder(dict[str, Any])
_ANYTHING = msgspec.json.Decoder()
_encode = msgspec.json.encode
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


@dataclass
class Decoded:
    rows: list[dict[str, Any]] = field(default_factory=list)
    # For each row, the index of its message.
    owners: list[int] = field(default_factory=list)
    # The ids that CloudEvents carried, by row.
    ids: dict[int, str] = field(default_factory=dict)
    # The index of a message, what is wrong, and the message or its element at fault.
    faults: list[tuple[int, str, bytes]] = field(default_factory=list)


def decode(messages: Messages, time_column: str | None) -> Decoded:
    """Each message is decoded alone, so a bad one cannot spoil the others."""
    decoded = _decode_plain(messages.payloads) or _decode_each(messages.payloads, time_column)
    if messages.columns:
        for row, owner in zip(decoded.rows, decoded.owners, strict=True):
            row.update(messages.columns[owner])
    return decoded


def _decode_plain(payloads: list[bytes]) -> Decoded | None:
    """The usual case without a Python loop: every message is one ordinary object."""
    if max(map(len, payloads), default=0) > LARGEST_MESSAGE or b'"specversion"' in b"".join(payloads):
        return None
    try:
        return Decoded(list(map(_OBJECT.decode, payloads)), list(range(len(payloads))))
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None


def _decode_each(payloads: list[bytes], time_column: str | None) -> Decoded:
    decoded = Decoded()
    for index, payload in enumerate(payloads):
        try:
            value = _parse(payload)
        except ValueError as error:
            decoded.faults.append((index, str(error), payload))
            continue
        for element in value if isinstance(value, list) else [value]:
            if not isinstance(element, dict):
                decoded.faults.append((index, "an event must be a JSON object", _encode(element)))
            elif "specversion" not in element:
                decoded.rows.append(element)
                decoded.owners.append(index)
            elif isinstance(element.get("data", {}), dict) and "data_base64" not in element:
                if "id" in element:
                    decoded.ids[len(decoded.rows)] = f"{element.get('source')} {element['id']}"
                decoded.rows.append(_unwrap(element, time_column))
                decoded.owners.append(index)
            else:
                decoded.faults.append(
                    (index, "the data of a CloudEvent must be a JSON object", _encode(element))
                )
    return decoded


def _parse(payload: bytes) -> object:
    if len(payload) > LARGEST_MESSAGE:
        raise ValueError(f"the message is larger than {LARGEST_MESSAGE // 2**20} MiB")
    try:
        return _ANYTHING.decode(payload.removeprefix(_BYTE_ORDER_MARK))
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise ValueError(f"not valid JSON: {str(error).removeprefix('JSON is malformed: ')}") from None


def _unwrap(event: dict[str, Any], time_column: str | None) -> dict[str, Any]:
    """The data's fields, and the envelope's attributes under the names that the data leaves free."""
    data = event.pop("data", {})
    if time_column is not None and "time" in event:
        event[time_column] = event["time"]
    taken = {name.casefold() for name in data}
    return {name: value for name, value in event.items() if name.casefold() not in taken} | dict(data)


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
