"""A bare value, such as 230.1 or ON. The whole payload fills the column `value`."""

from collections.abc import Iterator

import pyarrow as pa

from gridcep.formats.frames import Columns
from gridcep.formats.messages import Decoded, Messages
from gridcep.formats.payloads.contract import each_decoded
from gridcep.model.types import TEXT


class Raw:
    def decode(self, messages: Messages, clock: int) -> Iterator[Decoded]:
        decoded = each_decoded(messages.payloads, _text)
        decoded.rows = Columns({"value": pa.array(decoded.rows, TEXT)})
        yield decoded


def _text(payload: bytes) -> str:
    try:
        return payload.decode()
    except UnicodeDecodeError:
        raise ValueError("the payload is not UTF-8 text") from None
