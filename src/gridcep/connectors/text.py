"""Reads a file that a person wrote, such as an application or a topology, however an editor saved it."""

import os
from pathlib import Path

from gridcep.model.encodings import decode_text
from gridcep.model.errors import Place, ProgramError

_MOST_BYTES = 32 * 2**20


def read_text(path: str | os.PathLike[str], named_at: Place | None = None) -> str:
    path = Path(path)
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ProgramError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.", named_at) from None
    if len(data) > _MOST_BYTES:
        raise ProgramError(f"{path} is larger than the limit of {_MOST_BYTES // 2**20} MB.", named_at)
    return decode_text(data, str(path))
