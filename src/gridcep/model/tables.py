"""A table of saved state is any iterable of batches. A lazy one makes them only as they are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gridcep.model.events import Batch


class LazyTable(ABC):
    """Can be read many times. It is encoded as a list of its batches, none of which is empty.

    No subclass may be a dataclass, since msgspec would encode its fields instead.
    """

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    def __reduce__(self) -> tuple[Any, ...]:
        """So it travels between a cluster's processes too."""
        return list, (list(self),)


class Mapped(LazyTable):
    """The batch that `function` makes of each item of `sources`."""

    def __init__(self, function: Callable[[Any], Batch], *sources: Iterable[Any]) -> None:
        self._function, self._sources = function, sources

    def __iter__(self) -> Iterator[Batch]:
        batches = (self._function(item) for source in self._sources for item in source)
        return (batch for batch in batches if batch.num_rows)
