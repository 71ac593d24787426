"""Left alone, Arrow's allocator and glibc's keep whatever the largest burst made them take."""

import ctypes
from collections.abc import Callable
from functools import cache

import pyarrow as pa


def return_free_memory() -> None:
    pa.default_memory_pool().release_unused()
    if (trim := _malloc_trim()) is not None:
        trim(ctypes.c_size_t(0))


@cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    """Only glibc has it."""
    return getattr(ctypes.CDLL(None), "malloc_trim", None)
