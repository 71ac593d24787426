"""Which of the events that were set aside may have belonged to the key and the range."""

import re
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gridcep.model.errors import ProgramError
from gridcep.model.events import Batch, times, visible
from gridcep.model.time import parse_moment
from gridcep.trace.answer import MOST_SHOWN, Loss
from gridcep.trace.wording import Style, listed

_LONGEST_TEXT = 500
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?")


class Losses:
    """Such an event could not be read, so its text is searched: for the key, and for a time in ISO 8601."""

    def __init__(self, keys: Mapping[str, Sequence[str]], limits: tuple[int, int], style: Style) -> None:
        """`keys` has, for each stream that the query reads, the values that its events must hold."""
        self.shown: deque[Loss] = deque(maxlen=MOST_SHOWN)
        self.count = 0
        # Those of the query's streams that name another key or time.
        self.others = 0
        self._patterns = {
            stream.casefold(): [re.compile(rf"(?<![\w.-]){re.escape(text)}(?![\w.-])") for text in texts]
            for stream, texts in keys.items()
        }
        self._start, self._end = limits
        self._style = style
        # The times of the late events that are known by their text. None where it has none.
        self._late: Counter[int | None] = Counter()

    def set_aside(self, loss: Loss) -> None:
        patterns = self._patterns.get(loss.stream.casefold())
        if patterns is None:
            return
        if all(pattern.search(loss.text) for pattern in patterns if loss.text):
            time = self._time_in(loss.text)
            if time is None or self._start <= time <= self._end:
                moment = None if time is None else self._style.moment(time)
                self._late[time] += loss.kind == "late"
                self._add(replace(loss, time=moment, text=loss.text[:_LONGEST_TEXT]))
                return
        self.others += 1

    def late(self, stream: str, operator: str, event: Batch, cause: str) -> None:
        """Takes one that a replay has lost, unless it was `set_aside` before."""
        time = int(times(event)[0])
        for known in (time, None):
            if self._late[known]:
                self._late[known] -= 1
                return
        shown = visible(event)
        text = listed(self._style.values(dict(zip(shown.schema.names, shown.columns, strict=True))))
        self._add(Loss("late", stream, self._style.moment(time), operator, cause, text[:_LONGEST_TEXT]))

    def shed(self, stream: str, operator: str, earliest: int, latest: int, count: int) -> None:
        """Shedding keeps no record of keys."""
        if earliest <= self._end and latest >= self._start:
            first, last = self._style.moment(earliest), self._style.moment(latest)
            cause = f"{count:,} events or partial matches, of any key, were shed from {first} to {last}"
            self._add(Loss("shed", stream, first, operator, cause))

    def _add(self, loss: Loss) -> None:
        self.shown.append(loss)
        self.count += 1

    def _time_in(self, text: str) -> int | None:
        try:
            found = _MOMENT.search(text)
            return None if found is None else parse_moment(found[0], self._style.timezone)
        except (ProgramError, OverflowError):
            return None
