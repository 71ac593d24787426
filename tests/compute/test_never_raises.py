"""Whatever passes the type check evaluates without an exception or a warning, on any data."""

import math
import random

import pyarrow as pa
import pytest

from gridcep.compute.calendar import EARLIEST, LATEST
from gridcep.compute.evaluate import LIBRARY, evaluate
from gridcep.compute.functions import call, cast, function_names
from gridcep.compute.signatures import Generic
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Column, Literal
from gridcep.model.types import BIGINT, BOOLEAN, DATE, DOUBLE, INTERVAL, NULL, TEXT, TIMESTAMP

pytestmark = pytest.mark.filterwarnings("error")

_WHOLE = [0, 1, -1, 3, -19, 400, -400, 2**31, 2**63 - 1, -(2**63)]
AWKWARD = {
    BIGINT: _WHOLE,
    INTERVAL: _WHOLE,
    DOUBLE: [0.0, -1.5, 1e308, -1e308, 5e-324, math.inf, -math.inf, math.nan],
    TEXT: [
        "",
        "é€",
        "\\",
        "(",
        "x*",
        "$9",
        "$1",
        "%",
        "\0",
        "year",
        "hour",
        "yyyy yy",
        "'",
        "\\C",
        "0000-00-00",
    ],
    BOOLEAN: [True, False],
    TIMESTAMP: [0, -1, EARLIEST, LATEST],
    DATE: [0, -719_162, 2_932_896],
    NULL: [],
    pa.list_(TEXT): [[], [None], ["a", "é"]],
    pa.list_(NULL): [[], [None]],
    pa.struct([("year", DOUBLE)]): [{"year": None}, {"year": math.nan}],
}
INTERNAL = {"places_where", "places_by", "items_at", "period_start", "period_end", "hop_bound", "from_micros"}


def evaluates(chance, build, types):
    """False if the call is refused."""
    values = [[*AWKWARD[kind], None] for kind in types]
    arrays = {f"c{i}": pa.array(chance.choices(values[i], k=12), kind)[2:] for i, kind in enumerate(types)}
    args = [
        Literal(kind, chance.choice(values[i]))
        if chance.random() < 0.4 and not pa.types.is_nested(kind)
        else Column(kind, f"c{i}")
        for i, kind in enumerate(types)
    ]
    try:
        expr = build(args, chance.choice(["UTC", "Europe/Paris"]))
    except ProgramError:
        return False
    result = evaluate(expr, pa.record_batch(arrays | {"rows": range(10)}))
    result.validate(full=True)
    assert (result.type, len(result)) == (expr.type, 10), expr
    return True


@pytest.mark.parametrize("name", sorted({*LIBRARY, *function_names(), "case", "field", "extract"} - INTERNAL))
def test_functions(name):
    chance = random.Random(name)
    shapes = [chance.choices(list(AWKWARD), k=chance.randint(0, 3)) for _ in range(40)]
    for signature in LIBRARY.get(name, []) * 12:
        generic = chance.choice(list(AWKWARD))
        shapes.append([generic if isinstance(kind, Generic) else kind for kind in signature.parameters])
    accepted = [evaluates(chance, lambda args, zone: call(name, args, zone), shape) for shape in shapes]
    assert any(accepted) or name not in LIBRARY


@pytest.mark.parametrize("target", AWKWARD, ids=str)
def test_casts(target):
    chance = random.Random(0)
    accepted = [
        evaluates(chance, lambda args, zone: cast(args[0], target, zone), [s]) for s in [*AWKWARD] * 4
    ]
    assert any(accepted)
