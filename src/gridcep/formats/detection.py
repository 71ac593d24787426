"""Which format a file has. Its content decides, not its name."""

import re
from dataclasses import replace

from gridcep.formats.chunks import Content, Format
from gridcep.formats.delimited import Delimited
from gridcep.formats.json_records import JsonRecords, is_json
from gridcep.formats.lines import TextFile
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import DataError, Place

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_FOREIGN = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through zstdcat",
    b"SQLite format 3": "a database; export the table as CSV",
    b"ARROW1\0": "an Arrow file; save it as Parquet",
    b"%PDF-": "a PDF document",
    b"<?xml": "XML; convert it to CSV or JSON",
    b"<!DOCTYPE": "a web page",
}
# Some distributors leave out the first record.
_NEM12 = rb"\s*(100,NEM12,|200,[^\n]*\n300,\d{8},)"


def open_format(stored: Content, options: ReadOptions) -> Format:
    with stored.open() as stream:
        start = stream.read(4096)
    if start.startswith(b"PAR1") and not start[4:8].decode("latin-1").isprintable():
        from gridcep.formats.parquet import Parquet

        return Parquet(stored)
    if start.startswith(_WORKBOOKS):
        return _open_sheet(stored, options)
    file = TextFile(stored, start, options.encoding)
    foreign = next((what for magic, what in _FOREIGN.items() if start.startswith(magic)), None)
    controls = len(file.start) - len(file.start.translate(None, bytes([*range(1, 9), *range(14, 27)])))
    if foreign or (controls > 10 and controls * 25 > len(file.start) and not options.separator):
        what = foreign or "not text, nor any format that gridcep reads: CSV, JSON, Parquet, Excel and NEM12"
        raise DataError(f"This file is {what}.", Place(stored.label))
    if options.separator or options.header_row is not None:
        return Delimited(file, options)
    if re.match(_NEM12, file.start) and not options.columns:
        from gridcep.formats.nem12 import Nem12

        return Nem12(file)
    return JsonRecords(file) if is_json(file.start) else Delimited(file, options)


def _open_sheet(stored: Content, options: ReadOptions) -> Format:
    from gridcep.formats.workbooks import read_sheet

    text, name, others = read_sheet(stored, options.sheet)
    sheet = Delimited(TextFile(text, b"", "utf-8"), replace(options, separator=","))
    sheet.facts = {"format": "workbook", "sheet": name, "header": sheet.facts["header"]}
    if others:
        sheet.notes.append(f'The sheet "{name}" was read. --sheet chooses another: {", ".join(others)}.')
    return sheet
