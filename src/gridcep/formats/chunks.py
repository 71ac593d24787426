"""What every file format gives its reader."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from gridcep.formats.values.arrays import Longs

BLOCK_BYTES = 2 << 20
SAMPLE_BYTES = 64 << 10
# Asks for BIGINT where no value is written as an id would be, and else for TEXT.
PLAIN_WHOLE = pa.uint64()
# Asks for TEXT, or for its dictionary and indices if the file has it so.
CODED_TEXT = pa.dictionary(pa.int32(), pa.string())

# Columns to read, each with a type that it is likely to have. None: all the columns, as they are.
Wanted: TypeAlias = Mapping[str, pa.DataType] | None


class Content(Protocol):
    """Bytes that can be read more than once, such as a file's."""

    @property
    def label(self) -> str:
        """Names it in messages."""

    def open(self) -> AbstractContextManager[Any]:
        """A buffered binary stream, from the start."""


@dataclass(frozen=True)
class Bytes:
    label: str
    data: bytes

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(io.BytesIO(self.data))


@dataclass(frozen=True, order=True)
class Fault:
    """A row that cannot be read."""

    line: int
    cause: str
    text: str


@dataclass(frozen=True)
class Chunk:
    """Some rows of a file, in types that `values.convert` takes."""

    columns: dict[str, pa.Array]
    lines: Longs
    faults: list[Fault]
    # A row as it stands in the file.
    text: Callable[[int], str]
    last: bool


class Format(ABC):
    # Whether the file tells text from numbers itself.
    quotes_text = True
    # Whether the file's own types are final.
    has_types = False
    # Whether the columns are known before all rows have been read.
    has_fixed_columns = True
    # Whether the names are made up, for want of a header.
    nameless = False
    separator = ","

    def __init__(self) -> None:
        self.names: list[str] = []
        # How it is read, for `gridcep inspect`.
        self.facts: dict[str, str] = {}
        # What the user should hear after a run. Reading may add to it.
        self.notes: list[str] = []

    @abstractmethod
    def chunks(self, wanted: Wanted, size: int) -> Generator[Chunk, None, None]:
        """Reads from the start, about `size` bytes at a time. A column may come in any type, or be absent."""
