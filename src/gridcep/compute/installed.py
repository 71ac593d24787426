"""The Python functions that the operator of this process has named. No program can add to them."""

import importlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import pyarrow as pa

from gridcep.model.errors import ProgramError
from gridcep.model.types import named_type


@dataclass(frozen=True)
class NamedFunction:
    """It travels to other processes by name, and is imported there when it is first called."""

    name: str
    module: str
    attribute: str
    result: str
    # Where the module is looked for, after Python's own path.
    folder: str

    def __call__(self, *arrays: pa.Array) -> object:
        return load(self)(*arrays)


_installed: dict[str, NamedFunction] = {}


def install(functions: Iterable[NamedFunction]) -> None:
    _installed.update((function.name.casefold(), function) for function in functions)


def installed() -> tuple[NamedFunction, ...]:
    return tuple(_installed.values())


def typed() -> dict[str, tuple[Callable[..., Any], pa.DataType]]:
    return {name: (function, named_type(function.result)) for name, function in _installed.items()}


@cache
def load(function: NamedFunction) -> Callable[..., object]:
    if function.folder not in sys.path:
        sys.path.append(function.folder)
    path = f"{function.module}:{function.attribute}"
    try:
        found: Callable[..., object] = getattr(importlib.import_module(function.module), function.attribute)
    except Exception as error:
        raise ProgramError(f"Cannot load {path}: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise ProgramError(f"{path} is no function.")
    return found
