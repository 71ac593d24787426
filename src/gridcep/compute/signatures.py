"""How a function is declared: what it takes, what it gives, and the kernel that computes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

import pyarrow as pa

from gridcep.compute.columns import Datum
from gridcep.model.expr import Expr, Literal
from gridcep.model.types import type_name


class Generic(Enum):
    """A parameter that takes several types. The value is its name in messages."""

    # All such arguments are brought to their common type.
    SAME = "T"
    # As SAME, but not an array or a row.
    COMPARABLE = "a comparable T"
    # Cast to TEXT.
    PRINTABLE = "any value"
    ANY = "any type"
    ARRAY = "ARRAY"


Parameter: TypeAlias = pa.DataType | Generic


@dataclass(frozen=True)
class Signature:
    """The kernel gets an array for each argument, gives an array, and never raises on data."""

    parameters: tuple[Parameter, ...]
    # A type, or a function of the arguments' types.
    result: pa.DataType | Callable[[Sequence[pa.DataType]], pa.DataType]
    kernel: Callable[..., Datum]
    # The arguments that the kernel gets as Python values, one value at a time. It may refuse one with a
    # ProgramError or an ArrowInvalid: that is an error for a constant, and gives NULL for data.
    settings: tuple[int, ...] = ()
    # How many of the last parameters may be left out.
    optional: int = 0
    # Whether the last parameter may be repeated.
    repeats: bool = False
    # Whether the kernel takes `zone=`.
    zoned: bool = False
    # Whether the kernel takes scalars for constants. One argument at least is still an array.
    scalars: bool = False

    def parameters_for(self, count: int) -> tuple[Parameter, ...] | None:
        missing = len(self.parameters) - count
        if missing < 0:
            return self.parameters + self.parameters[-1:] * -missing if self.repeats else None
        return self.parameters[:count] if missing <= self.optional else None

    def constant_settings(self, args: Sequence[Expr]) -> dict[int, object] | None:
        """The settings by position, unless one is NULL or comes from the data."""
        values = {
            i: arg.value if isinstance(arg, Literal) else None
            for i, arg in enumerate(args)
            if i in self.settings
        }
        return None if None in values.values() else values

    def __str__(self) -> str:
        names = [p.value if isinstance(p, Generic) else type_name(p) for p in self.parameters]
        required = len(names) - self.optional
        rest = "".join(f"[, {name}]" for name in names[required:]) + (", ..." if self.repeats else "")
        return f"({', '.join(names[:required])}{rest})"


Library: TypeAlias = dict[str, list[Signature]]


def type_of_first(types: Sequence[pa.DataType]) -> pa.DataType:
    return types[0]
