"""Builds calls: checks their types, makes casts explicit and folds constants."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count

import pyarrow as pa

from gridcep.compute import casts, dates
from gridcep.compute.columns import numbers
from gridcep.compute.evaluate import LIBRARY, evaluate
from gridcep.compute.python_calls import PythonCall
from gridcep.compute.signatures import Generic, Parameter, Signature
from gridcep.model.errors import ProgramError, suggestion
from gridcep.model.expr import Call, Expr, Literal
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP, type_name

_ALIASES = {
    "!=": "<>",
    "mod": "%",
    "ceiling": "ceil",
    "pow": "power",
    "trunc": "truncate",
    "ifnull": "coalesce",
    "concat": "||",
    "char_length": "length",
    "character_length": "length",
    "substr": "substring",
    "instr": "strpos",
    "element_at": "element",
    "array_contains": "contains",
    "day_of_month": "day",
    "dayofmonth": "day",
    "dow": "day_of_week",
    "isodow": "day_of_week",
    "doy": "day_of_year",
    "dayofyear": "day_of_year",
    "week_of_year": "week",
    "timestampadd": "date_add",
    "timestampdiff": "date_diff",
    "date_parse": "to_timestamp",
    "parse_datetime": "to_timestamp",
    "from_iso8601_timestamp": "to_timestamp",
    "format_datetime": "date_format",
    **dict.fromkeys(("json_extract_string", "json_extract_scalar", "->>"), "json_value"),
    "->": "json_extract",
    "date_part": "extract",
    "to_hex": "hex",
    "unhex": "from_hex",
    "base64": "to_base64",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "xor",
    "bitwise_not": "~",
}
# Calls that the language writes in some other way than name(arguments).
_SYNTAX = {
    *("neg", "and", "or", "not", "is_null", "is_distinct", "in", "like", "case", "field", "element"),
    *("array", "same_items", "add_period", "production_time", "notification_time"),
    *("from_micros", "to_micros", "period_start", "period_end", "hop_bound"),
    *(
        "places_where",
        "places_by",
        "items_at",
        "at_time_zone",
        "base64_to_hex",
        "hex_to_base64",
        "format_number",
    ),
}
# There is no type for bytes, which need not be text on their way from one code to the other.
_RECODINGS = {("hex", "from_base64"): "base64_to_hex", ("to_base64", "from_hex"): "hex_to_base64"}
_PLACEHOLDERS = {
    "{": re.compile(r"(\{\{|\}\})|\{(\d{0,3})(?::([^{}]*))?\}|[{}]"),
    "%": re.compile(r"(%%)|%()([-+ #0,]*\d*(?:\.\d+)?[sdixXoeEfgG])|%"),
}
_COMPARING = ("=", "<>", "<", "<=", ">", ">=", "is_distinct", "in")
_WIDER = {BIGINT: DOUBLE, DATE: TIMESTAMP}
_SHARED = (Generic.SAME, Generic.COMPARABLE)


def call(name: str, args: Sequence[Expr], timezone: str = "UTC") -> Expr:
    """The function or operator applied. Raises a ProgramError without a place."""
    written = name.lower()
    name = _ALIASES.get(written, written)
    if name in _SPECIAL:
        return _SPECIAL[name](tuple(args), timezone)
    if name not in LIBRARY:
        raise ProgramError(f'There is no function "{written}".{suggestion(written, function_names())}')
    if name == "contains" and len(args) == 2:
        return _contains(args[0], args[1], timezone)
    if name in ("=", "<>", "in") and len(args) > 1 and any(pa.types.is_list(arg.type) for arg in args):
        equal = call("or", [_same_items((args[0], other), timezone) for other in args[1:]])
        return call("not", [equal]) if name == "<>" else equal
    if len(args) == 1 and isinstance(args[0], Call) and (both := _RECODINGS.get((name, args[0].function))):
        name, args = both, args[0].args
    if name == "array_join" and args and pa.types.is_list(args[0].type):
        args = [cast(args[0], pa.list_(TEXT), timezone), *args[1:]]
    for signature in LIBRARY[name]:
        types = _argument_types(signature, args)
        if types is not None:
            converted = [_coerce(arg, kind, timezone) for arg, kind in zip(args, types, strict=True)]
            return _build(name, signature, converted, timezone)
    raise ProgramError(_mismatch(written, LIBRARY[name], args))


def cast(expr: Expr, data_type: pa.DataType, timezone: str = "UTC") -> Expr:
    if expr.type == data_type:
        return expr
    if expr.type == NULL:
        return Literal(data_type, None)
    if casts.converter(expr.type, data_type) is None:
        pair = {expr.type, data_type}
        hint = ""
        if pair & {BIGINT, DOUBLE} and pair & {TIMESTAMP, INTERVAL}:
            hint = " Use from_unixtime(n), to_unixtime(time), seconds(interval) or n * INTERVAL '1' SECOND."
        raise ProgramError(f"{type_name(expr.type)} cannot be cast to {type_name(data_type)}.{hint}")
    zone = (Literal(TEXT, timezone),) if casts.needs_zone(expr.type, data_type) else ()
    return _folded(Call(data_type, (expr, *zone), "cast"))


def common_type(types: Iterable[pa.DataType]) -> pa.DataType:
    """The type that all of these widen to."""
    kinds = list(types)
    common = _widest(kinds)
    if common is None:
        raise ProgramError(f"{_listed(kinds)} have no type in common. Convert one with CAST.")
    return common


def function_names() -> list[str]:
    """The functions that a query can call by name."""
    return sorted(n for n in {*LIBRARY, *_SPECIAL, *_ALIASES} - _SYNTAX if n.isidentifier())


def python_call(
    name: str, function: Callable[..., object], return_type: pa.DataType, args: Sequence[Expr]
) -> Expr:
    """A user's function, which gets an Arrow array for each argument and returns as many values."""
    return PythonCall(return_type, tuple(args), f"python:{name}", function)


def _widest(types: Sequence[pa.DataType]) -> pa.DataType | None:
    kinds = list(dict.fromkeys(kind for kind in types if kind != NULL))
    if len(kinds) <= 1:
        return kinds[0] if kinds else NULL
    if all(map(pa.types.is_list, kinds)):
        item = _widest([kind.value_type for kind in kinds])
        return None if item is None else pa.list_(item)
    wider = {_WIDER.get(kind, kind) for kind in kinds}
    return wider.pop() if len(wider) == 1 else None


def _is_quoted(expr: Expr) -> bool:
    return isinstance(expr, Literal) and expr.type == TEXT


def _shared_type(args: Sequence[Expr], comparing: bool) -> pa.DataType | None:
    """Quoted constants take the type of what they stand beside, if that is a time or they are compared."""
    common = _widest([arg.type for arg in args])
    if common is not None:
        return common
    others = _widest([arg.type for arg in args if not _is_quoted(arg)])
    return others if others in (TIMESTAMP, DATE, *((BIGINT, DOUBLE, BOOLEAN) if comparing else ())) else None


def _argument_types(signature: Signature, args: Sequence[Expr]) -> list[pa.DataType] | None:
    parameters = signature.parameters_for(len(args))
    if parameters is None:
        return None
    pairs = list(zip(parameters, args, strict=True))
    comparing = any(parameter is Generic.COMPARABLE for parameter in parameters)
    shared = _shared_type([arg for p, arg in pairs if isinstance(p, Generic) and p in _SHARED], comparing)
    if shared is None or (comparing and pa.types.is_nested(shared)):
        return None
    if comparing and shared == NULL:
        shared = BOOLEAN
    types = [_accepted(parameter, arg, shared) for parameter, arg in pairs]
    return None if any(kind is None for kind in types) else types


def _accepted(parameter: Parameter, arg: Expr, shared: pa.DataType) -> pa.DataType | None:
    if not isinstance(parameter, Generic):
        fits = _widest([arg.type, parameter]) == parameter or (parameter == TIMESTAMP and _is_quoted(arg))
        return parameter if fits else None
    if parameter is Generic.ARRAY:
        return pa.list_(TEXT) if arg.type == NULL else arg.type if pa.types.is_list(arg.type) else None
    if parameter is Generic.PRINTABLE:
        return None if pa.types.is_nested(arg.type) else TEXT
    return arg.type if parameter is Generic.ANY else shared


def _coerce(arg: Expr, data_type: pa.DataType, timezone: str) -> Expr:
    """A cast that the user did not write must not turn a constant into NULL unnoticed."""
    converted = cast(arg, data_type, timezone)
    if isinstance(arg, Literal) and arg.value is not None and converted == Literal(data_type, None):
        hint = " Write it like '2026-03-29 14:30:00'." if data_type == TIMESTAMP else ""
        raise ProgramError(f"{arg.value!r} is not a {type_name(data_type)}.{hint}")
    return converted


def _build(name: str, signature: Signature, args: list[Expr], timezone: str) -> Expr:
    result = signature.result
    data_type = result([arg.type for arg in args]) if callable(result) else result
    if data_type == NULL:
        return Literal(NULL, None)
    if len(args) == 1 and name in ("and", "or", "||", "coalesce"):
        return args[0]
    _try_settings(name, signature, args, timezone)
    zone = (Literal(TEXT, timezone),) if signature.zoned else ()
    return _folded(Call(data_type, (*args, *zone), name))


def _try_settings(name: str, signature: Signature, args: list[Expr], timezone: str) -> None:
    """Runs the kernel once, so that a bad constant pattern, unit or format is refused on loading."""
    fixed = signature.constant_settings(args)
    if not fixed:
        return
    sample = [fixed[i] if i in fixed else pa.nulls(1, arg.type) for i, arg in enumerate(args)]
    try:
        signature.kernel(*sample, **({"zone": timezone} if signature.zoned else {}))
    except pa.ArrowInvalid as error:
        raise ProgramError(f"{name}: {error}.") from None


def _folded(expr: Call) -> Expr:
    if expr.function in ("production_time", "notification_time") or pa.types.is_nested(expr.type):
        return expr
    if not all(isinstance(arg, Literal) for arg in expr.args):
        return expr
    result = evaluate(expr, pa.record_batch([pa.nulls(1)], names=["none"]))
    if result.null_count and any(expr.function == inner for _, inner in _RECODINGS):
        return expr
    if expr.type in (TIMESTAMP, INTERVAL, DATE) and not result.null_count:
        return Literal(expr.type, int(numbers(result)[0]))
    return Literal(expr.type, result[0].as_py())


def _listed(types: Iterable[pa.DataType]) -> str:
    *others, last = dict.fromkeys(type_name(kind) for kind in types if kind != NULL) or ["NULL"]
    return f"{', '.join(others)} and {last}" if others else last


def _mismatch(name: str, signatures: list[Signature], args: Sequence[Expr]) -> str:
    types = [arg.type for arg in args]
    if _ALIASES.get(name, name) in _COMPARING and len(args) > 1:
        hint = ""
        if INTERVAL in types and {BIGINT, DOUBLE} & set(types):
            hint = " Write a duration like INTERVAL '5' SECOND, or use seconds(...)."
        elif TEXT in types:
            hint = " Put a text constant in single quotes, or convert with CAST."
        return f"Cannot compare {_listed(types)}.{hint}"
    shown = {"neg": "-"}.get(name, name.upper() if name in _SYNTAX else name)
    wanted = " or ".join(map(str, signatures))
    return f'"{shown}" cannot take ({", ".join(map(type_name, types))}). It takes {wanted}.'


def _expect(name: str, args: Sequence[Expr], *counts: int) -> None:
    if len(args) not in counts:
        wanted = " or ".join(map(str, counts))
        raise ProgramError(f'"{name}" takes {wanted} argument{"s" * (counts != (1,))}, not {len(args)}.')


def _constant_text(arg: Expr, what: str) -> str:
    if not isinstance(arg, Literal) or not isinstance(arg.value, str):
        raise ProgramError(f"{what} must be a constant in single quotes.")
    return arg.value


def _case(args: tuple[Expr, ...], timezone: str) -> Expr:
    if len(args) % 2 == 0:
        args = (*args, Literal(NULL, None))
    for condition in args[:-1:2]:
        if condition.type not in (BOOLEAN, NULL):
            raise ProgramError(f"A condition must be BOOLEAN, not {type_name(condition.type)}.")
    values = [*args[1::2], args[-1]]
    data_type = _shared_type(values, comparing=False) or common_type(value.type for value in values)
    if data_type == NULL:
        return Literal(NULL, None)
    types = [*(BOOLEAN, data_type) * (len(args) // 2), data_type]
    converted = tuple(_coerce(arg, kind, timezone) for arg, kind in zip(args, types, strict=True))
    return converted[0] if len(args) == 1 else _folded(Call(data_type, converted, "case"))


def _if(args: tuple[Expr, ...], timezone: str) -> Expr:
    _expect("if", args, 2, 3)
    return _case(args, timezone)


def _field(args: tuple[Expr, ...], timezone: str) -> Expr:
    _expect("field", args, 2)
    row, name = args[0], _constant_text(args[1], "A field's name")
    if row.type == NULL:
        return Literal(NULL, None)
    if not pa.types.is_struct(row.type):
        raise ProgramError(f'A {type_name(row.type)} value has no fields, so it has no "{name}".')
    names = row.type.names
    found = [name] if name in names else [known for known in names if known.casefold() == name.casefold()]
    if not found:
        hint = suggestion(name, names) or f" It has: {', '.join(names[:20])}."
        raise ProgramError(f'There is no field "{name}".{hint}')
    return Call(row.type.field(names.index(found[0])).type, (row, Literal(TEXT, found[0])), "field")


def _extract(args: tuple[Expr, ...], timezone: str) -> Expr:
    _expect("extract", args, 2)
    word = _constant_text(args[0], "The part to extract").lower()
    if word == "epoch":
        return call("seconds" if args[1].type == INTERVAL else "to_unixtime", args[1:], timezone)
    return call(dates.known_word(_ALIASES.get(word, word), dates.PARTS, "part of a time"), args[1:], timezone)


def _to_json(args: tuple[Expr, ...], timezone: str) -> Expr:
    if not args:
        return Literal(TEXT, "{}")
    if len(args) > 1:
        if len(args) % 2:
            raise ProgramError('"to_json" takes one value, or keys and values in turn.')
        for key in args[::2]:
            _constant_text(key, "A key of to_json")
    return _folded(Call(TEXT, (*args, Literal(TEXT, timezone)), "to_json"))


def _contains(array: Expr, item: Expr, timezone: str) -> Expr:
    if array.type == NULL:
        return Literal(BOOLEAN, None)
    if array.type == TEXT:
        return call(">", [call("strpos", [array, item], timezone), Literal(BIGINT, 0)])
    if not pa.types.is_list(array.type):
        raise ProgramError(f'"contains" looks in an ARRAY or a TEXT, not in a {type_name(array.type)}.')
    kind = common_type([array.type.value_type, item.type])
    if pa.types.is_nested(kind):
        raise ProgramError(f"Cannot compare {type_name(kind)}.")
    if kind == NULL:
        return Literal(BOOLEAN, None)
    return Call(BOOLEAN, (cast(array, pa.list_(kind), timezone), cast(item, kind, timezone)), "contains")


def _same_items(args: tuple[Expr, ...], timezone: str) -> Expr:
    _expect("same_items", args, 2)
    kind = _widest([arg.type for arg in args])
    if kind is None or not pa.types.is_list(kind) or pa.types.is_nested(kind.value_type):
        raise ProgramError(f"Cannot compare {_listed(arg.type for arg in args)}.")
    if kind.value_type == NULL:
        kind = pa.list_(BOOLEAN)
    return Call(BOOLEAN, tuple(cast(arg, kind, timezone) for arg in args), "same_items")


def _position(args: tuple[Expr, ...], timezone: str) -> Expr:
    _expect("position", args, 2)
    return call("strpos", args[::-1], timezone)


def _date(args: tuple[Expr, ...], timezone: str) -> Expr:
    _expect("date", args, 1, 2)
    return cast(call("to_timestamp", args, timezone) if len(args) == 2 else args[0], DATE, timezone)


def _to_iso8601(args: tuple[Expr, ...], timezone: str) -> Expr:
    _expect("to_iso8601", args, 1)
    if args[0].type not in (TIMESTAMP, DATE, NULL):
        raise ProgramError(f'"to_iso8601" takes a TIMESTAMP or a DATE, not {type_name(args[0].type)}.')
    return cast(args[0], TEXT, timezone)


def _format(args: tuple[Expr, ...], timezone: str, style: str | None = None) -> Expr:
    """The pieces of the template, and between them the values as text."""
    template = _constant_text(args[0] if args else Literal(NULL, None), "The template")
    style = style or ("{" if re.search(r"\{[\d:}]", template) or "%" not in template else "%")
    parts, done, following = [], 0, count()
    for found in _PLACEHOLDERS[style].finditer(template):
        parts.append(_text(template[done : found.start()] + (found[1] or "")[:1]))
        done = found.end()
        if found[1]:
            continue
        if found[2] is None or (place := int(found[2] or next(following)) + 1) >= len(args):
            raise ProgramError(
                f"In the template, {found[0]!r} at character {found.start() + 1} stands for no value."
            )
        parts.append(_formatted(args[place], found[3] or "", style, timezone))
    return call("||", [*parts, _text(template[done:])], timezone)


def _formatted(value: Expr, spec: str, style: str, timezone: str) -> Expr:
    if style == "%":
        spec = re.sub(r"^-", "<", spec).replace("i", "d")
    text = cast(value, TEXT, timezone)
    if padding := re.fullmatch(
        r"([<>]?)(\d{1,2})?s" + "?" * (value.type not in (BIGINT, DOUBLE) or not spec), spec
    ):
        if not padding[2]:
            return text
        width, pad = (
            Literal(BIGINT, int(padding[2])),
            "rpad" if (padding[1] or "<>"[style == "%"]) == "<" else "lpad",
        )
        return call("case", [call("<", [call("length", [text]), width]), call(pad, [text, width]), text])
    if value.type not in (BIGINT, DOUBLE, NULL):
        raise ProgramError(f"{spec!r} is no format for {type_name(value.type)}.")
    return call("format_number", [value, _text(spec)])


def _text(text: str) -> Expr:
    return Literal(TEXT, text)


def _split_index(args: tuple[Expr, ...], timezone: str) -> Expr:
    _expect("split_index", args, 3)
    place = call(
        "case", [call(">=", [args[2], Literal(BIGINT, 0)]), call("+", [args[2], Literal(BIGINT, 1)])]
    )
    return call("split_part", [*args[:2], place], timezone)


def _pi(args: tuple[Expr, ...], timezone: str) -> Expr:
    _expect("pi", args, 0)
    return Literal(DOUBLE, math.pi)


_SPECIAL: dict[str, Callable[[tuple[Expr, ...], str], Expr]] = {
    "case": _case,
    "if": _if,
    "field": _field,
    "extract": _extract,
    "to_json": _to_json,
    "position": _position,
    "same_items": _same_items,
    "date": _date,
    "to_date": _date,
    "to_iso8601": _to_iso8601,
    "pi": _pi,
    "epoch": lambda args, timezone: _extract((_text("epoch"), *args), timezone),
    "format": _format,
    "printf": partial(_format, style="%"),
    "split_index": _split_index,
}
