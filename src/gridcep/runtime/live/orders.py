"""Changes of the rules, taken one at a time. Another thread does the slow part of each beforehand."""

import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any, NamedTuple, TypeVar

from gridcep.formats.writers import digest_of
from gridcep.model.events import Batch
from gridcep.model.state import batch_to_bytes

_A = TypeVar("_A")
_T = TypeVar("_T")


class Table(NamedTuple):
    rows: bytes
    digest: int
    # By which the first release knew it.
    checksum: int

    @staticmethod
    def of(batch: Batch) -> "Table":
        rows = batch_to_bytes(batch)
        return Table(rows, digest_of(batch), zlib.crc32(rows))


class Order(NamedTuple):
    apply: Callable[[], Any]
    # Changes nothing, and only has `Orders.once` remember what `apply` will need.
    rehearse: Callable[[], object]

    def __call__(self) -> Any:
        return self.apply()


class Orders(deque[tuple[Callable[[], Any], Future[Any]]]):
    def __init__(self, wake: Callable[[], None]) -> None:
        super().__init__()
        self._wake = wake
        self._rehearsed: Future[None] | None = None
        self._known: dict[tuple[str, int], tuple[object, Future[Any]]] = {}

    def once(self, kind: str, work: Callable[[_A], _T], argument: _A) -> _T:
        """Its result or its error, which the present order works out only once for that very argument."""
        if (key := (kind, id(argument))) not in self._known:
            self._known[key] = argument, Future()
            settle(self._known[key][1], lambda: work(argument))
        result: _T = self._known[key][1].result()
        return result

    def take_next(self, *, rehearses: bool) -> None:
        if not self:
            self._known.clear()
            return
        order, future = self[0]
        if self._rehearsed is None:
            self._known.clear()
            if rehearses and isinstance(order, Order):
                self._rehearsed = Future()
                self._rehearsed.add_done_callback(lambda _: self._wake())
                # A daemon, so that a table which is slow to read does not hold up the exit.
                Thread(
                    target=settle, args=(self._rehearsed, order.rehearse), name="rules", daemon=True
                ).start()
        if self._rehearsed is None or self._rehearsed.done():
            self._rehearsed = None
            self.popleft()
            settle(future, order)
            self._wake()


def settle(future: Future[_T], work: Callable[[], _T]) -> None:
    """Unless it has been withdrawn."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
