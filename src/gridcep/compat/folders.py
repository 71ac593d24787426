"""The files in the first release's state folders.

A server's checkpoints and journals are read as they are, and leave when two newer checkpoints exist. An
outbox and the results of a run over files are copied into a log, and each file is deleted only once its copy
is durable. So a crash at any point leaves a folder that opens. The devices' spools were logs already.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from gridcep.model.errors import DataError
from gridcep.model.state import State, decode, unseal
from gridcep.state.disk import sync_path

_MAGIC = b"GCEP"
# Magic, version, length of the body; then a checksum of those and the body.
_HEADER = struct.Struct("<4sHQI")
_CHECKSUM_BYTES = 4
_JOURNALS = f"journal-{'[0-9]' * 10}"
_RUN_CHECKPOINT, _RUN_RESULTS, _RUN_VERSION = "run-checkpoint", "run-results", 2
_LENGTH = struct.Struct("<Q")


def checkpoint(data: bytes) -> State | None:
    return None if (body := _unframe(data, 0)) is None else decode(body)


def journal(folder: Path, checkpoint_number: int) -> Iterator[bytes]:
    """Journal N has the entries between checkpoints N and N + 1."""
    paths = sorted(folder.glob(_JOURNALS))
    for path in (path for path in paths if int(path.name[-10:]) >= checkpoint_number):
        data, offset = path.read_bytes(), 0
        while (entry := _unframe(data, offset)) is not None:
            yield entry
            offset += _HEADER.size + len(entry)
        # An entry that a crash left unfinished was never acknowledged.
        if offset < len(data) and (path != paths[-1] or _has_entry_after(data, offset)):
            raise DataError(
                f"{path} is damaged at byte {offset}, before input that was acknowledged. To go on without "
                "the rest of that file, cut it to that length."
            )


def delete_journals(folder: Path) -> None:
    for path in folder.glob(_JOURNALS):
        path.unlink()


def take_outbox(folder: Path) -> Iterator[tuple[int, list[bytes]]]:
    """Each file's results, after the number of those before them. Asking for the next deletes the file."""
    for path in sorted(folder.glob("*.jsonl")):
        yield int(path.stem), path.read_bytes().split(b"\n")[:-1]
        path.unlink()


def run_checkpoint(folder: Path) -> State | None:
    path = folder / _RUN_CHECKPOINT
    return unseal(path.read_bytes(), "run checkpoint", _RUN_VERSION) if path.exists() else None


def run_results(folder: Path, saved: State) -> Iterator[State]:
    """What was committed up to that checkpoint."""
    path = folder / _RUN_RESULTS
    if (path.stat().st_size if path.exists() else -1) < saved["committed"]:
        raise DataError(f"{path} is cut short. Use a new state folder.")
    with path.open("rb") as stream:
        while stream.tell() < saved["committed"]:
            length = min(_LENGTH.unpack(stream.read(_LENGTH.size))[0], saved["committed"])
            commit = unseal(stream.read(length), "run commit", _RUN_VERSION)
            yield commit | {"results": {name: [batch] for name, batch in commit["results"].items()}}


def delete_run(folder: Path) -> None:
    for name in (_RUN_CHECKPOINT, _RUN_RESULTS):
        if (folder / name).exists():
            (folder / name).unlink()
            sync_path(folder)


def _unframe(data: bytes, offset: int) -> bytes | None:
    if len(data) < (start := offset + _HEADER.size):
        return None
    magic, _, length, checksum = _HEADER.unpack_from(data, offset)
    if magic != _MAGIC or start + length > len(data):
        return None
    body = data[start : start + length]
    return body if checksum == zlib.crc32(body, zlib.crc32(data[offset : start - _CHECKSUM_BYTES])) else None


def _has_entry_after(data: bytes, offset: int) -> bool:
    while (offset := data.find(_MAGIC, offset + 1)) >= 0:
        if _unframe(data, offset) is not None:
            return True
    return False
