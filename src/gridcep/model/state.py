"""Snapshots as bytes: MessagePack, with arrays and batches as extension types."""

import re
import zlib
from typing import Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from gridcep.model.errors import DataError
from gridcep.model.events import Batch
from gridcep.model.tables import LazyTable

# Values: None, bool, int, float, str, bytes, lists, dicts, numeric NumPy arrays, Arrow arrays and batches.
# A tuple or a lazy table comes back as a list.
State: TypeAlias = dict[str, Any]

_NUMPY, _BATCH, _ARRAY = 1, 2, 3


class Frozen(list[Any]):
    """A list in which nothing will change, so that a checkpoint can leave it to another thread."""


def batch_to_bytes(batch: Batch, *, compressed: bool = False) -> bytes:
    """Arrow IPC, which writes only a slice's own rows."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False) if compressed else None
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def batch_from_bytes(data: bytes) -> Batch:
    batch = pa.ipc.open_stream(data).read_next_batch()
    batch.validate(full=True)
    return batch


def encode(state: State) -> bytes:
    return msgspec.msgpack.encode(state, enc_hook=_to_extension)


def pinned(value: object) -> object | None:
    """An array or a batch as it will be encoded, and so apart from the memory that it shared."""
    is_shared = isinstance(value, np.ndarray | pa.Array | pa.RecordBatch | LazyTable)
    return msgspec.Raw(msgspec.msgpack.encode(value, enc_hook=_to_extension)) if is_shared else None


def decode(data: bytes) -> State:
    try:
        return msgspec.msgpack.decode(data, type=dict[str, Any], ext_hook=_from_extension)
    except (msgspec.MsgspecError, pa.ArrowException, ValueError, TypeError, OSError) as error:
        raise DataError(f"The saved state is damaged: {error}") from None


def seal(state: State, kind: str, version: int) -> bytes:
    """For storing: a line that names the format, its version and a checksum, then the state."""
    body = encode(state)
    return f"gridcep {kind} {version} {zlib.crc32(body):08x}\n".encode() + body


def unseal(data: bytes, kind: str, version: int) -> State:
    header, _, body = bytes(data).partition(b"\n")
    found = re.fullmatch(rb"gridcep %b (\d{1,9}) ([0-9a-f]{8})" % kind.encode(), header)
    if found is None:
        raise DataError(f"This is not a gridcep {kind}.")
    if int(found[1]) > version:
        raise DataError(
            f"This {kind} has format {int(found[1])}, from a later gridcep; this one reads {version}."
        )
    if int(found[2], 16) != zlib.crc32(body):
        raise DataError(f"This {kind} is damaged: its checksum does not match.")
    return decode(body)


def _to_extension(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return msgspec.msgpack.Ext(
            _NUMPY, msgspec.msgpack.encode((value.dtype.str, value.shape, value.tobytes()))
        )
    if isinstance(value, pa.RecordBatch):
        return msgspec.msgpack.Ext(_BATCH, batch_to_bytes(value))
    if isinstance(value, pa.Array):
        return msgspec.msgpack.Ext(_ARRAY, batch_to_bytes(pa.record_batch([value], names=["values"])))
    if isinstance(value, LazyTable):
        return list(value)
    raise TypeError(f"a snapshot cannot hold {type(value).__name__}")


def _from_extension(code: int, data: memoryview) -> object:
    if code == _NUMPY:
        dtype, shape, raw = msgspec.msgpack.decode(data)
        return np.frombuffer(raw, dtype=dtype).reshape(shape).copy()
    batch = batch_from_bytes(bytes(data))
    return batch if code == _BATCH else batch.column(0)
