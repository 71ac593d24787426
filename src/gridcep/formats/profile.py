"""Counts the kinds of values in a column, and decides its type from the counts alone."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import flags, present, text_buffers
from gridcep.formats import shapes
from gridcep.formats.values import numbers, times
from gridcep.formats.values.arrays import MIXED, WALL_TIME, Longs, Mask, matches, try_cast
from gridcep.formats.values.conversion import GUARD, MISSING_MARKS, without_marks
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP

_KEPT_VALUES = 200


class _Label(Enum):
    # Enum's own is written in Python, and counting is most of the work for a small file.
    __hash__ = object.__hash__


class Kind(_Label):
    WHOLE = auto()
    # Numbers only if others in the column have fractions: 007, 1e5, or more digits than BIGINT holds.
    DIGITS = auto()
    # 0x1F, 3fa9, M12
    CODE = auto()
    # Each of these shows which the decimal mark is: 1.5, 1,5, then 1,234,567 and 1.234.567.
    POINT = auto()
    COMMA = auto()
    POINT_WHOLE = auto()
    COMMA_WHOLE = auto()
    # These do not: 1.234 and 1,234; then 1e-5 and inf.
    POINT_AND_THREE = auto()
    COMMA_AND_THREE = auto()
    FRACTION = auto()
    BOOLEAN = auto()
    DATE = auto()
    TIME = auto()
    CLOCK = auto()
    INTERVAL = auto()
    ROW = auto()
    ARRAY = auto()
    TEXT = auto()


class Sign(_Label):
    """What some values show, beside their kind."""

    DAY_FIRST = auto()
    MONTH_FIRST = auto()
    EITHER_FIRST = auto()
    DOTTED_DATE = auto()
    # A number or boolean that the file itself calls one.
    UNQUOTED = auto()
    # "none": a missing number, but also a common state.
    WORD_FOR_NOTHING = auto()
    # A number or a time only once something is taken off: $9.50, ="0123", or the end of an interval.
    DRESSED = auto()
    GUARDED = auto()


_KIND_OF_TYPE = {
    BIGINT: Kind.WHOLE,
    DOUBLE: Kind.FRACTION,
    BOOLEAN: Kind.BOOLEAN,
    DATE: Kind.DATE,
    TIMESTAMP: Kind.TIME,
    WALL_TIME: Kind.TIME,
    INTERVAL: Kind.INTERVAL,
}
_KIND_OF_SHAPE = (Kind.WHOLE, Kind.POINT, Kind.POINT_AND_THREE, Kind.CODE, Kind.TEXT)
_RESERVED = frozenset(word.encode() for word in (*MISSING_MARKS, "true", "false", "inf", "infinity"))
_MONTH = r"[A-Za-z]{3,9}\.?[- ]\d{4}|\d\d?[-/.]\d{4}"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d)"
# The first that fits decides.
_PATTERNS = (
    (Kind.BOOLEAN, r"(?i)true|false"),
    (Kind.TEXT, rf"[^\d.,+-][^\d]{{8,}}|{_OCTET}(?:\.{_OCTET}){{3}}"),
    (Kind.DIGITS, r"[+-]?(?:0\d+|\d{20,}|9[3-9]\d{17}|92[3-9]\d{16}|922[4-9]\d{15})|\d+[eE]\d+"),
    (Kind.WHOLE, r"[+-]?\d+"),
    (Kind.POINT_AND_THREE, r"[+-]?[1-9]\d{0,2}\.\d{3}"),
    (Kind.COMMA_AND_THREE, r"[+-]?[1-9]\d{0,2},\d{3}"),
    (Kind.FRACTION, r"[+-]?(?:\d+[eE][+-]?\d+|(?i:inf|infinity))"),
    (Kind.POINT_WHOLE, r"[+-]?[1-9]\d{0,2}(?:,\d{3})+"),
    (Kind.COMMA_WHOLE, r"[+-]?[1-9]\d{0,2}(?:\.\d{3})+"),
    (Kind.WHOLE, numbers.whole_pattern(".")),
    (Kind.POINT, numbers.number_pattern(".")),
    (Kind.COMMA, numbers.number_pattern(",")),
    (Kind.CODE, r"(?i)0x[\da-f]+|[a-f]*\d[\da-f]*|[a-z]+[-_]?\d+"),
    (Kind.CLOCK, times.CLOCK),
)


class Profile:
    def __init__(self) -> None:
        self.kinds: Counter[Kind] = Counter()
        self.signs: Counter[Sign] = Counter()
        # The first value of each kind or sign, and its line.
        self.examples: dict[Kind | Sign, tuple[str, int]] = {}
        self.fields: dict[str, Profile] = {}
        self.items: Profile | None = None
        # The column's first values, and the line of the very first.
        self.leading = pa.nulls(0)
        self.first_line = 0
        # Whether Arrow's own parser reads all the times: TIMESTAMP, or WALL_TIME if they have no zone.
        self.iso_type: pa.DataType | None = None

    def add(self, values: pa.Array, lines: Longs) -> None:
        kind = values.type
        if kind in (BIGINT, DOUBLE, BOOLEAN, MIXED):
            self.signs[Sign.UNQUOTED] += 1
        if kind == TEXT and (self._add_plain(values, lines) or self._add_iso(values, lines)):
            return
        if kind in (TEXT, MIXED):
            written, values = values, without_marks(values)
            if guarded := pc.starts_with(written, GUARD).true_count:
                self.signs.update({Sign.GUARDED: guarded, Sign.DRESSED: guarded})
            if values.null_count == len(values) and matches(written, "(?i)none|nil|missing").any():
                self.signs[Sign.WORD_FOR_NOTHING] += 1
        if values.null_count:
            values, lines = values.drop_null(), lines[present(values)]
        if not len(values):
            return
        self._keep_leading(values, lines)
        if pa.types.is_struct(kind):
            self.kinds[Kind.ROW] += len(values)
            for name, column in zip(kind.names, values.flatten(), strict=True):
                self.fields.setdefault(name, Profile()).add(column, lines)
        elif pa.types.is_list(kind):
            self.kinds[Kind.ARRAY] += len(values)
            self.items = self.items or Profile()
            self.items.add(values.flatten(), lines[np.asarray(values.value_parent_indices())])
        elif kind in _KIND_OF_TYPE:
            self.kinds[_KIND_OF_TYPE[kind]] += len(values)
        elif not self._add_uniform(values, lines):
            self._add_each(values, lines)

    def count(self, *kinds: Kind) -> int:
        return sum([count for kind, count in self.kinds.items() if kind in kinds])

    def is_mostly(self, *kinds: Kind) -> bool:
        return 3 * self.count(*kinds) >= 2 * sum(self.kinds.values()) > 0

    @property
    def is_numeric(self) -> bool:
        return self.is_mostly(*_NUMBERS)

    def _keep_leading(self, values: pa.Array, lines: Longs) -> None:
        if not len(self.leading):
            # A copy, or it would keep its whole block alive.
            self.leading = pa.concat_arrays([values.slice(0, _KEPT_VALUES)])
            self.first_line = int(lines[0])

    def _add_plain(self, text: pa.Array, lines: Longs) -> bool:
        if text.null_count:
            text, lines = text.drop_null(), lines[present(text)]
        if not len(text) or (found := shapes.shapes_of(*text_buffers(text), _RESERVED)) is None:
            return False
        self._keep_leading(text, lines)
        for kind, count in zip(_KIND_OF_SHAPE, np.bincount(found).tolist(), strict=False):
            if count:
                self.kinds[kind] += count
            if count and kind == Kind.POINT_AND_THREE and kind not in self.examples:
                row = int(np.argmax(found == shapes.POINT_AND_THREE))
                self.examples[kind] = text[row].as_py(), int(lines[row])
        return True

    def _add_uniform(self, text: pa.Array, lines: Longs) -> bool:
        """Spares a clean column the patterns."""
        if numbers.plain_integers(text) is not None:
            self.kinds[Kind.WHOLE] += len(text)
        elif self.kinds[Kind.POINT] > self.kinds[Kind.DIGITS] and try_cast(text, DOUBLE) is not None:
            self.kinds[Kind.POINT] += len(text)
        else:
            return self._add_iso(text, lines)
        return True

    def _add_iso(self, text: pa.Array, lines: Longs) -> bool:
        if text.null_count or not len(text) or (iso := times.read_iso(text)) is None:
            return False
        self._keep_leading(text, lines)
        self.iso_type = WALL_TIME if iso.local[0] else TIMESTAMP
        timed = int(iso.timed.sum())
        self.kinds.update({k: n for k, n in ((Kind.TIME, timed), (Kind.DATE, len(text) - timed)) if n})
        return True

    def _add_each(self, text: pa.Array, lines: Longs) -> None:
        if len(text) > _KEPT_VALUES and (iso := times.peel_iso(text)[0]):
            self.iso_type = WALL_TIME if iso.local[iso.valid][0] else TIMESTAMP
            self.kinds[Kind.TIME] += int(iso.valid.sum())
            text, lines = text.filter(~iso.valid), lines[~iso.valid]
        coded = text.dictionary_encode()
        indices = np.asarray(coded.indices)
        weights = np.bincount(indices)
        for label, chosen in _classify(coded.dictionary):
            if len(chosen):
                counter: Counter = self.kinds if isinstance(label, Kind) else self.signs  # type: ignore[type-arg]
                counter[label] += int(weights[chosen].sum())
                # The dictionary lists values in the order in which they first appear.
                row = int(np.argmax(indices == chosen[0]))
                self.examples.setdefault(label, (text[row].as_py(), int(lines[row])))


_NUMBERS = (
    *(Kind.WHOLE, Kind.DIGITS, Kind.POINT, Kind.COMMA, Kind.POINT_WHOLE, Kind.COMMA_WHOLE),
    *(Kind.POINT_AND_THREE, Kind.COMMA_AND_THREE, Kind.FRACTION),
)
_MARKED = frozenset({Kind.POINT, Kind.POINT_WHOLE, Kind.COMMA, Kind.COMMA_WHOLE})


def _classify(distinct: pa.Array) -> Iterator[tuple[Kind | Sign, Longs]]:
    """Each kind and sign, with the positions of its values."""
    hopeful = flags(pc.match_substring_regex(distinct, r"(?i)\d|^(?:true|false|[+-]?inf(?:inity)?)$"))
    yield Kind.TEXT, np.flatnonzero(~hopeful)
    left, text = np.flatnonzero(hopeful), distinct.filter(hopeful)
    yield Sign.DRESSED, left[flags(pc.match_substring_regex(text, numbers.SYMBOL))]
    text = numbers.with_plain_signs(text)
    for kind, pattern in _PATTERNS:
        if not len(left):
            return
        if (fits := matches(text, pattern)).any():
            yield kind, left[fits]
            left, text = left[~fits], text.filter(~fits)
    dated = flags(pc.match_substring_regex(text, r"[-/. ].*[-/. ]|^\d{8}[T_]"))
    yield Kind.TEXT, left[~dated]
    if dated.any():
        for label, chosen in _classify_times(text.filter(dated)):
            yield label, left[dated][chosen]


def _classify_times(text: pa.Array) -> Iterator[tuple[Kind | Sign, Mask]]:
    starts = times.starts_of(text)
    yield Sign.DRESSED, flags(pc.not_equal(starts, text))
    written = times.WrittenTimes(times.spell_out(starts))
    day_first, month_first = written.moments("dmy"), written.moments("mdy")
    valid = day_first.valid | month_first.valid
    yield Kind.TEXT, ~valid
    yield Kind.TIME, valid & day_first.timed
    yield Kind.DATE, valid & ~day_first.timed
    yield Sign.DAY_FIRST, valid & ~month_first.valid
    yield Sign.MONTH_FIRST, valid & ~day_first.valid
    either = day_first.valid & month_first.valid & (day_first.micros != month_first.micros)
    yield Sign.DOTTED_DATE, either & written.dotted
    yield Sign.EITHER_FIRST, either & ~written.dotted


def decimal_of(profiles: Sequence[Profile]) -> str | None:
    numeric = [
        profile for profile in profiles if not _MARKED.isdisjoint(profile.kinds) and profile.is_numeric
    ]
    points = sum(profile.count(Kind.POINT, Kind.POINT_WHOLE) for profile in numeric)
    commas = sum(profile.count(Kind.COMMA, Kind.COMMA_WHOLE) for profile in numeric)
    return None if not (points or commas) else "." if points >= commas else ","


def date_order_of(profiles: Sequence[Profile]) -> str | None:
    signs = _total(each.signs for each in profiles if each.signs and each.is_mostly(Kind.DATE, Kind.TIME))
    if signs[Sign.MONTH_FIRST] > signs[Sign.DAY_FIRST]:
        return "mdy"
    return "dmy" if signs[Sign.DAY_FIRST] or signs[Sign.DOTTED_DATE] else None


def type_of(parts: Sequence[tuple[Profile, str]], quoted: bool, nested: bool = False) -> pa.DataType:
    """The type of a column, from its profile and decimal mark in each file.

    `quoted`: the files tell text from numbers themselves.
    """
    kinds: Counter[Kind] = _total(_settled(profile, decimal) for profile, decimal in parts)
    signs: Counter[Sign] = _total(profile.signs for profile, _ in parts)
    total = kinds.total()

    def most(count: int) -> bool:
        return 3 * count >= 2 * total

    if not total:
        return TEXT if signs[Sign.WORD_FOR_NOTHING] else NULL
    if most(kinds[Kind.ROW]):
        return _row_type([profile for profile, _ in parts])
    if most(kinds[Kind.ARRAY]):
        return pa.list_(type_of([(each.items, ".") for each, _ in parts if each.items], True, nested=True))
    if most(kinds[Kind.INTERVAL]):
        return INTERVAL
    if 3 * signs[Sign.DRESSED] > total:
        return TEXT
    if most(kinds[Kind.DATE] + kinds[Kind.TIME]) and not nested:
        return TIMESTAMP if kinds[Kind.TIME] else DATE
    if quoted and not signs[Sign.UNQUOTED]:
        return TEXT
    whole, fractions, digits = kinds[Kind.WHOLE], kinds[Kind.FRACTION], kinds[Kind.DIGITS]
    if fractions and fractions >= digits and most(whole + fractions + digits):
        return DOUBLE
    # Whole numbers and booleans are often only some of a column's ids or states, so they must be nearly all.
    for count, kind in ((whole, BIGINT), (kinds[Kind.BOOLEAN], BOOLEAN)):
        if not (digits or kinds[Kind.CODE]) and (10 * count >= 9 * total or total - 1 == count >= 3):
            return kind
    return TEXT


@dataclass(frozen=True)
class Fallback:
    """What else a column could be read as."""

    # None if it has no other type.
    type: pa.DataType | None = None
    # The part of its values that have that type. The others would be rejected.
    share: float = 0
    has_ids: bool = False
    # Whether its values look like numbers or dates, which as text are out of order.
    misorders: bool = False


def fallback_of(parts: Sequence[tuple[Profile, str]], kind: pa.DataType) -> Fallback:
    """For a column that was inferred to be of this kind. Ids with leading zeros are never numbers."""
    kinds: Counter[Kind] = _total(_settled(profile, decimal) for profile, decimal in parts)
    total = max(1, kinds.total())
    if kind != TEXT:
        has_words = kind in (BIGINT, DOUBLE, BOOLEAN) and (kinds[Kind.TEXT] or kinds[Kind.CODE])
        return Fallback(TEXT, 1) if has_words else Fallback()
    moments, figures = kinds[Kind.DATE] + kinds[Kind.TIME], kinds[Kind.WHOLE] + kinds[Kind.FRACTION]
    has_ids = bool(kinds[Kind.DIGITS] or kinds[Kind.CODE])
    misorders = any(_misorders(profile.leading) for profile, _ in parts[:3])
    if moments > figures:
        return Fallback(TIMESTAMP if kinds[Kind.TIME] else DATE, moments / total, has_ids, misorders)
    number = DOUBLE if kinds[Kind.FRACTION] else BIGINT if figures and not kinds[Kind.DIGITS] else None
    return Fallback(
        number,
        figures / total if number else 0,
        has_ids,
        misorders or (figures > 1 and not kinds[Kind.DIGITS]),
    )


def _misorders(text: pa.Array) -> bool:
    if text.type != TEXT or not len(text):
        return False
    figures = text.filter(matches(text, r"\W?-?\d[\d.,:]*\s?\D{0,8}"))
    is_uneven = len(pc.unique(pc.binary_length(figures))) > 1
    dates = matches(text, r"\d\d?[-/. ]\w+[-/. ]\d\d.*\d:\d\d.*|\d\d?[-/.]\d\d?[-/.]\d{4}.*|" + _MONTH).sum()
    return bool(2 * max(dates, len(figures) * is_uneven) >= len(text))


def _total(counters: Iterable[Mapping[Any, int]]) -> Counter[Any]:
    total: Counter[Any] = Counter()
    for counter in counters:
        for label, count in counter.items():
            total[label] = total.get(label, 0) + count
    return total


def _row_type(profiles: Sequence[Profile]) -> pa.DataType:
    fields: dict[str, list[tuple[Profile, str]]] = {}
    for profile in profiles:
        for name, field in profile.fields.items():
            fields.setdefault(name, []).append((field, "."))
    return pa.struct([(name, type_of(parts, True, nested=True)) for name, parts in fields.items()])


def _settled(profile: Profile, decimal: str) -> dict[Kind, int]:
    """The counts, with each spelling of a number taken as whole, as a fraction or as unreadable."""
    if decimal == ".":
        fractions, wholes = (Kind.POINT, Kind.POINT_AND_THREE), (Kind.POINT_WHOLE, Kind.COMMA_AND_THREE)
    else:
        fractions, wholes = (Kind.COMMA, Kind.COMMA_AND_THREE), (Kind.COMMA_WHOLE, Kind.POINT_AND_THREE)
    settled: dict[Kind, int] = {}
    for kind, count in profile.kinds.items():
        taken = Kind.FRACTION if kind in fractions else Kind.WHOLE if kind in wholes else kind
        settled[taken] = settled.get(taken, 0) + count
    return settled
