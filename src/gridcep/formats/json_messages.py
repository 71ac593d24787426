"""JSON messages: an object, an array of objects, or CloudEvents in structured mode."""

from typing import Any

import msgspec

from gridcep.formats.messages import LARGEST_MESSAGE, TOO_LARGE, Decoded

_OBJECT = msgspec.json.Decoder(dict[str, Any])
_ANYTHING = msgspec.json.Decoder()
_encode = msgspec.json.encode
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def decode(payloads: list[bytes], time_column: str | None) -> Decoded:
    return _decode_plain(payloads) or _decode_each(payloads, time_column)


def _decode_plain(payloads: list[bytes]) -> Decoded | None:
    """The usual case without a Python loop: every message is one ordinary object."""
    if max(map(len, payloads), default=0) > LARGEST_MESSAGE or b'"specversion"' in b"".join(payloads):
        return None
    try:
        return Decoded(list(map(_OBJECT.decode, payloads)), list(range(len(payloads))))
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None


def _decode_each(payloads: list[bytes], time_column: str | None) -> Decoded:
    rows: list[dict[str, Any]] = []
    decoded = Decoded(rows)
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
                rows.append(element)
                decoded.owners.append(index)
            elif isinstance(element.get("data", {}), dict) and "data_base64" not in element:
                if "id" in element:
                    decoded.ids[len(rows)] = f"{element.get('source')} {element['id']}"
                rows.append(_unwrap(element, time_column))
                decoded.owners.append(index)
            else:
                decoded.faults.append(
                    (index, "the data of a CloudEvent must be a JSON object", _encode(element))
                )
    return decoded


def _parse(payload: bytes) -> object:
    if len(payload) > LARGEST_MESSAGE:
        raise ValueError(TOO_LARGE)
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
