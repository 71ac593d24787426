"""The user's own Python functions, called once for each batch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gridcep.compute.columns import as_array
from gridcep.model.errors import DataError
from gridcep.model.expr import Call, Expr
from gridcep.model.types import BIGINT, DOUBLE, TEXT, TIMESTAMP, type_name


@dataclass(frozen=True)
class PythonCall(Call):
    """Its `function` is "python:" and the name. It is told from others by that name alone."""

    target: Callable[..., object] = field(compare=False, repr=False)


def calls_python(expr: Expr) -> bool:
    return any(isinstance(part, PythonCall) for part in expr.walk())


def run_python(call: PythonCall) -> Callable[[list[pa.Array], int], pa.Array]:
    name, target, wanted = call.function.removeprefix("python:"), call.target, call.type

    def run(args: list[pa.Array], rows: int) -> pa.Array:
        if not rows:
            return pa.nulls(0, wanted)
        try:
            answer = target(*args)
        except Exception as error:
            raise DataError(f"The function {name} raised {type(error).__name__}: {error}") from error
        try:
            result = _as_type(answer, wanted)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise DataError(f"The function {name} must return {type_name(wanted)} values: {error}") from None
        if len(result) != rows:
            raise DataError(f"The function {name} returned {len(result):,} values for {rows:,} rows.")
        return result

    return run


def _as_type(answer: object, wanted: pa.DataType) -> pa.Array:
    if isinstance(answer, str | bytes | dict) or not hasattr(answer, "__len__"):
        raise TypeError(
            f"it returned one {type(answer).__name__}, not an array or list with a value for each row"
        )
    if hasattr(answer, "to_arrow"):
        answer = answer.to_arrow()
    values = as_array(answer if isinstance(answer, pa.Array | pa.ChunkedArray) else pa.array(answer))
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(answer, np.ndarray):
        # The function may fill the same array again for the next batch.
        values = pa.concat_arrays([values])
    if pa.types.is_floating(values.type):
        # NumPy turns NULL into NaN on the way in.
        values = pa.array(values.to_numpy(zero_copy_only=False), from_pandas=True)
    if values.null_count == len(values):
        return pa.nulls(len(values), wanted)
    if _family(values.type) != _family(wanted):
        raise TypeError(f"it returned {type_name(values.type)}")
    return values.cast(wanted, safe=wanted not in (DOUBLE, TIMESTAMP))


def _family(data_type: pa.DataType) -> object:
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        return BIGINT
    if pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type) or data_type == TEXT:
        return TEXT
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return list
    return data_type.id
