"""JSON Lines, a JSON array of objects, and objects that simply follow one another."""

import contextlib
import re
from collections.abc import Generator, Iterator, Sequence
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa

from gridcep.formats.chunks import SAMPLE_BYTES, Chunk, Fault, Format, Wanted
from gridcep.formats.lines import MAX_LINE_BYTES, Block, TextFile, as_utf8, shown
from gridcep.formats.values.arrays import MAX_DEPTH, MIXED, Longs, from_python
from gridcep.model.errors import DataError, Place

MAX_KEYS = 2_000

# The keys under which web services return their rows.
_WRAPPER = rb'(?i)"(?:data|events|items|readings|records|results|rows|values?)"\s*:\s*(?=\[\s*\{)'


def is_json(start: bytes) -> bool:
    lines = [line for line in start.lstrip().split(b"\n", 20) if not line.startswith((b"//", b"#"))]
    if re.match(rb'\s*(\[\s*([{\[]|\]\s*$)|\{\s*["}])', b"\n".join(lines)):
        return True
    # The first lines may be the faulty ones.
    return 2 * sum(line.startswith(b'{"') for line in lines) >= max(1, sum(map(bool, lines)))


class JsonRecords(Format):
    has_fixed_columns = False

    def __init__(self, file: TextFile) -> None:
        super().__init__()
        self._file, self.notes = file, file.notes
        start = file.start.lstrip()
        self._array_start, self._wrappers = _wrapped_array(file.start)
        if remarks := re.match(rb"(?:\s*(?://|#).*\n)+\s*(?=\[)", file.start):
            self._array_start = remarks.end()
        self._in_array = start.startswith(b"[") or self._array_start > 0
        self._by_line = not self._in_array and not re.match(rb'\{[ \t\r]*\n|\{.*,[ \t\r]*\n\s*"', start)
        self.facts = {"format": "JSON Lines" if self._by_line else "JSON"}
        self._name_of: dict[str, str] = {}
        # The shape of the last block, by which Arrow can read the next without Python.
        self._shape: pa.Schema | None = None

    def chunks(self, wanted: Wanted, size: int) -> Generator[Chunk, None, None]:
        self._shape = None
        # Until its shape is known a block is read as Python objects, which take many times its size.
        size = min(size, 1 << 20)
        pieces = self._line_blocks(size) if self._by_line else self._element_blocks(size)
        with contextlib.closing(pieces):
            for block, lines in pieces:
                yield self._read_alike(block, lines) or self._read_each(block, lines)

    def _line_blocks(self, size: int) -> Generator[tuple[Block, Longs], None, None]:
        with contextlib.closing(self._file.blocks(size)) as blocks:
            for block in blocks:
                yield block, np.arange(block.first_line, block.first_line + block.line_count)

    def _element_blocks(self, size: int) -> Generator[tuple[Block, Longs], None, None]:
        """Puts each element on a line of its own, and says on which line of the file it began."""
        with self._file.open() as stream:
            rest, line, depth = b"", 1 + stream.read(self._array_start).count(b"\n"), 0
            while piece := stream.read(size):
                data = rest + piece
                if self._wrappers:
                    data = self._up_to_wrapper(data, depth, stream)
                last = not stream.peek(1)
                newlines = _newlines(data)
                spans, used, depth = _elements(data, newlines, depth, self._in_array)
                lines = np.searchsorted(newlines, [start for start, _ in spans]) + line
                rest, line = data[used:], line + int(np.searchsorted(newlines, used))
                if len(rest.strip()) > (0 if last else MAX_LINE_BYTES) or (last and depth):
                    line += rest[: len(rest) - len(rest.lstrip())].count(b"\n")
                    problem = (
                        "is cut short or damaged" if last else f"has no end within {MAX_LINE_BYTES:,} bytes"
                    )
                    raise DataError(
                        f"The JSON that begins here {problem}.", Place(self._file.stored.label, line)
                    )
                flat = data.replace(b"\n", b" ")
                text = b"".join([flat[start:end] + b"\n" for start, end in spans])
                yield Block(text, 0, len(spans), [], last), lines.astype(np.int64)

    def _up_to_wrapper(self, data: bytes, depth: int, stream: IO[bytes]) -> bytes:
        """If the array ends in `data`, drops the rest of the object around it, which must end the file."""
        marks, steps = _structure(data, _newlines(data))
        ends = marks[depth + steps.cumsum() == 0]
        if not len(ends):
            return data
        after = (data[ends[0] + 1 :] + stream.read(MAX_LINE_BYTES)).rstrip()
        if stream.read(1) or _object_end(b"{" * self._wrappers + after) != len(after) + self._wrappers - 1:
            raise DataError(
                "The object around the array of events is cut short, or more follows it.",
                Place(self._file.stored.label),
            )
        if self._wrappers > 1 and re.search(_WRAPPER, after):
            raise DataError("The file has a second array of events.", Place(self._file.stored.label))
        return data[: ends[0] + 1]

    def _read_alike(self, block: Block, lines: Longs) -> Chunk | None:
        if self._shape is None or len(block.data) < SAMPLE_BYTES // 2:
            return None
        from pyarrow import json

        if (np.frombuffer(block.data, np.uint8)[block.bounds[:-1]] != ord("{")).any():
            return None
        try:
            table = json.read_json(
                pa.BufferReader(block.data),
                json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
                json.ParseOptions(explicit_schema=self._shape, unexpected_field_behavior="error"),
            )
            table.validate(full=True)
        except pa.ArrowException:
            return None
        if table.num_rows != block.line_count:
            return None
        columns = {self._name(key): table.column(key).combine_chunks() for key in table.column_names}
        return Chunk(columns, lines, block.faults, lambda row: shown(block.lines(row, row + 1)), block.last)

    def _read_each(self, block: Block, lines: Longs) -> Chunk:
        texts = block.data.split(b"\n")[:-1]
        records, kept, faults = [], [], list(block.faults)
        for index, text in enumerate(texts):
            record = self._decode(text)
            if isinstance(record, dict):
                records.append(record)
                kept.append(index)
            elif record:
                faults.append(Fault(int(lines[index]), record, shown(text)))
        columns = dict(self._columns(records))
        return Chunk(columns, lines[kept], faults, lambda row: shown(texts[kept[row]]), block.last)

    def _decode(self, text: bytes) -> dict[str, Any] | str:
        """The object, or else why there is none; an empty cause for a line that is no row."""
        if len(text) > 2 * MAX_DEPTH and text.count(b"{") + text.count(b"[") > MAX_DEPTH:
            steps = _structure(text, np.zeros(0, np.int64))[1]
            if steps.cumsum().max(initial=0) > MAX_DEPTH:
                return f"the JSON is nested more than {MAX_DEPTH} deep"
        try:
            record = msgspec.json.decode(text)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            import json

            text = text.strip(b" \t\r\x1e\0").removeprefix(b"\xef\xbb\xbf")
            if not text or text.startswith((b"//", b"#")):
                return ""
            try:
                # Unlike msgspec, this takes the NaN and Infinity that Python programs write.
                mended = as_utf8(text, self._file.encoding) or text
                if mended != text:
                    self._file.note_guess()
                record = json.loads(mended.removesuffix(b",").decode())
            except UnicodeDecodeError:
                return "the line has bytes that are not UTF-8; see --encoding"
            except (ValueError, RecursionError) as error:
                return f"bad JSON: {getattr(error, 'msg', error)} (character {getattr(error, 'pos', 0) + 1})"
        return record if isinstance(record, dict) else "an event must be a JSON object"

    def _columns(self, records: Sequence[dict[str, Any]]) -> Iterator[tuple[str, pa.Array]]:
        spellings: dict[str, list[str]] = {}
        for key in dict.fromkeys(key for record in records for key in record):
            spellings.setdefault(self._name(key), []).append(key)
        shape = {}
        for name, keys in spellings.items():
            if len(keys) == 1:
                column = from_python([record.get(keys[0]) for record in records])
                shape[keys[0]] = column.type
            else:
                column = from_python(
                    [next((each[key] for key in keys if key in each), None) for each in records]
                )
            yield name, column
        plain = len(shape) == len(spellings) and not any(str(MIXED) in str(kind) for kind in shape.values())
        self._shape = pa.schema(shape.items()) if plain and shape and "".join(shape).isprintable() else None

    def _name(self, key: str) -> str:
        """Keys that differ only in case are one column."""
        name = key.encode(errors="replace").decode().strip().lstrip("$") or "unnamed"
        if name.casefold() not in self._name_of:
            if len(self.names) >= MAX_KEYS:
                raise DataError(
                    f"The objects have more than {MAX_KEYS:,} keys.", Place(self._file.stored.label)
                )
            self._name_of[name.casefold()] = name
            self.names.append(name)
        return self._name_of[name.casefold()]


def _wrapped_array(start: bytes) -> tuple[int, int]:
    """In a file such as {"data": [{...}]}: where the array begins, and inside how many objects."""
    if not start.lstrip().startswith(b"{") or not (keys := list(re.finditer(_WRAPPER, start))):
        return 0, 0
    if (end := _object_end(start)) is not None and start[end + 1 :].strip():
        return 0, 0
    marks, steps = _structure(start, _newlines(start))
    arrays = (steps * (np.frombuffer(start, np.uint8)[marks] & 0x20 == 0)).cumsum()
    outermost = (steps > 0) & (arrays == 1)
    depths = dict(zip(marks[outermost].tolist(), steps.cumsum()[outermost].tolist(), strict=True))
    found = [(depths[key.end()] - 1, key.end()) for key in keys if key.end() in depths]
    wrappers, position = min(found, default=(0, 0))
    # Of two such arrays deeper down, as under "import" and "export", neither is all of the rows.
    if wrappers > 1 and sum(depth == wrappers for depth, _ in found) > 1:
        return 0, 0
    return position, wrappers


def _object_end(data: bytes) -> int | None:
    marks, steps = _structure(data, _newlines(data))
    return next(map(int, marks[(steps < 0) & (steps.cumsum() == 0)]), None)


def _newlines(data: bytes) -> Longs:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))


def _structure(data: bytes, newlines: Longs) -> tuple[Longs, Longs]:
    """The brackets and commas outside strings: where they are, and how each changes the depth."""
    codes = np.frombuffer(data.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    folded = codes | 0x20
    marks = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (codes == ord(",")))
    # No string spans lines, so a stray quote spoils only its own.
    line_starts = np.concatenate(([0], newlines))[np.searchsorted(newlines, marks)]
    marks = marks[(np.searchsorted(quotes, marks) - np.searchsorted(quotes, line_starts)) % 2 == 0]
    return marks, (folded[marks] == ord("{")).astype(np.int64) - (folded[marks] == ord("}"))


def _elements(
    data: bytes, newlines: Longs, depth: int, in_array: bool
) -> tuple[list[tuple[int, int]], int, int]:
    """The spans of the whole elements, how many bytes they take up, and the depth after those."""
    marks, steps = _structure(data, newlines)
    depths = depth + steps.cumsum()
    if in_array:
        cuts = ((depths == 1) & (steps >= 0)) | ((depths == 0) & (steps < 0))
    else:
        cuts = (depths == 0) & (steps <= 0)
    spans, start = [], 0
    for mark, step in zip(marks[cuts].tolist(), steps[cuts].tolist(), strict=True):
        end = mark + (step < 0 and not in_array)
        if element := data[start:end].lstrip():
            spans.append((end - len(element), end))
        start = mark + 1
    return spans, start, int(depths[cuts][-1]) if cuts.any() else depth
