"""Functions on text. Positions count characters, from 1; regular expressions are RE2's."""

import re
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import (
    Datum,
    Vector,
    column,
    filled,
    joined,
    kernel,
    list_lengths,
    lists,
    numbers,
    only_where,
    present,
    take,
)
from gridcep.compute.signatures import Generic, Library, Signature
from gridcep.model.errors import ProgramError
from gridcep.model.types import BIGINT, BOOLEAN, TEXT

LONGEST_PADDING = 1_000
# The characters that one replacement may add to a text.
MOST_GROWTH = 100_000
_LONGEST_TEXT = 2**31 - 1
_TEXTS = pa.list_(TEXT)
# An escape, a quoted stretch, a character class, or the opening of a capturing group.
_REGEX_PART = re.compile(
    r"\\Q.*?(?:\\E|$)|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|(\((?:\?P?<\w+>|(?!\?)))", re.S
)


def _length(texts: pa.Array) -> pa.Array:
    return pc.utf8_length(texts).cast(BIGINT)


def _like(texts: pa.Array, pattern: str, escape: str | None = None) -> pa.Array:
    return _like_kernel(pattern, escape)(texts)


@lru_cache(maxsize=4096)
def _like_kernel(pattern: str, escape: str | None) -> Callable[..., Datum]:
    if escape is not None and len(escape) != 1:
        raise ProgramError("The ESCAPE of LIKE must be one character.")
    parts, characters = [], iter(pattern)
    for character in characters:
        if character == escape:
            escaped = next(characters, None)
            if escaped not in ("%", "_", escape):
                raise ProgramError(f"In a LIKE pattern, {escape} must be followed by %, _ or itself.")
            parts.append(f"\\{escaped}" if escaped in ("%", "_", "\\") else str(escaped))
        else:
            parts.append("\\\\" if character == "\\" else character)
    if "\\" not in "".join(parts):
        return kernel("match_like", pc.MatchSubstringOptions("".join(parts)))
    # Arrow's short cuts for simple patterns overlook escapes.
    regex = "".join({"%": ".*", "_": "."}.get(part, f"\\x{{{ord(part[-1]):x}}}") for part in parts)
    return kernel("match_substring_regex", pc.MatchSubstringOptions(f"(?s)^{regex}$"))


def _substring(texts: pa.Array, start: int, length: int = _LONGEST_TEXT) -> pa.Array:
    """As the standard's, except that a negative start counts from the end, as in Trino and Flink."""
    if length < 0:
        return pa.nulls(len(texts), TEXT)
    start, length = max(-_LONGEST_TEXT, min(start, _LONGEST_TEXT)), min(length, _LONGEST_TEXT)
    if start >= 0:
        return pc.utf8_slice_codeunits(texts, max(start - 1, 0), max(start - 1 + length, 0))
    tail = pc.utf8_slice_codeunits(pc.utf8_slice_codeunits(texts, start), 0, length)
    return pc.if_else(pc.less(_length(texts), -start), "", tail)


def _right(texts: pa.Array, count: int) -> pa.Array:
    return (
        pc.utf8_slice_codeunits(texts, -min(count, _LONGEST_TEXT)) if count > 0 else _substring(texts, 1, 0)
    )


def _strpos(texts: pa.Array, part: str) -> pa.Array:
    if not part:
        return column(np.ones(len(texts)), BIGINT, present(texts))
    before = pc.list_element(pc.split_pattern(texts, part, max_splits=1), 0)
    return pc.if_else(pc.match_substring(texts, part), pc.add(_length(before), 1), 0)


def _split(texts: pa.Array, separator: str) -> pa.Array:
    if not separator:
        raise ProgramError("The separator to split at must not be empty.")
    return pc.split_pattern(texts, separator)


def _split_part(texts: pa.Array, separator: str, index: int) -> pa.Array:
    if index < 1:
        raise ProgramError("The parts of split_part count from 1.")
    parts = _split(texts, separator)
    offsets = np.asarray(parts.offsets).astype(np.int64)
    rows = offsets[:-1] + min(index, _LONGEST_TEXT) - 1
    return take(parts.values, rows, present(texts) & (rows < offsets[1:]))


def _padded(on_left: bool) -> Signature:
    def run(texts: pa.Array, size: int, padding: str = " ") -> pa.Array:
        if not padding or not 0 <= size <= LONGEST_PADDING:
            raise ProgramError(f"Padding needs a size from 0 to {LONGEST_PADDING:,} and text to pad with.")
        kept = pc.utf8_slice_codeunits(texts, 0, size)
        missing, which = np.unique(size - filled(_length(kept)), return_inverse=True)
        fill = take(pa.array([(padding[:size] * size)[:count] for count in missing], TEXT), which)
        return joined(fill, kept) if on_left else joined(kept, fill)

    return Signature((TEXT, BIGINT, TEXT), TEXT, run, settings=(1, 2), optional=1)


def _trimmed(name: str) -> Signature:
    def run(texts: pa.Array, characters: str | None = None) -> pa.Array:
        if characters is None:
            return getattr(pc, f"utf8_{name}_whitespace")(texts)
        return getattr(pc, f"utf8_{name}")(texts, characters)

    return Signature((TEXT, TEXT), TEXT, run, settings=(1,), optional=1)


def _replace(texts: pa.Array, old: str, new: str = "") -> pa.Array:
    if not old:
        return texts
    if len(new) > len(old):
        texts = _unless_growing(
            texts, numbers(pc.count_substring(texts, old).cast(BIGINT)) * (len(new) - len(old))
        )
    return pc.replace_substring(texts, old, new)


def _unless_growing(texts: pa.Array, growth: Vector) -> pa.Array:
    """Replacements inside replacements would otherwise grow a text exponentially."""
    fits = growth <= MOST_GROWTH
    return texts if fits.all() else only_where(column(fits, BOOLEAN), texts)


def _regexp_extract(texts: pa.Array, pattern: str, group: int = 0) -> pa.Array:
    count = 0

    def name_group(part: re.Match[str]) -> str:
        nonlocal count
        count += bool(part[1])
        return f"(?P<g{count}>" if part[1] else part[0]

    # Checked as written, so that an error quotes the user's pattern. Arrow extracts only named groups.
    pc.match_substring_regex(texts[:1], pattern)
    named = _REGEX_PART.sub(name_group, pattern)
    if not 0 <= group <= count:
        raise ProgramError(f"The pattern has no group {group}.")
    return pc.struct_field(pc.extract_regex(texts, f"(?P<g0>{named})"), f"g{group}")


def _regexp_replace(texts: pa.Array, pattern: str, replacement: str = "") -> pa.Array:
    def respell(part: re.Match[str]) -> str:
        return f"\\{part[1]}" if part[1] else part[0][-1].replace("\\", "\\\\")

    lengths, groups = numbers(_length(texts)), len(re.findall(r"\$\d", replacement))
    if ((lengths + 1) * len(replacement) > MOST_GROWTH).any():
        matches = numbers(pc.count_substring_regex(texts, pattern).cast(BIGINT))
        texts = _unless_growing(texts, matches * len(replacement) + lengths * max(groups - 1, 0))
    rewrite = re.sub(r"\$(\d)|\\.?", respell, replacement, flags=re.S)
    return pc.replace_substring_regex(texts, pattern, rewrite)


def _array_join(arrays: pa.Array, separator: pa.Array, for_null: pa.Array | None = None) -> pa.Array:
    items = arrays.flatten()
    if items.null_count:
        owners = np.repeat(np.arange(len(arrays)), list_lengths(arrays))
        if for_null is not None:
            items = pc.coalesce(items, take(for_null, owners))
        lengths = np.bincount(owners[present(items)], minlength=len(arrays))
        arrays = lists(lengths, items.drop_null(), present(arrays))
    return pc.binary_join(arrays, separator)


def _concat_ws(separator: pa.Array, *texts: pa.Array) -> pa.Array:
    result = texts[0]
    for text in texts[1:]:
        result = pc.coalesce(joined(result, separator, text), result, text)
    return only_where(separator.is_valid(), result.fill_null(""))


def _with_text(result: pa.DataType, run: Callable[..., Datum]) -> list[Signature]:
    return [Signature((TEXT, TEXT), result, run, settings=(1,))]


FUNCTIONS: Library = {
    "||": [Signature((Generic.PRINTABLE,), TEXT, joined, repeats=True, scalars=True)],
    "like": [Signature((TEXT, TEXT, TEXT), BOOLEAN, _like, settings=(1, 2), optional=1)],
    "lower": [Signature((TEXT,), TEXT, kernel("utf8_lower"))],
    "upper": [Signature((TEXT,), TEXT, kernel("utf8_upper"))],
    "reverse": [Signature((TEXT,), TEXT, kernel("utf8_reverse"))],
    "length": [Signature((TEXT,), BIGINT, _length)],
    **{name: [_trimmed(name)] for name in ("trim", "ltrim", "rtrim")},
    "substring": [Signature((TEXT, BIGINT, BIGINT), TEXT, _substring, settings=(1, 2), optional=1)],
    "left": [
        Signature((TEXT, BIGINT), TEXT, lambda t, count: _substring(t, 1, max(count, 0)), settings=(1,))
    ],
    "right": [Signature((TEXT, BIGINT), TEXT, _right, settings=(1,))],
    "replace": [Signature((TEXT, TEXT, TEXT), TEXT, _replace, settings=(1, 2), optional=1)],
    "strpos": _with_text(BIGINT, _strpos),
    "starts_with": _with_text(BOOLEAN, pc.starts_with),
    "ends_with": _with_text(BOOLEAN, pc.ends_with),
    "split": _with_text(_TEXTS, _split),
    "split_part": [Signature((TEXT, TEXT, BIGINT), TEXT, _split_part, settings=(1, 2))],
    "lpad": [_padded(on_left=True)],
    "rpad": [_padded(on_left=False)],
    "regexp_like": _with_text(BOOLEAN, pc.match_substring_regex),
    "regexp_extract": [Signature((TEXT, TEXT, BIGINT), TEXT, _regexp_extract, settings=(1, 2), optional=1)],
    "regexp_replace": [Signature((TEXT, TEXT, TEXT), TEXT, _regexp_replace, settings=(1, 2), optional=1)],
    "array_join": [Signature((_TEXTS, TEXT, TEXT), TEXT, _array_join, optional=1)],
    "concat_ws": [
        Signature((TEXT, _TEXTS), TEXT, lambda separator, arrays: _array_join(arrays, separator)),
        Signature((TEXT, Generic.PRINTABLE), TEXT, _concat_ws, repeats=True),
    ],
}
