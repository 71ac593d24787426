"""Work on several cores whose results keep their order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Generic, TypeVar

import pyarrow as pa

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Each holds a block in memory, and one consumer cannot keep more of them busy.
_MOST_THREADS = 8
# So few are done before threads would pay.
_FIRST_ITEMS = 2


def threads() -> int:
    """Arrow's count, which is that of the machine's cores unless `pyarrow.set_cpu_count` was called."""
    return min(int(pa.cpu_count()), _MOST_THREADS)


class OrderedPool(Generic[_Item, _Result]):
    def __init__(self, work: Callable[[_Item], _Result]) -> None:
        self._work, self._threads, self._added = work, threads(), 0
        self._pool: Any = None
        self._under_way: deque[Any] = deque()

    def add(self, item: _Item) -> list[_Result]:
        """Gives the oldest result once every thread has work."""
        self._added += 1
        if self._threads == 1 or self._added <= _FIRST_ITEMS:
            return [self._work(item)]
        if self._pool is None:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(self._threads, "gridcep-format")
        self._under_way.append(self._pool.submit(self._work, item))
        return [self._under_way.popleft().result()] if len(self._under_way) > self._threads else []

    def rest(self) -> Iterator[_Result]:
        while self._under_way:
            yield self._under_way.popleft().result()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


class Threads:
    """Runs tasks side by side, the first on the caller's thread."""

    def __init__(self) -> None:
        self.size = threads()
        self._pool: Any = None

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        from concurrent.futures import ThreadPoolExecutor, wait

        self._pool = self._pool or ThreadPoolExecutor(self.size, "gridcep-operator")
        others = [self._pool.submit(task) for task in tasks[1:]]
        try:
            tasks[0]()
        finally:
            wait(others)
        for other in others:
            other.result()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()


def mapped_ahead(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result, None, None]:
    """As `map`, with the next few items under way on other threads."""
    with closing(OrderedPool(work)) as pool:
        for item in items:
            yield from pool.add(item)
        yield from pool.rest()
