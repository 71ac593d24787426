"""Windows the slow way. Each function gives (start, end, time, rows) for the rows of one key."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def between(bounds, rows):
    windows = [(start, end, end - 1, [r for r in rows if start <= r["$time"] < end]) for start, end in bounds]
    return [window for window in windows if window[3]]


def hopping(rows, size, slide, offset):
    starts = range(rows[0]["$time"] - size, rows[-1]["$time"] + 1)
    return between([(start, start + size) for start in starts if (start - offset) % slide == 0], rows)


def by_calendar(rows, zone, begins, ends_on, hours=0):
    """`begins` says whether a window starts on a date, and `ends_on` gives the date on which it ends."""

    def moment(day):
        wall = datetime(day.year, day.month, day.day, hours, tzinfo=ZoneInfo(zone))
        return (wall - EPOCH) // timedelta(microseconds=1)

    first, last = ((EPOCH + timedelta(microseconds=row["$time"])).date() for row in (rows[0], rows[-1]))
    days = [first + timedelta(days=n) for n in range(-100, (last - first).days + 3)]
    return between([(moment(day), moment(ends_on(day))) for day in days if begins(day)], rows)


def sessions(rows, gap):
    runs = []
    for row in rows:
        if not runs or row["$time"] - runs[-1][-1]["$time"] >= gap:
            runs.append([])
        runs[-1].append(row)
    return [(run[0]["$time"], run[-1]["$time"] + gap, run[-1]["$time"] + gap - 1, run) for run in runs]


def counted(rows, size, slide, end_of_input):
    runs = [rows[start : start + size] for start in range(0, len(rows), slide)]
    return [
        (run[0]["$time"], run[-1]["$time"], run[-1]["$time"] if len(run) == size else end_of_input, run)
        for run in runs
    ]


def whole(rows):
    return [(None, None, rows[-1]["$time"], rows)]
