"""Finds the separator and the header among the first lines of a delimited file."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise, takewhile

from gridcep.formats.options import ReadOptions
from gridcep.formats.values.conversion import MISSING_MARKS, find_name, unique_names
from gridcep.formats.values.times import ZONES

SNIFFED_LINES = 200
MAX_COLUMNS = 10_000
_MOST_UNIT_ROWS = 3

# In order of preference: a comma is the likeliest to turn up inside a value.
_SEPARATORS = "\t;|,"
_VALUE = re.compile(
    rf"(?i)[-+(\u2212]?[.,]?\d[-+\d\s.,:/'_tze)]*(?:[ap]m ?)?(?:{ZONES})?"
    r"|(?:\d\d?[- ][a-z]{3,9}[- ]|[a-z]{3,9} \d\d?,? )\d\d.*|true|false"
)
_TIME_WORD = r"(?i)^ts$|time|date|datum|zeit"
DATE_LIKE = r"\d{1,4}[-/.]\d\d?[-/.]\d"


@dataclass(frozen=True)
class Dialect:
    separator: str
    # One for each field; empty for an empty file.
    names: tuple[str, ...] = ()
    # The header's cells as written; none if there is no header.
    header: tuple[str, ...] = ()
    # Lines before the first row of data.
    skip_lines: int = 0
    # A row may stop after this many fields: the rest are empty.
    least_fields: int = 0
    # The positions of the fields that hold numbers or times.
    value_fields: frozenset[int] = frozenset()
    # The fields that are columns.
    named_fields: int = 0
    # One of REWRITES, which each line goes through first.
    rewrite: str = ""
    # Whether lines that start with "#" are remarks.
    has_comments: bool = False
    # The line of the header, and the lines under it that give units. They are among `skip_lines`.
    header_line: int = 0
    unit_lines: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class _Row:
    first_line: int
    end_line: int
    cells: list[str]


def split_record(text: str, separator: str, strict: bool = False) -> list[str] | None:
    """The fields, or None if a quote is left open. `strict` also refuses text after a closing quote."""
    if '"' not in text:
        return text.split(separator)
    opening = re.compile('"' if separator == " " else ' *"')
    quoted = re.compile(r'((?:[^"]++|"")*+)"')
    fields, position = [], 0
    while position <= len(text):
        inside = ""
        if opened := opening.match(text, position):
            if not (closed := quoted.match(text, opened.end())):
                return None
            inside, position = closed[1].replace('""', '"'), closed.end()
        end = text.find(separator, position)
        end = len(text) if end < 0 else end
        if strict and opened and text[position:end].strip():
            return None
        fields.append(inside + text[position:end])
        position = end + 1
    return fields


def clean_name(cell: str) -> str:
    return " ".join(cell.replace("\ufeff", "").split())


def _unquoted(row: re.Match[str]) -> str:
    return row[1].replace('""', '"')


REWRITES: Mapping[str, Callable[[str], str]] = {
    # A spreadsheet that has read each row into one cell saves it as one quoted field.
    "quoted rows": partial(re.compile(r'(?m)^"((?:[^"\n]++|"")*+)"[,;]*(?=\r?$)').sub, _unquoted),
    # Columns that are lined up with spaces. In the first, a single space is part of a value.
    "wide gaps": lambda text: re.sub(r"  +", "\t", re.sub(r"(?m)^ +| +(?=\r?$)", "", text)),
    "gaps": lambda text: re.sub(r" +", "\t", re.sub(r"(?m)^ +| +(?=\r?$)", "", text)),
}


def sniff(lines: Sequence[str], options: ReadOptions) -> Dialect:
    """With a `header_row`, the lines are those from it on."""
    lines = [line.rstrip("\r") for line in lines[:SNIFFED_LINES]]
    best = _sniff(lines, options)
    is_quoted_whole = all(
        line.startswith('"') and len(split_record(line, best.separator) or "") == 1 for line in lines[-2:]
    )
    if (
        best.named_fields == 1
        or is_quoted_whole
        or (options.separator == " " and "  " in "".join(lines[-3:]))
    ):
        for name, rewrite in REWRITES.items():
            is_aligned = name != "quoted rows"
            if (is_aligned and options.separator not in (None, " ")) or (
                not is_aligned and options.separator == " "
            ):
                continue
            if (changed := list(map(rewrite, lines))) == lines or (is_aligned and "  " not in "".join(lines)):
                continue
            other = _sniff(changed, replace(options, separator="\t") if is_aligned else options)
            if _is_regular(changed, other, options):
                best = replace(other, rewrite=name)
                break
    above = max(0, (options.header_row or 0) - 1)
    return replace(
        best,
        skip_lines=best.skip_lines + above,
        header_line=best.header_line and best.header_line + above,
        unit_lines=tuple((line + above, text) for line, text in best.unit_lines),
    )


def _is_regular(lines: Sequence[str], dialect: Dialect, options: ReadOptions) -> bool:
    """Whether nearly all rows have several fields, and as many as there are names."""
    rows, width = _rows(lines[dialect.skip_lines :], dialect.separator), len(dialect.names)
    has_names = bool(dialect.header or options.columns) or len(dialect.value_fields) > 1
    fitting = sum(len(row.cells) == width for row in rows)
    is_whole = (
        len(dialect.header) in (0, width) and dialect.named_fields > 1 and dialect.skip_lines < len(lines)
    )
    return bool(has_names and is_whole and dialect.value_fields) and 10 * fitting >= 9 * len(rows)


def _sniff(lines: list[str], options: ReadOptions) -> Dialect:
    lines, separators = list(lines), options.separator

    def table(separator: str) -> _Table:
        return _Table(lines, separator, options.columns or (), options.header_row)

    if lines and (stated := re.fullmatch(r'(?i)"?sep=([ -~\t])"?[,;\t]*', lines[0])) and stated[1] != '"':
        separators, lines[0] = separators or stated[1], ""
    whole = "".join(lines)
    candidates = separators or [mark for mark in _SEPARATORS if mark in whole or mark == ","]
    best = max(map(table, candidates), key=lambda tried: tried.score)
    if not separators and best.dialect.names and not best.dialect.header:
        # One column of numbers with decimal commas is not two columns without a header.
        lone = table(";")
        best = lone if lone.is_lone_column() else best
    if not separators and len(best.dialect.names) == 1 and _is_spaced(lines):
        best = table(" ")
    return best.dialect


def _is_spaced(lines: Sequence[str]) -> bool:
    """Whether single spaces cut the lines into one number of fields, with a time and a number among them."""
    rows = [line.split(" ") for line in lines if line and not line.startswith("#")]
    widths = Counter(map(len, rows))
    if len(rows) < 2 or len(rows[0]) < 2 or 10 * widths[len(rows[0])] < 9 * len(rows):
        return False
    times = [cell for cell in rows[-1] if re.match(rf"{DATE_LIKE}|\d{{10}}", cell)]
    numbers = [cell for cell in rows[-1] if re.fullmatch(r"-?\d+(\.\d+)?", cell) and cell not in times]
    return all(map(all, rows)) and bool(times and numbers)


def _rows(lines: Sequence[str], separator: str) -> list[_Row]:
    rows, index = [], 0
    while index < len(lines):
        end, cells = index + 1, split_record(lines[index], separator)
        while cells is None and end < min(index + 20, len(lines)):
            end += 1
            if '"' in lines[end - 1]:
                cells = split_record("\n".join(lines[index:end]), separator, strict=True)
        if cells is None:
            end = index + 1
        elif any(cells := list(map(str.strip, cells))):
            rows.append(_Row(index, end, cells))
        index = end
    return rows


@lru_cache(maxsize=4096)
def _is_value(cell: str) -> bool:
    return len(cell) < 60 and _VALUE.fullmatch(cell) is not None


@lru_cache(maxsize=4096)
def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_MARKS and not _is_value(cell)


def _filled(cells: Sequence[str]) -> int:
    """The number of cells up to the last that holds something."""
    count = len(cells)
    while count and not cells[count - 1]:
        count -= 1
    return count


def _sums_up(first: list[str], second: list[str], third: list[str]) -> bool:
    """Whether the first row's interval begins with the next two, which follow one another, and holds both."""
    dated = [cells for cells in zip(first, second, third, strict=False) if re.match(DATE_LIKE, cells[0])]
    return any(
        start[0] == start[1] != start[2] == end[1] != end[0] and first[0] in (second[0], "")
        for start, end in pairwise(dated)
    )


class _Table:
    """The lines as one separator would cut them."""

    def __init__(
        self, lines: Sequence[str], separator: str, given: Sequence[str], header_row: int | None
    ) -> None:
        rows = _rows(lines, separator)
        self._lines, self._rows, self._given = lines, rows, given
        self.dialect, self.score = Dialect(separator), 0.0
        if not rows:
            return
        self._width = self._usual_width()
        body = [row for row in rows if len(row.cells) == self._width]
        self._values = self._value_fields(body)
        self._is_stated = header_row is not None
        if header_row is None:
            header = self._find_header() or self._header_above(body)
        else:
            header = self._cut_anew(rows[0]) or rows[0] if header_row else None
        if header and _filled(header.cells) > self._width:
            self._width = len(header.cells)
        self.dialect = replace(self._dialect(header, body), separator=separator)
        if self._width > 1:
            self.score = 1 + len(body) / len(rows) + 0.5 * bool(header) + 0.1 * bool(self._values)
            # A table begins near the top: a separator seen only in a few later lines is part of their text.
            if not header and len(body) * 2 < len(rows):
                self.score = -1

    def is_lone_column(self) -> bool:
        first, *rest = self._rows
        alone = self._width == 1 and len(self.dialect.header) == 1 and "," not in first.cells[0]
        return alone and all(re.fullmatch(r"-?[\d.]+(,\d+)?|\D*", row.cells[0]) for row in rest)

    def _usual_width(self) -> int:
        rows = [(len(row.cells), any(map(_is_value, row.cells))) for row in self._rows]
        widths = Counter(width for width, _ in rows)
        lone = widths.pop(1, 0)
        headed = any(width == below > 1 and not valued for (width, valued), (below, _) in pairwise(rows))
        if not widths or (lone > widths.total() + 1 and not headed and rows[-1][0] == 1):
            return rows[0][0]

        def weight(width: int) -> tuple[int, bool, int]:
            # Where there are few rows, a row of names outweighs notes above it and faulty rows below.
            named = (width, False) in rows
            return widths[width] * min(width, 6) * (1 + named), (width, True) in rows, width

        return max(widths, key=weight)

    def _value_fields(self, body: list[_Row]) -> frozenset[int]:
        recent = body[len(body) // 2 :][-12:]
        return frozenset(
            position
            for position, cells in enumerate(zip(*(row.cells for row in recent), strict=True))
            if (values := sum(map(_is_value, cells)))
            and (2 * values >= len(cells) or values >= sum(map(_is_word, cells)))
        )

    def _fits(self, row: _Row) -> bool:
        return _filled(row.cells) <= self._width <= len(row.cells) + 1

    def _is_data(self, row: _Row) -> bool:
        cells = [row.cells[position] for position in self._values if position < len(row.cells)]
        return self._fits(row) and any(map(_is_value, cells)) and not any(map(_is_word, cells))

    def _names_columns(self, row: _Row, following: _Row | None) -> bool:
        """Whether the row has words where the rows below have values."""
        if not self._fits(row) or (len(row.cells) < self._width and following and following.cells[-1]):
            return False
        cells = {position: row.cells[position] for position in self._values if position < len(row.cells)}
        if not any(map(_is_value, cells.values())):
            return not self._values or any(map(_is_word, cells.values()))
        # Names may be numbers too, as in "date,1,2,3".
        below = following.cells if following else []
        dated = [
            position for position in cells if position < len(below) and re.match(DATE_LIKE, below[position])
        ]
        return row is self._rows[0] and any(re.fullmatch(r"[^\W\d]\D*", cells[at]) for at in dated)

    def _find_header(self) -> _Row | None:
        candidates, data_rows = [], 0
        for row, following in zip(self._rows, [*self._rows[1:], None], strict=True):
            if self._names_columns(row, following):
                candidates.append(row)
            elif self._is_data(row) and not re.match(r"#\D", row.cells[0]):
                # Above the header, a note such as "Year;2024" can pass for data.
                data_rows += sum(map(bool, row.cells)) > 2 or bool(
                    candidates and self._is_full(candidates[-1])
                )
                if data_rows:
                    break
        if candidates:
            return self._best_header(candidates)
        first, *rest = self._rows
        named = len(first.cells) > 1 and all(map(_is_word, first.cells))
        return first if named and rest and rest[0].first_line == first.end_line else None

    def _header_above(self, body: list[_Row]) -> _Row | None:
        """The line above the data, if it has another separator, or names fields that rows leave out."""
        first = next(filter(self._is_data, body), None)
        above = next((row for row in self._rows if first and row.end_line == first.first_line), None)
        if above is None or self._width < 2:
            return None
        if len(above.cells) > self._width and all(map(_is_word, above.cells)):
            return above
        return self._cut_anew(above)

    def _cut_anew(self, row: _Row) -> _Row | None:
        if len(row.cells) == 1 and self._width > 1:
            for separator in (*_SEPARATORS, None):
                cells = [cell.strip(' "') for cell in row.cells[0].lstrip("# ").split(separator)]
                # Between spaces, the words of a title could pass for names.
                if (
                    len(cells) == self._width
                    and all(map(_is_word, cells))
                    and (separator or self._width > 2 or self._is_stated)
                ):
                    return replace(row, cells=cells)
        return None

    def _unit_rows(self, header: _Row) -> list[_Row]:
        """Rows under the header that have words, and no value, where the data has numbers; or its totals."""

        def gives_units(row: _Row) -> bool:
            cells = [row.cells[position] for position in self._values if position < len(row.cells)]
            # A dash is the unit of a plain number, in a row that names nothing.
            has_units = any(map(_is_word, cells)) or set(row.cells) <= {"", "-"}
            has_values = any(cell[:1].isdigit() or _is_value(cell) for cell in cells)
            return len(cells) > 1 and has_units and not has_values and row.cells != header.cells

        below = [row for row in self._rows if row.first_line > header.first_line]
        units = list(takewhile(gives_units, below[:_MOST_UNIT_ROWS]))
        if not units and len(below) > 2 and _sums_up(*(row.cells for row in below[:3])):
            return below[:1]
        return [row for row in units if not row.cells[0].startswith("#")]

    def _is_full(self, row: _Row) -> bool:
        return sum(map(bool, row.cells)) * 2 > self._width

    def _best_header(self, candidates: list[_Row]) -> _Row | None:
        if not self._values:
            # Rows of text all look like names: the header is the first that is no title.
            header = next((row for row in candidates if self._is_full(row)), candidates[0])
            return header if not self._given or self._given_in(header) else None
        plain = [row for row in candidates if not row.cells[0].startswith("#")]
        # Annotations above the header start with "#", and so may a header itself.
        if plain and plain[0] is not candidates[0] and len(set(plain[0].cells)) == len(plain[0].cells):
            candidates = plain if any(re.search(_TIME_WORD, cell) for cell in plain[0].cells) else candidates
        gaps = [
            below.first_line for above, below in pairwise(candidates) if above.end_line < below.first_line
        ]

        def merit(row: _Row) -> tuple[int, int, bool, int]:
            # The first column is often unnamed, and notes are often set off by a blank line.
            names = len(set(filter(None, row.cells))) + (not row.cells[0] and self._is_full(row))
            names_time = any(re.search(_TIME_WORD, cell) for cell in row.cells)
            return self._given_in(row), names, names_time, sum(gap <= row.first_line for gap in gaps)

        header = max(candidates, key=merit)
        earlier = [row for row in self._rows if row.first_line < header.first_line and self._is_data(row)]
        return header if self._is_full(header) or not earlier else None

    def _given_in(self, row: _Row) -> int:
        return sum(find_name(name, row.cells) is not None for name in self._given)

    def _dialect(self, header: _Row | None, body: list[_Row]) -> Dialect:
        written = [clean_name(cell) for cell in header.cells[: self._width]] if header else []
        if written:
            written[0] = written[0].lstrip("#").strip() or written[0]
        names = [*self._given, *written[len(self._given) :]]
        width = max(self._width, len(self._given))
        rows = [row for row in body if not header or row.first_line > header.first_line]
        least = named = max(_filled(names), *(_filled(row.cells) for row in rows[:20]), 1)
        units = self._unit_rows(header) if header else []
        if header:
            skip = (units or [header])[-1].end_line
            below = [row for row in self._rows if row.first_line >= skip]
            widths = Counter(len(row.cells) for row in below if any(map(_is_value, row.cells)))
            # One short row was cut off. Many, all as short, leave out their empty last fields.
            # Fewer will do if what they leave out is only text, such as a note.
            many, values = max(3, len(below) / 5), max(self._values, default=0)
            usual = [w for w, n in widths.items() if n == len(below) or n >= many or (n > 1 and w > values)]
            least = min([least, *(width for width in usual if width > 1)])
        elif self._is_stated:
            skip = 0
        else:
            skip = next((row.first_line for row in self._rows if any(map(_is_value, row.cells))), 0)
            skip = skip if self._values else 0
        names += [""] * (width - len(names))
        cells = tuple(header.cells[: _filled(header.cells)]) if header else ()
        has_comments = (
            bool(cells)
            and not cells[0].startswith("#")
            and any(line.startswith("#") for line in self._lines[:skip])
        )
        return Dialect(
            "",
            tuple(unique_names(names)),
            cells,
            skip,
            least,
            self._values,
            named,
            has_comments=has_comments,
            header_line=header.first_line + 1 if header else 0,
            unit_lines=tuple((row.first_line + 1, self._lines[row.first_line]) for row in units),
        )
