"""Files on a worker's node, as the input of a job."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import pyarrow as pa

from gridcep.connectors.files.stored import expand
from gridcep.model.events import Batch, Reject
from gridcep.model.state import batch_from_bytes
from gridcep.plan.basic import Source
from gridcep.runtime.cluster.readers import Files
from gridcep.runtime.cluster.worker import Fleet, Worker

_SAMPLE_ROWS = 50_000


class RemoteInput:
    """The driver plans with it. The events themselves never come to the driver, but for a sample."""

    def __init__(self, files: Files, fleet: Fleet, worker: str) -> None:
        self.files = files
        self.fraction_read = 0.0
        self._fleet = fleet
        self._worker = worker
        # What the reader has been asked, which one that takes over must know as well.
        self._history: list[methodcaller] = []
        self.open_on(worker)

    def open_on(self, worker: str) -> None:
        self._worker = worker
        self._fleet.ask({worker: partial(Worker.open, files=self.files, folder=str(Path.cwd()))})
        for call in self._history:
            self._ask(partial(_of_input, name=self.files.name, call=call))

    def follow(self, worker: str) -> None:
        """Makes sure that it is open on this worker, which may have been replaced."""
        held = self._fleet.ask({worker: partial(_holds, name=self.files.name)})[worker]
        if worker != self._worker or not held:
            self.open_on(worker)

    def stamps(self) -> list[tuple[str, int, int]]:
        """Each file's path, size and time of change."""
        return list(self._ask(partial(_stamps, files=self.files)))

    def declare(self, names: list[str]) -> None:
        self._call(methodcaller("declare", names))

    def schema(self, time_column: str | None, needs_real_time: bool) -> pa.Schema:
        return self._call(methodcaller("schema", time_column, needs_real_time))

    def settle(self, only_names: bool) -> bool:
        return bool(self._call(methodcaller("settle", only_names)))

    def fallback(self, column: str) -> pa.DataType | None:
        return self._call(methodcaller("fallback", column))

    def batches(self, source: Source, on_reject: Callable[[Reject], None]) -> Iterator[Batch]:
        """Only the first rows."""
        yield from map(batch_from_bytes, self._ask(partial(_sample, source=source)))

    def close(self) -> None:
        """The files are closed with their worker."""

    def _call(self, call: methodcaller) -> Any:
        self._history.append(call)
        return self._ask(partial(_of_input, name=self.files.name, call=call))

    def _ask(self, question: Callable[[Worker], Any]) -> Any:
        return self._fleet.ask({self._worker: question})[self._worker]


def _of_input(worker: Worker, name: str, call: methodcaller) -> Any:
    return call(worker.readers[name.casefold()].input)


def _holds(worker: Worker, name: str) -> bool:
    return name.casefold() in worker.readers


def _sample(worker: Worker, source: Source) -> list[bytes]:
    return worker.readers[source.name.casefold()].sample(source, _SAMPLE_ROWS)


def _stamps(worker: Worker, files: Files) -> list[tuple[str, int, int]]:
    found = ((str(path), Path(path).stat()) for path in expand(files.paths))
    return [(path, stat.st_size, stat.st_mtime_ns) for path, stat in found]
