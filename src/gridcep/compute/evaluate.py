"""Computes expressions over batches. Each is prepared once into closures, since batches can be tiny."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gridcep.compute import arithmetic, arrays, casts, dates, encodings, logic, text
from gridcep.compute.columns import Datum, concatenated, take
from gridcep.compute.python_calls import PythonCall, run_python
from gridcep.compute.signatures import Generic, Library, Signature
from gridcep.model.errors import ProgramError
from gridcep.model.events import Batch
from gridcep.model.expr import Call, Column, Expr, Literal
from gridcep.model.types import NULL

Evaluator = Callable[[Batch], Datum]

LIBRARY: Library = (
    arithmetic.FUNCTIONS | logic.FUNCTIONS | text.FUNCTIONS | dates.FUNCTIONS | arrays.FUNCTIONS
)
LIBRARY |= encodings.FUNCTIONS

# By the expression's identity: hashing a tree takes longer than evaluating it on one row.
_prepared: dict[int, Evaluator] = {}


def evaluate(expr: Expr, batch: Batch) -> pa.Array:
    """One value for each row."""
    return (_prepared.get(id(expr)) or prepare(expr))(batch)


def holds(expr: Expr, batch: Batch) -> pa.BooleanArray:
    """Where the condition is true; NULL counts as false."""
    result = evaluate(expr, batch)
    if not result.null_count:
        return result
    return pa.repeat(False, len(result)) if result.type == NULL else logic.is_true(result)


def prepare(expr: Expr) -> Evaluator:
    """`evaluate` for this expression."""
    if id(expr) not in _prepared:
        _prepared[id(expr)] = _array(expr)
        weakref.finalize(expr, _prepared.pop, id(expr), None).atexit = False
    return _prepared[id(expr)]


def scalar(literal: Literal) -> pa.Scalar:
    return pa.scalar(literal.value, literal.type)


# No closure below may refer to the expression that it is made from, or that would never be freed.
def _array(expr: Expr) -> Evaluator:
    if isinstance(expr, Column):
        name = expr.name
        return lambda batch: batch.column(name)
    if isinstance(expr, Literal):
        value = scalar(expr)
        return lambda batch: pa.repeat(value, batch.num_rows)
    if isinstance(expr, PythonCall):
        run, args = run_python(expr), [_array(arg) for arg in expr.args]
        return lambda batch: run([arg(batch) for arg in args], batch.num_rows)
    if not isinstance(expr, Call):
        raise TypeError(f"{type(expr).__name__} cannot be evaluated on a batch")
    return _SPECIAL.get(expr.function, _library_call)(expr)


def _constant(value: object) -> Evaluator:
    return lambda batch: value


def _data(args: Sequence[Expr]) -> list[Evaluator]:
    """Scalars for constants, if something else is an array."""
    if all(isinstance(arg, Literal) for arg in args):
        return [_array(arg) for arg in args]
    return [_constant(scalar(arg)) if isinstance(arg, Literal) else _array(arg) for arg in args]


def _applied(run: Callable[..., Datum], args: Sequence[Evaluator]) -> Evaluator:
    if len(args) == 1:
        (only,) = args
        return lambda batch: run(only(batch))
    if len(args) == 2:
        left, right = args
        return lambda batch: run(left(batch), right(batch))
    return lambda batch: run(*[arg(batch) for arg in args])


def _text_of(expr: Expr) -> str:
    assert isinstance(expr, Literal)
    return str(expr.value)


def _signature_of(call: Call) -> Signature:
    for signature in LIBRARY[call.function]:
        args = call.args[: len(call.args) - signature.zoned]
        parameters = signature.parameters_for(len(args))
        if parameters is not None and all(
            isinstance(parameter, Generic) or parameter == arg.type
            for parameter, arg in zip(parameters, args, strict=True)
        ):
            return signature
    raise TypeError(f"the arguments of {call.function} were not checked")


def _library_call(call: Call) -> Evaluator:
    signature = _signature_of(call)
    run, args = signature.kernel, call.args
    if signature.zoned:
        run, args = partial(run, zone=_text_of(args[-1])), args[:-1]
    if signature.scalars:
        return _applied(run, _data(args))
    fixed = signature.constant_settings(args)
    if fixed is None:
        settings = [index for index in signature.settings if index < len(args)]
        return _applied(partial(_for_each_setting, run, settings, call.type), [_array(arg) for arg in args])
    return _applied(run, [_constant(fixed[i]) if i in fixed else _array(arg) for i, arg in enumerate(args)])


def _for_each_setting(
    run: Callable[..., Datum], settings: list[int], result: pa.DataType, *args: pa.Array
) -> pa.Array:
    """For a pattern, position or unit that comes from the data: one call for each distinct value."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for row, values in enumerate(zip(*(args[index].to_pylist() for index in settings), strict=True)):
        groups.setdefault(values, []).append(row)
    parts = []
    for values, rows in groups.items():
        fixed = dict(zip(settings, values, strict=True))
        chosen = [fixed[i] if i in fixed else take(arg, np.array(rows)) for i, arg in enumerate(args)]
        try:
            parts.append(pa.nulls(len(rows), result) if None in values else run(*chosen))
        except (ProgramError, pa.ArrowInvalid):
            parts.append(pa.nulls(len(rows), result))
    return take(concatenated(parts, result), np.argsort([row for rows in groups.values() for row in rows]))


def _cast(call: Call) -> Evaluator:
    convert = casts.converter(call.args[0].type, call.type)
    assert convert is not None
    values, zone = _array(call.args[0]), _text_of(call.args[1]) if len(call.args) > 1 else "UTC"
    return lambda batch: convert(values(batch), zone)


def _case(call: Call) -> Evaluator:
    return _applied(logic.choose, [_array(call.args[0]), *_data(call.args)[1:]])


def _in(call: Call) -> Evaluator:
    items = [item.value for item in call.args[1:] if isinstance(item, Literal)]
    if len(items) < len(call.args) - 1:
        return _library_call(call)
    return _applied(logic.membership(pa.array(items, call.args[0].type)), [_array(call.args[0])])


def _field(call: Call) -> Evaluator:
    index = call.args[0].type.names.index(_text_of(call.args[1]))
    return _applied(lambda rows: pc.struct_field(rows, [index]), [_array(call.args[0])])


def _to_json(call: Call) -> Evaluator:
    *args, zone = call.args
    timezone = _text_of(zone)
    if len(args) == 1:
        return _applied(lambda values: casts.json_text(values, timezone), [_array(args[0])])
    keys, values = [_text_of(key) for key in args[::2]], [_array(value) for value in args[1::2]]
    return _applied(lambda *arrays: casts.json_object(keys, list(arrays), timezone), values)


_SPECIAL = {"cast": _cast, "case": _case, "in": _in, "field": _field, "to_json": _to_json}
