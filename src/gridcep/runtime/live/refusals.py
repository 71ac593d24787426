"""Results that a sink refuses for good are kept in a file, so that those behind them can leave."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from gridcep.connectors.live.contract import Outage, Result
from gridcep.state.disk import AppendFile

_log = logging.getLogger(__name__)

LARGEST_FILE = 64 * 2**20
_SECONDS_BETWEEN_WARNINGS = 60


class Refusals:
    """One sink's. Several may share the file."""

    def __init__(self, path: Path, stream: str, sink: str) -> None:
        self.count = 0
        self._path = path
        self._stream = stream
        self._sink = sink
        self._next_warning = 0.0

    def keep(self, results: Sequence[Result], cause: str) -> None:
        """Returns once they are durable. After an exception they must stay in the outbox."""
        common = {"stream": self._stream, "sink": self._sink, "cause": cause}
        rows = [{**common, "_id": result.id, "result": msgspec.Raw(result.payload)} for result in results]
        with closing(AppendFile(self._path)) as file:
            if file.size >= LARGEST_FILE:
                raise Outage(f"{cause}, and {self._path} is full; move it away")
            file.append(msgspec.json.Encoder().encode_lines(rows), durably=True)
        self.count += len(results)
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            _log.warning(
                "%s refused a result: %s. %d so far are in %s.", self._sink, cause, self.count, self._path
            )
