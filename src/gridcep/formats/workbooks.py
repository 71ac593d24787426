"""A sheet of an Excel or OpenDocument workbook, as delimited text. A row's number is its line."""

import csv
import io
import re
from datetime import timedelta
from typing import IO, Any

from gridcep.formats.archives import opened_archive
from gridcep.formats.chunks import Bytes, Content
from gridcep.model.errors import DataError, Place, needing_extra, suggestion

MAX_UNPACKED_BYTES = 256 << 20
# A sheet is held as a full rectangle, however few of its cells are filled.
MAX_CELLS = 20_000_000
_PIECE = 1 << 20


def read_sheet(stored: Content, name: str | None) -> tuple[Bytes, str, list[str]]:
    """The sheet of that name or else the largest; its name; and those of the others that hold anything."""
    with needing_extra("excel", f"{stored.label} is a workbook, which"):
        import python_calamine as calamine
    place = Place(stored.label)
    with stored.open() as stream:
        data = stream.read(MAX_UNPACKED_BYTES + 1)
    if len(data) > MAX_UNPACKED_BYTES:
        raise _too_large(stored.label)
    if data.startswith(b"PK"):
        _require_small(io.BytesIO(data), stored.label)
    try:
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [
            each.name for each in workbook.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        wanted = [each for each in names if name is None or each.casefold() == name.casefold()]
        if name is not None and not wanted:
            hint = suggestion(name, names) or f" It has: {', '.join(names)}."
            raise DataError(f'The workbook has no sheet "{name}".{hint}', place)
        largest, filled = None, []
        for each in wanted:
            if (sheet := workbook.get_sheet_by_name(each)).start is not None:
                filled.append(each)
                if largest is None or sheet.height * sheet.width > largest.height * largest.width:
                    largest = sheet
        if largest is not None:
            filled.remove(largest.name)
            return Bytes(stored.label, _as_text(largest)), largest.name, filled
    except calamine.PasswordError:
        raise DataError("The workbook has a password. Save it without.", place) from None
    except calamine.CalamineError as error:
        raise DataError(f"The workbook is damaged: {error}.", place) from None
    return Bytes(stored.label, b""), name or "", []


def _require_small(stream: IO[bytes], label: str) -> None:
    """Unpacks every part once, since an archive may understate its sizes."""
    with opened_archive(stream, label) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise _too_large(label)
        for part in archive.infolist():
            if part.flag_bits & 1:
                raise DataError("The workbook has a password. Save it without.", Place(label))
            width, height, rest = 0, 0, b""
            with archive.open(part) as content:
                while piece := content.read(_PIECE):
                    cells = re.findall(rb""" r=["']([A-Za-z]{1,4})(\d{1,12})""", rest + piece)
                    letters, numbers = zip(*cells, strict=True) if cells else ((), ())
                    width = max([width, *map(_column_number, set(letters))])
                    height, rest = max([height, *map(int, set(numbers))]), piece[-32:]
            if width * height > MAX_CELLS:
                problem = f"A sheet spans more than the limit of {MAX_CELLS:,} cells. Save it as CSV."
                raise DataError(problem, Place(label))


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters.upper())))


def _too_large(label: str) -> DataError:
    limit = f"more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB"
    return DataError(f"The workbook unpacks to {limit}. Save its sheet as CSV.", Place(label))


def _as_text(sheet: Any) -> bytes:
    text = io.StringIO()
    text.write("\n" * sheet.start[0])
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in sheet.to_python())
    return text.getvalue().encode(errors="replace")


def _cell(value: object) -> object:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    # A workbook keeps every number as a fraction.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
