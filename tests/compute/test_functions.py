import gc
import json
import random
import re
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from gridcep.compute import evaluate as evaluation
from gridcep.compute.aggregates import aggregate_names
from gridcep.compute.evaluate import evaluate, holds
from gridcep.compute.functions import call, cast, common_type, function_names, python_call
from gridcep.model.errors import DataError, ProgramError
from gridcep.model.expr import Column, Literal
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP
from tests.compute.samples import about
from tests.reference import functions as reference

PARIS = "Europe/Paris"
ZONES = ["UTC", PARIS, "Asia/Kathmandu", "America/St_Johns"]
_MOMENTS = [(2026, 3, 29, 0, 59), (2026, 3, 28, 1, 30), (2026, 10, 25, 0, 30), (2026, 10, 25, 1, 30)]
_MOMENTS += [
    (2024, 1, 31, 12),
    (2024, 2, 29, 23, 59, 59, 999_999),
    (2021, 1, 3),
    (1969, 12, 31, 5),
    (2045, 7, 1),
]
POOLS = {
    "N": (BIGINT, [0, 1, -1, 5, -15, 149, 2**63 - 1, -(2**63), 2**32]),
    "n": (BIGINT, [0, 1, 2, 3, -1, -2, 7]),
    "x": (DOUBLE, [0.0, -0.0, 0.5, -0.5, 2.5, 1.005, -2.675, 0.29, 1234.5678, 0.49999999999999994]),
    "s": (TEXT, ["", "a", "ab", "a,b,,c", " é a ", "%a%", "a_", "\\", "a\\%", "A\nb", ","]),
    "b": (BOOLEAN, [True, False]),
    "t": (TIMESTAMP, [datetime(*moment, tzinfo=UTC) for moment in _MOMENTS]),
    "i": (INTERVAL, [timedelta(0), timedelta(seconds=1.5), timedelta(days=-2)]),
    "u": (TEXT, ["hour", "day", "week", "month", "quarter", "year"]),
}
SHAPES = {
    "+ - * / %": "NN xx nx",
    "+ -": "ti ii",
    "-": "tt",
    "= <> < <= > >= is_distinct nullif coalesce greatest least array": "NN xx nx ss bb tt ii",
    "in": "nnn sssssss xxxxxxx ttttttt",
    "and or": "bb bbb",
    "not": "b",
    "is_null": "N s",
    "if": "bss bnx bt",
    "case": "bnbxn bsbss",
    "neg abs sign floor ceil": "N x",
    "sqrt exp ln log10 sin acos": "x n",
    "power": "xx nn",
    "round truncate": "x N xn Nn",
    "distance": "xxnx",
    "lower upper length trim ltrim": "s",
    "trim starts_with ends_with like strpos ||": "ss",
    "replace concat_ws": "sss",
    "substring": "sn snn",
    "left right": "sn",
    "split_part": "ssn",
    "lpad rpad": "sns",
    "seconds": "i",
    "year month day hour minute second week year_of_week day_of_week day_of_year date to_unixtime": "t",
    "date_trunc": "ut",
    "date_add": "unt",
    "date_diff": "utt",
}


def literal(value, kind=None):
    value = pa.scalar(value, kind)
    return Literal(value.type, value.value if value.type in (TIMESTAMP, INTERVAL, DATE) else value.as_py())


def over(build, *arrays):
    """Evaluates on slices, so that buffers have an offset."""
    arrays = [pa.array(array) if isinstance(array, list) else array for array in arrays]
    batch = pa.record_batch({f"c{i}": pa.concat_arrays([a[:1], a])[1:] for i, a in enumerate(arrays)})
    expr = build(*(Column(field.type, field.name) for field in batch.schema))
    result = evaluate(expr, batch)
    assert (result.type, len(result)) == (expr.type, batch.num_rows)
    assert len(evaluate(expr, batch.slice(0, 0))) == 0
    result.validate(full=True)
    return result.to_pylist()


def value_of(name, first, *others, zone="UTC"):
    return over(lambda column: call(name, [column, *map(literal, others)], zone), [first])[0]


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, shape) for names, shapes in SHAPES.items() for name in names.split() for shape in shapes.split()],
)
def test_functions_agree_with_the_reference(name, shape):
    chance = random.Random(name + shape)
    for attempt in range(8):
        zone = ZONES[attempt % len(ZONES)]
        pools = [POOLS[letter] for letter in shape]
        constant = [
            attempt > 1 and (chance.random() < 0.5 or (attempt == 2 and i > 0)) for i in range(len(shape))
        ]
        columns = [
            [chance.choice([*pool, None])] * 25 if fixed else chance.choices([*pool, None], k=25)
            for (_, pool), fixed in zip(pools, constant, strict=True)
        ]
        arrays = [pa.array(values, kind) for values, (kind, _) in zip(columns, pools, strict=True)]
        expected = [reference.apply(name, row, ZoneInfo(zone)) for row in zip(*columns, strict=True)]
        constants = {
            i: literal(array[0].as_py(), array.type) for i, array in enumerate(arrays) if constant[i]
        }

        def build(*args, constants=constants, zone=zone):
            return call(name, [constants.get(i, arg) for i, arg in enumerate(args)], zone)

        try:
            found = over(build, *arrays)
        except ProgramError:
            # A constant that could only ever give NULL is refused on loading.
            assert constants
            found = [None] * len(expected)
        assert found == [about(value) for value in expected], (columns, constant, zone)


AUTUMN = datetime(2026, 10, 25, 13, 5, 9, 120_000, tzinfo=UTC)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("like", ["50%", "50!%", "!"], True),
        ("like", ["50x", "50!%", "!"], False),
        ("like", ["a_b", "%!_%", "!"], True),
        ("regexp_like", ["meter-12", r"\d+$"], True),
        ("regexp_extract", ["a(12)-b7", r"[(](\d+)\)-(?:b)(?P<n>\d)", 2], "7"),
        ("regexp_extract", ["ab12", r"(?i)B\d"], "b1"),
        ("regexp_extract", ["ab", r"\d"], None),
        ("regexp_replace", ["a1b22", r"(\d+)", r"<$1\$>"], "a<1$>b<22$>"),
        ("regexp_replace", ["a1", r"\d"], "a"),
        ("regexp_replace", ["a" * 1000, "a", "$0" * 1000], None),
        ("regexp_replace", ["ab", "x*", "-"], "-a-b-"),
        ("replace", ["a" * 1000, "a", "b" * 1000], None),
        ("position", ["b", "éab"], 3),
        ("concat", ["v", 1, 2.0, True], "v12.0true"),
        ("split", ["a,b", ","], ["a", "b"]),
        ("cardinality", [[1, None]], 2),
        ("element_at", [[1, 2, 3], -1], 3),
        ("element", [[1, 2, 3], 0], None),
        ("element", [[1, 2, 3], 4], None),
        ("contains", [[1, None], 1.0], True),
        ("contains", [[1, None], 2], None),
        ("contains", [[1, 3], 2], False),
        ("array_join", [[1, None, 3], "-"], "1-3"),
        ("array_join", [["a", None], "-", "?"], "a-?"),
        ("field", [{"Phase": {"v": 1}}, "phase"], {"v": 1}),
        ("geo_distance", [0.0, 0.0, 90.0, 0.0], 6_371_008.8 * np.pi / 2),
        ("geo_distance", [0.0, 179.5, 0.0, -179.5], 6_371_008.8 * np.pi / 180),
        ("geo_distance", [91.0, 0.0, 0.0, 0.0], None),
        ("log", [2, 8], 3.0),
        ("round", [1e300, 20], 1e300),
        ("round", [123, -30], 0),
        (">", [AUTUMN, "2026-10-25 14:05"], True),
        (">", [AUTUMN, "2026-10-25T14:05:00Z"], False),
        ("=", [date(2026, 1, 2), "2026-01-02"], True),
        ("=", [12, "12"], True),
        ("*", [timedelta(seconds=3), 1.5], timedelta(seconds=4.5)),
        ("/", [timedelta(hours=1), timedelta(minutes=15)], 4.0),
        ("+", [AUTUMN, timedelta(days=4_000_000)], None),
        ("minute", [timedelta(minutes=-75)], -15),
        ("add_period", [AUTUMN, 0, -1], AUTUMN - timedelta(hours=25)),
        ("add_period", [date(2024, 1, 31), 1, 0], date(2024, 2, 29)),
        ("period_end", [AUTUMN, 0, 1, 0], datetime(2026, 10, 25, 23, tzinfo=UTC)),
        ("from_unixtime", [AUTUMN.timestamp()], AUTUMN),
        ("from_unixtime", [2**62], None),
        ("to_timestamp_ltz", [round(AUTUMN.timestamp() * 1000), 3], AUTUMN),
        (
            "date_format",
            [AUTUMN, "EEE d MMMM yy 'at' h:mm:ss.SSS a XXX"],
            "Sun 25 October 26 at 2:05:09.120 PM +01:00",
        ),
        ("date_format", [AUTUMN, "%Y-%m-%dT%H:%i:%s 100%%"], "2026-10-25T14:05:09 100%"),
        ("to_timestamp", ["25/oct/26 2:05:09.12 pm", "dd/MMM/yy h:mm:ss.SS a"], AUTUMN),
        ("date_parse", ["31.02.2026", "%d.%m.%Y"], None),
        ("to_date", ["20260301", "yyyyMMdd"], date(2026, 3, 1)),
        ("production_time", [AUTUMN], AUTUMN),
    ],
)
def test_single_values(name, args, expected):
    assert value_of(name, *args, zone=PARIS) == about(expected)


@pytest.mark.parametrize(
    ("values", "target", "expected"),
    [
        (["1", " +07 ", "-9223372036854775808"], BIGINT, [1, 7, -(2**63)]),
        (["9223372036854775808", "1.5", "0x1", "", "-", "9" * 40, None], BIGINT, [None] * 7),
        (["1e3", ".5", "-2.", "1,5", "1e999", "nan"], DOUBLE, [1000, 0.5, -2, None, None, None]),
        (["TRUE", "no", "2"], BOOLEAN, [True, False, None]),
        ([2.5, -2.5, 1e19, float("nan")], BIGINT, [3, -3, None, None]),
        ([1.0, -0.25, 1e30], TEXT, ["1.0", "-0.25", "1e+30"]),
        (["2026-10-25 14:05:09.12", "2026-10-25T08:05:09,120000999-0500"], TIMESTAMP, [AUTUMN] * 2),
        (["2026-02-30", "2026-01-01 25:00", "0000-01-01", "soon", "", None], TIMESTAMP, [None] * 6),
        (["2026-03-01", "2026-03-01T23:59:00-05:00"], DATE, [date(2026, 3, 1)] * 2),
        (["9999-12-31", "0000-12-31"], DATE, [date(9999, 12, 31), None]),
        ([date(2026, 10, 25)], TIMESTAMP, [datetime(2026, 10, 24, 22, tzinfo=UTC)]),
        (
            [AUTUMN, AUTUMN.replace(hour=0, second=0, microsecond=0), AUTUMN.replace(microsecond=10), None],
            TEXT,
            [
                "2026-10-25T14:05:09.120+01:00",
                "2026-10-25T02:05:00+02:00",
                "2026-10-25T14:05:09.000010+01:00",
                None,
            ],
        ),
        ([[1], None, []], pa.list_(TEXT), [["1"], None, []]),
    ],
)
def test_casts(values, target, expected):
    assert over(lambda column: cast(column, target, PARIS), values) == expected


def test_json_reads_back():
    texts = ['say "hi"\\', "".join(map(chr, range(0x30))), "é\u2028😀", "", None]
    rows = [{"a": [1.5, None, float("inf")], "b": {"c": text}} for text in texts[:-1]] + [None]
    keys = [literal(key) for key in ('k"', "row", "at")]
    found = over(
        lambda *columns: call(
            "to_json", [arg for pair in zip(keys, columns, strict=True) for arg in pair], PARIS
        ),
        *(texts, rows, [AUTUMN] * 5),
    )
    assert [json.loads(text) for text in found] == [
        {'k"': text, "row": row and row | {"a": [1.5, None, None]}, "at": "2026-10-25T14:05:09.120+01:00"}
        for text, row in zip(texts, rows, strict=True)
    ]


@pytest.mark.parametrize(
    "name", sorted({*evaluation.LIBRARY, "if", "case", "to_json", "date"} - {"same_items", "hop_bound"})
)
def test_an_untyped_null_is_taken_or_refused_cleanly(name):
    accepted = 0
    for count in range(1, 6):
        try:
            found = over(lambda column, count=count: call(name, [column] * count), pa.nulls(2))
        except ProgramError:
            continue
        accepted += 1
        assert found[0] == found[1]
    assert accepted


S, X, T = Column(TEXT, "s"), Column(DOUBLE, "x"), Column(TIMESTAMP, "t")


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("sqroot", [X], 'no function "sqroot". Did you mean "sqrt"?'),
        ("lower", [X], '"lower" cannot take (DOUBLE). It takes (TEXT).'),
        ("round", [], "It takes (BIGINT[, BIGINT]) or (DOUBLE[, BIGINT])."),
        ("<", [S, X], "Cannot compare TEXT and DOUBLE."),
        ("<", [Column(INTERVAL, "i"), literal(5)], "INTERVAL '5' SECOND"),
        ("<", [T, literal("noon")], "'noon' is not a TIMESTAMP."),
        ("case", [X, S, S], "must be BOOLEAN, not DOUBLE"),
        ("if", [literal(True), S, X], "TEXT and DOUBLE have no type in common"),
        ("regexp_like", [S, literal("(a")], "Invalid regular expression"),
        ("regexp_extract", [S, literal("(a)"), literal(2)], "no group 2"),
        ("like", [S, literal("a!"), literal("!")], "must be followed by"),
        ("lpad", [S, literal(10**9)], "from 0 to 1,000"),
        ("date_trunc", [literal("mounth"), T], 'Did you mean "month"?'),
        ("date_format", [T, literal("yyyy-QQ")], "no letter Q"),
        ("field", [Column(pa.struct([("volts", DOUBLE)]), "r"), literal("volt")], 'Did you mean "volts"?'),
    ],
)
def test_bad_calls_say_what_is_wrong(name, args, message):
    with pytest.raises(ProgramError) as error:
        call(name, args)
    assert message in str(error.value)


def test_constants_are_folded():
    assert call("+", [literal(1), call("neg", [literal(0.5)])]) == Literal(DOUBLE, 0.5)
    assert cast(literal("1970-01-01 01:00:01"), TIMESTAMP, PARIS) == Literal(TIMESTAMP, 1_000_000)
    assert common_type([NULL, BIGINT, DOUBLE]) == DOUBLE


def test_a_null_condition_does_not_hold():
    batch = pa.record_batch({"x": [200.0, None, 230.0]})
    low = call("<", [X, literal(207)])
    assert holds(low, batch).to_pylist() == [True, False, False]
    assert holds(call("not", [low]), batch).to_pylist() == [False, False, True]
    assert holds(Literal(NULL, None), batch).to_pylist() == [False] * 3


def test_a_prepared_expression_is_forgotten_with_its_tree():
    expr = call("substring", [S, call("length", [S])])
    evaluate(expr, pa.record_batch({"s": ["a"]}))
    identity = id(expr)
    assert identity in evaluation._prepared
    del expr
    gc.collect()
    assert identity not in evaluation._prepared


@pytest.mark.parametrize(
    "function",
    [
        lambda values: values,
        lambda values: pa.chunked_array([values[:1], values[1:]]),
        lambda values: values.to_numpy(zero_copy_only=False).astype(np.float32),
        lambda values: values.to_pylist(),
    ],
)
def test_a_python_function_may_return_any_kind_of_array(function):
    assert over(lambda column: python_call("f", function, DOUBLE, [column]), [1, None]) == [1.0, None]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda values: 1 / 0, "f raised ZeroDivisionError"),
        (lambda values: [1], "f returned 1 values for 2 rows"),
        (lambda values: ["1", "2"], "must return BIGINT values: it returned TEXT"),
        (lambda values: [1.5, 2], "must return BIGINT"),
        (lambda values: 7, "one int"),
    ],
)
def test_a_faulty_python_function_is_named(function, message):
    with pytest.raises(DataError, match=message):
        over(lambda column: python_call("f", function, BIGINT, [column]), [1, 2])


def test_the_manual_names_every_function():
    manual = (Path(__file__).parents[2] / "docs" / "functions.md").read_text()
    names = [*function_names(), *aggregate_names()]
    assert [name for name in names if not re.search(rf"`{name}[`(]|`{name.upper()}\(", manual)] == []
