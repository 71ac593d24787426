"""Reads the text of an application, however an editor saved it."""

import codecs
import os
from pathlib import Path

from gridcep.model.errors import Place, ProgramError

# Past the parser's limit, so the parser words the refusal; this only keeps a wrong file out of memory.
_MOST_BYTES = 32 << 20


def read_program(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MOST_BYTES)
    except OSError as error:
        raise ProgramError(f"Cannot read the program: {error.strerror}.", Place(os.fspath(path))) from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
