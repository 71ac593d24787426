"""Keeps a command from writing over a file that it reads."""

from collections.abc import Iterable
from pathlib import Path

from gridcep.model.errors import ProgramError


def refuse_overwriting(read: Iterable[Path | None], written: Iterable[Path | None]) -> None:
    sources = [source for source in read if source is not None and source.is_file()]
    for path in written:
        if path is not None and path.is_file() and any(map(path.samefile, sources)):
            raise ProgramError(f"This run reads {path}, so it cannot also write it. Choose another path.")
