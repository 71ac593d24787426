"""Times in a spelling that the user has stated, and the signs that one is needed."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import filled, present
from gridcep.formats.values import numbers
from gridcep.formats.values.times import Moments
from gridcep.model.time import DAY
from gridcep.model.types import BIGINT, DOUBLE, TEXT

# Days since the end of 1899, as spreadsheets count.
EXCEL = "excel"

_EXCEL_1970 = 25_569
# From March 1900, before which Excel counts a day that never was, to the year 9999.
_EXCEL_DAYS = (61, 2_958_466)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def is_time_format(text: object) -> bool:
    if text == EXCEL or not isinstance(text, str):
        return text == EXCEL
    try:
        datetime.strptime(_EPOCH.strftime(text), text)
    except (ValueError, re.error):
        return False
    return "%" in text


def read_formatted(text: pa.Array, time_format: str, decimal: str) -> Moments:
    if time_format == EXCEL:
        values = text if text.type == DOUBLE else numbers.read_doubles(text.cast(TEXT), decimal)
        days = filled(values)
        valid = (days >= _EXCEL_DAYS[0]) & (days < _EXCEL_DAYS[1])
        # A count of days is exact to some microseconds at best.
        millis = np.rint((np.where(valid, days, 0) - _EXCEL_1970) * (DAY // 1000)).astype(np.int64)
        return Moments(1000 * millis, valid, np.ones(len(days), np.bool_), days != np.floor(days))
    coded = text.cast(TEXT).dictionary_encode()
    parsed = [_parse(value, time_format) for value in coded.dictionary.to_pylist()] or [None]
    micros = np.array([moment or 0 for moment in parsed], np.int64)
    valid = np.array([moment is not None for moment in parsed])
    local, timed = (
        np.full(len(parsed), bool(flag))
        for flag in ("%z" not in time_format, re.search("%[HIcX]", time_format))
    )
    return Moments(micros, valid, local, timed).take(filled(coded.indices.cast(BIGINT)), present(text))


def likely_format(values: pa.Array) -> tuple[str, str] | None:
    """For numbers that are no epoch times, or only seem so: what they look like, and the format for that."""
    text = values.cast(TEXT)
    if all(
        len(value) == 10 and value[:2] in ("19", "20") and _parse(value, "%Y%m%d%H")
        for value in text.to_pylist()
    ):
        return "a year, month, day and hour", "%Y%m%d%H"
    for decimal in ".,":
        days = filled(numbers.read_doubles(text, decimal))
        if 2 * ((days > 20_000) & (days < 80_000)).sum() > len(days):
            return "a spreadsheet's count of days", EXCEL
    return None


def _parse(text: str, time_format: str) -> int | None:
    try:
        moment = datetime.strptime(text, time_format)
    except ValueError:
        return None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
