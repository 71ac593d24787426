"""The hour that comes twice in autumn: the order of the rows tells its first pass from its second."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import filled, present
from gridcep.formats.values.arrays import Longs, Mask
from gridcep.formats.values.events import Rows, group_codes, join_rows
from gridcep.model.time import MINUTE
from gridcep.model.types import BIGINT, TEXT, TIMESTAMP

# Rows held back while waiting for the repeated hour to end.
_MOST_HELD = 2_000_000
# A smaller step back is a row that came a little late, not the clocks changing.
_JITTER = 2 * MINUTE


def resolve_folds_in_stream(parts: Iterable[Rows], time_column: str | None) -> Iterator[Rows]:
    held: list[Rows] = []
    previous = None
    for part in filter(len, parts):
        held.append(part)
        again = part.again.get(time_column or "")
        if again is None or not again[-1] or sum(map(len, held)) > _MOST_HELD:
            yield resolve_folds(join_rows(held), time_column, previous)
            held, previous = [], part
    if held:
        yield resolve_folds(join_rows(held), time_column, previous)


def resolve_folds(
    rows: Rows, time_column: str | None, previous: Rows | None = None, known: Mask | None = None
) -> Rows:
    """The event's time goes by the order of the rows; any other time takes the pass nearer to that.

    `known` marks the rows of the second pass, where more is known than their order.
    """
    if not rows.again:
        return rows
    columns = dict(rows.columns)
    # Without one, the first column leads: in "from, to", the second has no unbroken repeated hour.
    time_column = time_column or next(iter(rows.again))
    for name in sorted(rows.again, key=lambda name: name != time_column):
        first, again = filled(columns[name]), rows.again[name]
        event_time = columns.get(time_column or "")
        if name != time_column and event_time is not None and event_time.type == TIMESTAMP:
            second = filled(event_time) >= first + again // 2
        elif known is not None:
            second = known
        else:
            earlier = filled(previous.columns[name])[-1:] if previous else first[:0]
            second = _second_pass(first, again, rows, earlier)
        columns[name] = pa.array(first + again * second, mask=~present(columns[name])).view(TIMESTAMP)
    return replace(rows, columns=columns, again={})


def _second_pass(times: Longs, again: Longs, rows: Rows, earlier: Longs) -> Mask:
    """`earlier` has the time of the row before these, if there is one."""
    second = np.zeros(len(times), np.bool_)
    doubtful = np.flatnonzero(again)
    # A run is an unbroken series of rows in one repeated hour.
    breaks = (np.diff(doubtful) > 1) | (np.abs(np.diff(times[doubtful])) >= again[doubtful][1:])
    for run in np.split(doubtful, np.flatnonzero(breaks) + 1):
        before, after = times[run[0] - 1 : run[0]] if run[0] else earlier, times[run[-1] + 1 :][:1]
        falls = np.concatenate((before > times[run[0]], after < times[run[-1]]))
        # A file with its newest rows first has the second pass first.
        run = run[::-1] if len(falls) and falls.all() else run
        steps = -np.diff(times[run])
        returns = np.flatnonzero((steps > _JITTER) & (steps * 2 >= steps.max(initial=0)))
        if len(returns) > 1 and (producers := _producers(rows, run)) is not None:
            for code in np.unique(producers):
                own = run[producers == code]
                second[own] = _after_return(times[own])
        elif len(returns):
            second[run] = _after_return(times[run])
        else:
            second[run] = _second_of_twins(times, run, rows)
    return second


def _after_return(times: Longs) -> Mask:
    steps = -np.diff(times)
    if steps.max(initial=0) <= _JITTER:
        return np.zeros(len(times), np.bool_)
    return np.arange(len(times)) > int(steps.argmax())


def _second_of_twins(times: Longs, run: Longs, rows: Rows) -> Mask:
    """The clock never steps back in hourly data, nor in rows sorted by it: there each row comes twice."""
    clock = pa.array(times[run])
    for kinds in ((TEXT, BIGINT), (TEXT,)):
        keys = [column.take(run) for column in rows.columns.values() if column.type in kinds]
        codes = group_codes([clock, *keys], len(run))
        if (np.bincount(codes) == 2).all():
            firsts = np.unique(codes, return_index=True)[1][codes]
            return np.asarray(firsts != np.arange(len(run)))
    # Nothing tells the producers apart, but there are twice as many rows as at the time before or after.
    around = [row for row in (run.min() - 1, run.max() + 1) if 0 <= row < len(times)]
    if np.ptp(times[run]) == 0 and any(len(run) == 2 * _streak(times, row) for row in around):
        return np.arange(len(run)) >= len(run) // 2
    return np.zeros(len(run), np.bool_)


def _streak(times: Longs, row: int) -> int:
    streaks = np.concatenate(([0], np.cumsum(np.diff(times) != 0)))
    return int(np.count_nonzero(streaks == streaks[row]))


def _producers(rows: Rows, run: Longs) -> Longs | None:
    keys = [column.take(run) for column in rows.columns.values() if column.type == TEXT]
    return group_codes(keys[:1], len(run)) if keys else None
