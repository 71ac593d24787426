"""ZIP archives, of which workbooks are one kind."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any

from gridcep.model.errors import DataError, Place, suggestion

MAX_UNPACKED_BYTES = 1 << 30
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}
_LISTED = 10


@contextlib.contextmanager
def opened_archive(stream: IO[bytes], label: str) -> Iterator[zipfile.ZipFile]:
    """Python unpacks no more of a member than the size that the archive states."""
    try:
        with zipfile.ZipFile(stream) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise DataError(f"The ZIP archive is damaged or cut short: {error}.", Place(label)) from None


@contextlib.contextmanager
def unpacked(stream: IO[bytes], label: str, member: str | None) -> Iterator[Any]:
    """The archive's only file, or the one that is named. A workbook is left as it is."""
    with opened_archive(stream, label) as archive:
        if not _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
            stream.seek(0)
            yield stream
            return
        chosen = _chosen(archive, label, member)
        if chosen.flag_bits & 1:
            raise DataError("The ZIP archive has a password. Unpack it first.", Place(label))
        if chosen.file_size > MAX_UNPACKED_BYTES:
            limit = f"more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB"
            raise DataError(f"{chosen.filename} unpacks to {limit}. Unpack it first.", Place(label))
        with archive.open(chosen) as content:
            yield content


def _chosen(archive: zipfile.ZipFile, label: str, member: str | None) -> zipfile.ZipInfo:
    files = {
        each.filename: each
        for each in archive.infolist()
        if not (each.is_dir() or PurePosixPath(each.filename).name.startswith("."))
    }
    named = [name for name in files if member is None or member in (name, PurePosixPath(name).name)]
    if len(named) == 1:
        return files[named[0]]
    if not files:
        raise DataError("The ZIP archive holds no file.", Place(label))
    listed = ", ".join(list(files)[:_LISTED]) + ", ..." * (len(files) > _LISTED)
    if named:
        problem = f"holds {len(files):,} files: {listed}. Choose one with --member NAME, or unpack them all."
    else:
        problem = f'has no file "{member}".' + (suggestion(member or "", files) or f" It has: {listed}.")
    raise DataError(f"The ZIP archive {problem}", Place(label))
