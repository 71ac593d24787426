"""The compiled evaluator and the cells must agree with the vectorised evaluator, awkward values included."""

import datetime
import itertools
import math

import pyarrow as pa
import pytest

from gridcep.compute.evaluate import evaluate
from gridcep.compute.functions import call, cast
from gridcep.matcher.bytecode import _REAL, Assembler, Slot
from gridcep.matcher.cells import Layout, Pool
from gridcep.matcher.kernel import Rows
from gridcep.model.expr import Column, Literal
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP

VALUES = {
    BIGINT: [None, 0, 1, -1, 7, -2, 2**32, 2**63 - 1, -(2**63)],
    DOUBLE: [None, 0.0, -0.0, 1.5, -4.0, 1e308, math.inf, math.nan],
    TEXT: [None, "", "a", "ab", "B", "é"],
    BOOLEAN: [None, False, True],
    TIMESTAMP: [None, -5, 10**15],
    INTERVAL: [None, 0, -3, 60],
    DATE: [None, -1, 20_000],
}
COMPARISONS = ["=", "<>", "<", "<=", ">", ">=", "in", "coalesce", "is_distinct"]
CASES = [
    *itertools.product(COMPARISONS, VALUES),
    *itertools.product([*"+-*/%", "power", "greatest"], [BIGINT, DOUBLE]),
    *[("and", BOOLEAN), ("or", BOOLEAN), ("-", TIMESTAMP), ("+", INTERVAL), ("/", INTERVAL), ("||", TEXT)],
]


def check(make, kind, compiled=False):
    """Evaluates make(x, y) for every pair of values."""
    layout, values = Layout(), pa.array(VALUES[kind], kind)
    assembler = Assembler(layout, 2)
    entry = assembler.add(make(Slot(kind, 0), Slot(kind, 1)))
    assert not (compiled and assembler.falls_back)
    evaluator, cells = assembler.evaluator(Rows(0)), []
    for pair in itertools.product(layout.pool.encode(values), repeat=2):
        evaluator.slots[0], evaluator.slots[1] = pair
        cells.append(evaluator.run(entry))
    pairs = list(itertools.product(VALUES[kind], repeat=2))
    batch = pa.record_batch(
        {name: pa.array([pair[i] for pair in pairs], kind) for i, name in enumerate("xy")}
    )
    expr = make(Column(kind, "x"), Column(kind, "y"))
    actual = layout.pool.decode(pa.array(cells).to_numpy(), expr.type)
    assert list(map(repr, actual)) == list(map(repr, evaluate(expr, batch)))


@pytest.mark.parametrize(("name", "kind"), CASES, ids=str)
def test_operators(name, kind):
    check(lambda x, y: call(name, [x, y]), kind)


@pytest.mark.parametrize("kind", [BIGINT, DOUBLE], ids=str)
@pytest.mark.parametrize("name", ["abs", "neg", "sqrt", "is_null"])
def test_functions_of_one_argument(name, kind):
    check(lambda x, y: call(name, [call("case", [call("<", [x, y]), x, y])]), kind)


@pytest.mark.parametrize("kind", [BIGINT, DOUBLE], ids=str)
@pytest.mark.parametrize("name", ["floor", "ceil", "round", "truncate", "sign", "degrees", "radians"])
def test_exact_functions_are_compiled(name, kind):
    check(lambda x, y: call(name, [call("+", [x, y])]), kind, compiled=True)


@pytest.mark.parametrize("name", [*_REAL[1:-2], "log"])
def test_real_functions_are_compiled(name):
    def digits(x, y):
        # numpy's routines and the C library's may differ in the last place.
        args = [x, y] if name in ("atan2", "power", "log") else [call("/", [x, y])]
        return call("round", [call("atan", [call(name, args)]), Literal(BIGINT, 12)])

    check(digits, DOUBLE, compiled=True)


@pytest.mark.parametrize("name", ["round", "truncate"])
@pytest.mark.parametrize("digits", [-400, -1, 0, 2, 400])
def test_rounding_goes_by_what_was_written(name, digits, monkeypatch):
    monkeypatch.setitem(VALUES, DOUBLE, [*VALUES[DOUBLE], 1.005, -2.675, 0.29, 25.0, -0.5, 2.0**52 + 1])
    check(lambda x, y: call(name, [x, Literal(BIGINT, digits)]), DOUBLE, compiled=True)


def test_conversions_and_scaled_intervals_are_compiled():
    check(lambda x, y: cast(call("-", [x, y]), BIGINT), DOUBLE, compiled=True)
    check(lambda x, y: call("/", [x, y]), INTERVAL, compiled=True)
    for name in "*/":
        check(lambda x, y, name=name: call(name, [Literal(INTERVAL, 7), x]), DOUBLE, compiled=True)


@pytest.mark.parametrize("kind", VALUES, ids=str)
def test_tests_for_equality_are_compiled(kind):
    for name in ("nullif", "is_distinct"):
        check(lambda x, y, name=name: call(name, [x, y]), kind, compiled=True)


@pytest.mark.parametrize("kind", VALUES, ids=str)
@pytest.mark.parametrize("start", range(3))
def test_a_long_list_is_a_set(kind, start):
    items = [Literal(kind, value) for value in VALUES[kind][start::2] * 5 if value == value]
    check(lambda x, y: call("in", [x, *items]), kind, compiled=True)
    check(lambda x, y: call("in", [x, *items, y]), kind, compiled=True)
    assembler = Assembler(Layout(), 1)
    assembler.add(call("in", [Slot(BIGINT, 0), *(Literal(BIGINT, value) for value in range(1000))]))
    assert assembler.add(Slot(BIGINT, 0)) < 5


def test_distance():
    check(lambda x, y: call("distance", [x, y, y, x]), DOUBLE)


@pytest.mark.parametrize("kind", [BIGINT, DOUBLE, TEXT, TIMESTAMP], ids=str)
@pytest.mark.parametrize("name", ["greatest", "least"])
def test_extremes_are_compiled(name, kind):
    check(lambda x, y: call(name, [x, y, x]), kind, compiled=True)


@pytest.mark.parametrize("unit", ["millisecond", "MINUTES", "week"])
def test_differences_of_times_are_compiled(unit):
    check(lambda x, y: call("date_diff", [Literal(TEXT, unit), x, y]), TIMESTAMP, compiled=True)
    check(lambda x, y: call("seconds", [call("-", [x, y])]), TIMESTAMP, compiled=True)


def test_distance_on_the_globe_is_compiled():
    def millimetres(x, y):
        return call("*", [call("geo_distance", [x, y, y, x]), Literal(DOUBLE, 1000.0)])

    check(lambda x, y: call(">", [millimetres(x, y), Literal(DOUBLE, 1.0)]), DOUBLE, compiled=True)
    check(lambda x, y: call("round", [millimetres(x, y)]), DOUBLE)


def test_cells_keep_every_type():
    moment = datetime.datetime(2026, 3, 29, tzinfo=datetime.UTC)
    nested = pa.struct([("at", TIMESTAMP), ("days", pa.list_(DATE)), ("level", DOUBLE)])
    arrays = [pa.array(values * 5, kind).slice(9) for kind, values in VALUES.items()]
    arrays += [pa.array([{"at": moment, "days": [moment.date(), None], "level": math.nan}, None, {}], nested)]
    arrays += [pa.nulls(2, kind) for kind in (NULL, TEXT, nested)]
    pool = Pool()
    for array in arrays:
        assert list(map(repr, pool.decode(pool.encode(array), array.type))) == list(map(repr, array))
