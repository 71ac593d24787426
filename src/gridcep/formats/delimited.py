"""CSV and its kin.

Arrow parses a block whole when each of its lines is one sound row. Any other block is first mended:
faulty rows are taken out, odd ones are written again in plain form, and each row keeps its line number.
"""

import contextlib
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from gridcep.compute.columns import as_array, column, flags, text_buffers
from gridcep.formats import csv_scanner
from gridcep.formats.chunks import PLAIN_WHOLE, SAMPLE_BYTES, Chunk, Fault, Format, Wanted
from gridcep.formats.dialect import (
    DATE_LIKE,
    MAX_COLUMNS,
    REWRITES,
    SNIFFED_LINES,
    Dialect,
    clean_name,
    sniff,
    split_record,
)
from gridcep.formats.lines import MAX_LINE_BYTES, Block, TextFile, shown
from gridcep.formats.options import ReadOptions
from gridcep.formats.parallel import mapped_ahead
from gridcep.formats.values.arrays import WALL_TIME, Longs, Mask, only
from gridcep.formats.values.conversion import MISSING_MARKS
from gridcep.model.errors import DataError, Place
from gridcep.model.types import BIGINT, DOUBLE, TEXT, TIMESTAMP

MAX_LINES_IN_ROW = 100

# In a column of text, "NA" and "-" may well be meant.
_NULL_TEXTS = ("", "NULL", "Null", "null", "\\N")
_NULL_VALUES = sorted(
    {form for mark in MISSING_MARKS for form in (mark, mark.upper(), mark.title())} | {"NaN"}
)
_PADDING = " \t\r\u00a0"
_TOTALS = r"(?i)(grand |sub)?totals?:?|sum(me)?:?|gesamt(summe)?:?|totaal:?|totale:?|average:?|mean:?"
_FOOTER_LINES = 5
_NAMES = {"\t": "tab", " ": "space"}
_NARROW, _BYTES_PER_COLUMN = 100, 1024
_SCANNED_AS = {
    TEXT: csv_scanner.TEXT,
    DOUBLE: csv_scanner.DOUBLE,
    BIGINT: csv_scanner.WHOLE,
    PLAIN_WHOLE: csv_scanner.WHOLE,
    WALL_TIME: csv_scanner.LOCAL_TIME,
    TIMESTAMP: csv_scanner.ZONED_TIME,
}


@dataclass
class _Mended:
    """A block's sound rows."""

    pieces: list[bytes] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    # Lines, from the block's start, on which no row begins.
    dropped: list[int] = field(default_factory=list)
    # For rows that span lines: where they begin, and the line after them.
    ends: dict[int, int] = field(default_factory=dict)


class Delimited(Format):
    quotes_text = False

    def __init__(self, file: TextFile, options: ReadOptions) -> None:
        super().__init__()
        self._file = file
        self.dialect = dialect = sniff(_first_lines(file, options.header_row), options)
        if options.header_row and dialect.header_line != options.header_row:
            raise DataError(
                "This line, which --header-row names, is empty.", Place(file.stored.label, options.header_row)
            )
        if len(dialect.names) > MAX_COLUMNS:
            raise DataError(f"The file has more than {MAX_COLUMNS:,} columns.", Place(file.stored.label))
        self.names = list(dialect.names[: dialect.named_fields])
        self.nameless = bool(self.names) and not (dialect.header or options.columns)
        if self.nameless:
            self.names = list(dialect.names)
        self.separator = dialect.separator
        self.notes = file.notes
        self.facts = {
            "format": "delimited text" + f", with {dialect.rewrite}" * bool(dialect.rewrite),
            "separator": "spaces"
            if "gaps" in dialect.rewrite
            else _NAMES.get(self.separator, self.separator),
            "header": f"line {dialect.header_line}" if dialect.header else "none",
        }
        self._parser = BlockParser(dialect, file.stored.label)

    def chunks(self, wanted: Wanted, size: int) -> Generator[Chunk, None, None]:
        types = dict.fromkeys(self.names, TEXT) if wanted is None else dict(wanted)
        types = types or dict.fromkeys(self.names[:1], TEXT)
        carried, carried_lines = b"", 0
        units = [
            Fault(line, "a row of units or totals under the header", text)
            for line, text in self.dialect.unit_lines
        ]
        with contextlib.closing(self._parsed_blocks(size, types)) as blocks:
            for block, chunk in blocks:
                if carried:
                    first_line, count = block.first_line - carried_lines, block.line_count + carried_lines
                    block = Block(carried + block.data, first_line, count, block.faults, block.last)
                    chunk = self._read_whole(block, types)
                used = block.line_count
                if chunk is None:
                    chunk, used = self._parser.read_mended(block, types, self._totals(block))
                carried_lines = block.line_count - used
                carried = block.lines(used, block.line_count) if carried_lines else b""
                yield replace(chunk, faults=units + chunk.faults) if units else chunk
                units = []

    def _parsed_blocks(
        self, size: int, types: dict[str, pa.DataType]
    ) -> Generator[tuple[Block, Chunk | None], None, None]:
        def parsed(block: Block) -> tuple[Block, Chunk | None]:
            block = self._parser.rewritten(block)
            return block, self._read_whole(block, types)

        # Each column of a block has a fixed cost, so a wide file needs large blocks.
        enough = max(size, _BYTES_PER_COLUMN * (len(self.names) - _NARROW))
        with contextlib.closing(self._file.blocks(enough, self.dialect.skip_lines)) as blocks:
            yield from map(parsed, blocks) if size == SAMPLE_BYTES else mapped_ahead(parsed, blocks)

    def _read_whole(self, block: Block, types: dict[str, pa.DataType]) -> Chunk | None:
        return None if self._totals(block) else self._parser.read_whole(block, types)

    def _totals(self, block: Block) -> list[int]:
        """Lines at the end of the file that sum up the others."""
        if not block.last:
            return []
        tail = block.data[-SAMPLE_BYTES:].rsplit(b"\n", _FOOTER_LINES + 1)[-_FOOTER_LINES - 1 : -1]
        numbered = enumerate(tail, block.line_count - len(tail))
        filled = [(index, shown(line)) for index, line in numbered if line.strip()]
        totals = [index for index, line in filled if self._is_total(line)]
        if (
            len(filled) > 2
            and not totals
            and (
                self._spans_all(filled[-1][1], filled[-2][1])
                or self._is_bare_sum([line for _, line in filled])
            )
        ):
            totals.append(filled[-1][0])
        return totals

    def _is_bare_sum(self, lines: list[str]) -> bool:
        """Whether the last line has only numbers, no date where the others do, and one above all theirs."""
        if re.search(rf"{DATE_LIKE}|[^\W\d]", lines[-1]) or not all(
            re.search(DATE_LIKE, line) for line in lines[:-1]
        ):
            return False
        rows = [split_record(line, self.separator) or [] for line in lines]
        for *others, last in zip(*rows, strict=False):
            with contextlib.suppress(ValueError):
                figures = [abs(float(cell.replace(",", "."))) for cell in (*others, last)]
                if 0 < 0.999 * sum(figures[:-1]) <= figures[-1] and len(rows[-1]) == len(rows[0]):
                    return True
        return False

    def _spans_all(self, line: str, previous: str) -> bool:
        """Whether, of intervals that follow one another, the last runs from the first's start to the end."""
        if len(re.findall(DATE_LIKE, line)) < 2 or self.dialect.rewrite:
            return False
        head = self._file.start.split(b"\n", self.dialect.skip_lines + 2)[self.dialect.skip_lines :][:2]
        rows = [split_record(text, self.separator) or [] for text in (*map(shown, head), previous, line)]
        if len(rows) < 4:
            return False
        dated = [
            cells for cells in zip(*rows, strict=False) if all(re.match(DATE_LIKE, cell) for cell in cells)
        ]
        return any(
            start[3] == start[0] != start[2] and end[3] == end[2] and end[0] == start[1] != start[0]
            for start, end in pairwise(dated)
        )

    def _is_total(self, line: str) -> bool:
        if not re.search(_TOTALS, line):
            return False
        cells = [cell.strip() for cell in split_record(line, self.separator) or ()]
        label = next(filter(None, cells), "")
        if not (label[:1].isalpha() and re.fullmatch(_TOTALS, label)):
            return False
        if cells.index(label) in self.dialect.value_fields:
            return True
        # "total" may also be an ordinary value: then its row has a time, or is not the only one.
        if re.search(DATE_LIKE, line) or self._file.start.count(label.encode()) > 1:
            return False
        return "" in cells or not label.islower()


class BlockParser:
    """Reads blocks of lines in one dialect. Any thread may call it."""

    def __init__(self, dialect: Dialect, label: str, lines_in_row: int = MAX_LINES_IN_ROW) -> None:
        self._dialect, self._label, self._lines_in_row = dialect, label, lines_in_row
        self.separator = dialect.separator
        self._mark = f"\\x{ord(self.separator):02x}"
        self._header = [clean_name(cell).casefold() for cell in dialect.header]
        word = re.search(r"(?a)[a-z]\w*", " ".join(self._header))
        self._header_word = word[0] if word else ""

    def read(self, block: Block, types: dict[str, pa.DataType]) -> Chunk:
        """For a block that no other follows."""
        block = self.rewritten(block)
        return self.read_whole(block, types) or self.read_mended(block, types)[0]

    def rewritten(self, block: Block) -> Block:
        if not self._dialect.rewrite:
            return block
        return replace(block, data=REWRITES[self._dialect.rewrite](block.data.decode()).encode())

    def read_whole(self, block: Block, types: dict[str, pa.DataType]) -> Chunk | None:
        if self._dialect.has_comments and (block.data.startswith(b"#") or b"\n#" in block.data):
            return None
        columns = self._scan(block, types) if types else None
        if columns is None and types and self._has_plain_quotes(block.data):
            columns = self._parse(block.data, types)
        if columns is None:
            return None
        if len(next(iter(columns.values()))) != block.line_count:
            return None
        # A blank row or a second header passes for a row, unless a column shows that there is none.
        if all(column.null_count for column in columns.values()) and self._blank(_as_lines(block)).any():
            return None
        if all(column.type == TEXT for column in columns.values()) and self._may_repeat_header(block):
            return None
        lines = np.arange(block.first_line, block.first_line + block.line_count)
        return Chunk(columns, lines, block.faults, lambda row: shown(block.lines(row, row + 1)), block.last)

    def _may_repeat_header(self, block: Block) -> bool:
        if not self._header_word:
            return False
        if block.data.isascii() and self._header_word.encode() not in block.data.lower():
            return False
        return bool(self._like_header(_as_lines(block)).any())

    def _scan(self, block: Block, types: dict[str, pa.DataType]) -> dict[str, pa.Array] | None:
        names = self._dialect.names
        kinds = np.array(
            [_SCANNED_AS[types[name]] if name in types else csv_scanner.SKIPPED for name in names]
        )
        table = csv_scanner.scan(
            block.data, block.line_count, ord(self.separator), kinds, self._dialect.least_fields or len(names)
        )
        if table is None:
            return None
        cells = dict(zip((name for name in names if name in types), table, strict=True))
        return {name: _scanned(block.data, cells[name], kind) for name, kind in types.items()}

    def _has_plain_quotes(self, data: bytes) -> bool:
        """Rules out what Arrow would misread without the number of rows giving it away."""
        if b'"' not in data:
            return True
        last_line = data[data.rfind(b"\n", 0, -1) + 1 :].decode()
        padded = (
            self.separator != " " and b' "' in data and re.search(f'(?m)(^|{self._mark}) +"'.encode(), data)
        )
        return not padded and split_record(last_line, self.separator) is not None

    def _parse(self, data: bytes, types: dict[str, pa.DataType]) -> dict[str, pa.Array] | None:
        as_text = dict.fromkeys(types, TEXT)
        # Arrow would read 007 as a number.
        types = {name: TEXT if kind == PLAIN_WHOLE else kind for name, kind in types.items()}
        for attempt in (types,) if types == as_text else (types, as_text):
            try:
                table = csv.read_csv(
                    pa.BufferReader(data),
                    csv.ReadOptions(
                        use_threads=False, block_size=len(data) + 1, column_names=self._dialect.names
                    ),
                    csv.ParseOptions(delimiter=self.separator),
                    csv.ConvertOptions(
                        check_utf8=False,
                        column_types=attempt,
                        include_columns=list(types),
                        null_values=_NULL_VALUES,
                    ),
                )
            except pa.ArrowInvalid as error:
                if "CSV parse error" in str(error):
                    return None
            else:
                return {name: _tidy(as_array(table.column(name))) for name in types}
        return None

    def read_mended(
        self, block: Block, types: dict[str, pa.DataType], totals: Sequence[int] = ()
    ) -> tuple[Chunk, int]:
        """Also returns how many lines it dealt with: an open quote near the end waits for the next block."""
        mended, used = self._mend(block, totals)
        starts = np.delete(np.arange(used), mended.dropped)
        columns = self._parse(b"".join(mended.pieces), types) if len(starts) else {}
        if columns is None or any(len(column) != len(starts) for column in columns.values()):
            raise DataError("Cannot read the rows from here on.", Place(self._label, block.first_line))

        def text(row: int) -> str:
            start = int(starts[row])
            return shown(block.lines(start, mended.ends.get(start, start + 1)))

        return Chunk(columns, starts + block.first_line, block.faults + mended.faults, text, block.last), used

    def _mend(self, block: Block, totals: Sequence[int]) -> tuple[_Mended, int]:
        mended, done = _Mended(), 0
        for index in np.union1d(self._odd_lines(block), totals).astype(np.int64).tolist():
            if index < done:
                continue
            mended.pieces.append(block.lines(done, index))
            fields, done = self._record(block, index)
            if done > block.line_count:
                return mended, index
            outcome = "a row of totals" if index in totals else self._judge(fields, block.lines(index, done))
            if isinstance(outcome, bytes):
                mended.pieces.append(outcome)
                mended.ends[index] = done
            elif outcome:
                mended.faults.append(
                    Fault(block.first_line + index, outcome, shown(block.lines(index, done)))
                )
            mended.dropped += range(index + isinstance(outcome, bytes), done)
        mended.pieces.append(block.lines(done, block.line_count))
        return mended, block.line_count

    def _odd_lines(self, block: Block) -> Longs:
        lines = bare = _as_lines(block)
        if b'"' in block.data:
            bare = pc.replace_substring_regex(lines, f'(^|{self._mark})"(?:[^"]|"")*"', r"\1")
        odd = np.asarray(pc.count_substring(bare, self.separator)) != len(self._dialect.names) - 1
        odd |= flags(pc.match_substring_regex(bare, r'"|\r[^\n]|^\x{feff}|^#'))
        return np.flatnonzero(odd | self._blank(lines) | self._like_header(lines))

    def _blank(self, lines: pa.Array) -> Mask:
        return flags(pc.match_substring_regex(lines, rf'^[{self._mark}\s"\x00\x1a\x{{a0}}]*$'))

    def _like_header(self, lines: pa.Array) -> Mask:
        if not self._header_word:
            return np.full(len(lines), False)
        return flags(pc.match_substring_regex(lines, rf"(?i)^[^a-z]*{self._header_word}\b"))

    def _record(self, block: Block, index: int) -> tuple[list[str] | None, int]:
        """The fields of the row that begins on a line, and the line after it."""
        fields = split_record(shown(block.lines(index, index + 1)), self.separator)
        if fields is not None:
            return fields, index + 1
        for end in range(index + 2, index + self._lines_in_row + 1):
            if end > block.line_count:
                return None, index + 1 if block.last else end
            if block.bounds[end] - block.bounds[index] > MAX_LINE_BYTES:
                break
            if b'"' in block.lines(end - 1, end):
                text = shown(block.lines(index, end))
                if split_record(text, self.separator) is not None:
                    fields = split_record(text, self.separator, strict=True)
                    return (fields, end) if fields and self._has_width(fields) else (None, index + 1)
        return None, index + 1

    def _has_values(self, fields: list[str]) -> bool:
        """An id may start with "#" too."""
        return self._has_width(fields) and any(
            fields[at].strip()[:1].isdigit() for at in self._dialect.value_fields if at < len(fields)
        )

    def _has_width(self, fields: list[str]) -> bool:
        width = len(self._dialect.names)
        return len(fields) >= self._dialect.least_fields and not "".join(fields[width:]).strip()

    def _judge(self, fields: list[str] | None, raw: bytes) -> bytes | str:
        """The row written plainly, or else why it is faulty; an empty cause for a line that is no row."""
        if self._dialect.has_comments and raw.startswith(b"#") and not self._has_values(fields or []):
            return ""
        if fields is None:
            return "a quote is not closed"
        if not "".join(fields).strip(' \t\r\n"\0\x1a\u00a0'):
            return "" if len(self._dialect.names) > 1 or b'"' not in raw else b'""\n'
        if (
            self._header
            and [clean_name(cell).casefold() for cell in fields[: len(self._header)]] == self._header
        ):
            return ""
        width = len(self._dialect.names)
        if not self._has_width(fields):
            comment = raw.startswith(b"#") and len(fields) == 1
            return "" if comment else f"expected {width} field{'s' * (width > 1)} but found {len(fields)}"
        quoted = ['"' + cell.replace('"', '""') + '"' for cell in fields[:width]]
        return self.separator.join(quoted + [""] * (width - len(fields))).encode() + b"\n"


def _first_lines(file: TextFile, header_row: int | None) -> list[str]:
    def read() -> Iterator[str]:
        with contextlib.closing(file.blocks(SAMPLE_BYTES, max(0, (header_row or 0) - 1))) as blocks:
            for block in islice(blocks, 8):
                yield from block.data.decode().split("\n")[:-1]

    return list(islice(read(), SNIFFED_LINES))


def _as_lines(block: Block) -> pa.Array:
    offsets = pa.py_buffer(block.bounds.astype(np.int32))
    return pa.StringArray.from_buffers(block.line_count, offsets, pa.py_buffer(block.data))


def _scanned(data: bytes, cells: Longs, kind: pa.DataType) -> pa.Array:
    if kind == TEXT:
        offsets, letters, doubtful = csv_scanner.gather(data, cells)
        text = pa.StringArray.from_buffers(
            len(cells), pa.py_buffer(offsets), pa.py_buffer(letters[: offsets[-1]])
        )
        return _tidy(text) if doubtful else text
    if kind in (TIMESTAMP, WALL_TIME):
        return column(cells, kind)
    # Released state knows a table by a checksum of its bytes, so a NULL must be as Arrow leaves it.
    empty = cells == csv_scanner.EMPTY
    cells[empty] = 0
    return column(cells.view(np.float64), DOUBLE, ~empty) if kind == DOUBLE else column(cells, BIGINT, ~empty)


def _tidy(text: pa.Array) -> pa.Array:
    """Text without its padding, and NULL where it is empty."""
    if text.type != TEXT or not len(text):
        return text
    bounds, data = text_buffers(text)
    first, last = data.take(bounds[:-1], mode="clip"), data.take(bounds[1:] - 1, mode="clip")
    if min(first.min(), last.min()) <= ord(" ") or (first == 0xC2).any() or (last == 0xA0).any():
        text = pc.utf8_trim(text, _PADDING)
    elif np.diff(bounds).min() and not (((first | 0x20) == ord("n")) | (first == ord("\\"))).any():
        return text
    return only(text, ~flags(pc.is_in(text, pa.array(_NULL_TEXTS))))
