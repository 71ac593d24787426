"""Numbers with either decimal mark and with marks between thousands."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute.columns import flags, present, text_buffers
from gridcep.formats.values.arrays import Mask, matches, only, try_cast
from gridcep.model.types import BIGINT, DOUBLE

_SPACES = r" '\x{a0}\x{202f}\x{2009}\x{2019}"
_OTHER_MARK = {".": ",", ",": "."}
# The minus sign of typesetters, and the two ways of accountants.
_NEGATIVES = (r"^\x{2212}(.+)$", r"^\(([\d.,]+)\)$", r"^([\d.,]+)-$")
SYMBOL = "[$\u20ac\u00a3\u00a5%]"
_WITH_SYMBOL = (rf"^([-+(\x{{2212}}]?){SYMBOL}[{_SPACES}]?(.*\d.?)$", rf"^(.*\d)[{_SPACES}]?{SYMBOL}(\)?)$")
_LONGEST_DIGITS = str(2**63 - 1)


def whole_pattern(decimal: str) -> str:
    group = f"[{_OTHER_MARK[decimal]}{_SPACES}]"
    return rf"[+-]?(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"


def number_pattern(decimal: str) -> str:
    mark = f"[{decimal}]"
    digits = rf"(?:{whole_pattern(decimal)}(?:{mark}\d*)?|[+-]?{mark}\d+)"
    return rf"{digits}(?:[eE][+-]?\d+)?|[+-]?(?i:inf|infinity)"


def with_plain_signs(text: pa.Array) -> pa.Array:
    """Also without a sign for a currency or for percent."""
    if flags(pc.match_substring_regex(text, rf"^[\x{{2212}}(]|-$|{SYMBOL}")).any():
        for pattern in _WITH_SYMBOL:
            text = pc.replace_substring_regex(text, pattern, r"\1\2")
        for pattern in _NEGATIVES:
            text = pc.replace_substring_regex(text, pattern, r"-\1")
    return text


def read_doubles(text: pa.Array, decimal: str) -> pa.Array:
    """NULL for what is not a number."""
    if decimal == "." and (plain := try_cast(text, DOUBLE)) is not None:
        return without_nan(plain)
    text = with_plain_signs(text)
    return _bare(only(text, matches(text, number_pattern(decimal))), decimal).cast(DOUBLE)


def read_integers(text: pa.Array, decimal: str, exact: bool) -> pa.Array:
    """NULL for what is not a whole number. `exact` also refuses 007 and 7.0."""
    if (plain := plain_integers(text)) is not None:
        return plain
    text = with_plain_signs(text)
    zeros = "" if exact else f"(?:[{decimal}]0*)?"
    valid = matches(text, whole_pattern(decimal) + zeros)
    if exact:
        valid &= ~matches(text, r"[+-]?0\d+")
    digits = pc.replace_substring_regex(_bare(only(text, valid), decimal), r"^\+|\.0*$", "")
    whole = only(digits, fits_64_bits(digits)).cast(BIGINT)
    if exact or whole.null_count == text.null_count:
        return whole
    return pc.coalesce(whole, to_integers(read_doubles(only(text, ~valid), decimal)))


def plain_integers(text: pa.Array) -> pa.Array | None:
    """The quick way, unless a value is written as an id would be: Arrow reads 007 and 0x1F as numbers."""
    numbers = try_cast(text, BIGINT)
    if numbers is None or not len(text):
        return numbers
    bounds, data = text_buffers(text)
    starts = bounds[:-1] + (data.take(bounds[:-1], mode="clip") == ord("-"))
    padded = (data.take(starts, mode="clip") == ord("0")) & (bounds[1:] - starts > 1)
    return None if (padded & present(text)).any() else numbers


def fits_64_bits(digits: pa.Array) -> Mask:
    size = pc.utf8_lpad(pc.utf8_ltrim(digits, "+-0"), len(_LONGEST_DIGITS), "0")
    short = flags(pc.equal(pc.binary_length(size), len(_LONGEST_DIGITS)))
    return (short & flags(pc.less_equal(size, _LONGEST_DIGITS))) | flags(pc.equal(digits, str(-(2**63))))


def to_integers(doubles: pa.Array) -> pa.Array:
    """NULL for what is not whole."""
    values = np.asarray(doubles.fill_null(0.5))
    return only(doubles, (np.abs(values) < 2.0**63) & (values == np.floor(values))).cast(BIGINT, safe=False)


def without_nan(doubles: pa.Array) -> pa.Array:
    nan = pc.is_nan(doubles)
    return only(doubles, ~flags(nan)) if nan.true_count else doubles


def _bare(text: pa.Array, decimal: str) -> pa.Array:
    text = pc.replace_substring(text, _OTHER_MARK[decimal], "")
    if flags(pc.match_substring_regex(text, f"[{_SPACES}]")).any():
        text = pc.replace_substring_regex(text, f"[{_SPACES}]", "")
    return text if decimal == "." else pc.replace_substring(text, decimal, ".")
