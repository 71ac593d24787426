import random

import numpy as np
import pyarrow as pa
import pytest

from gridcep.compute.accumulators import Accumulators
from gridcep.compute.aggregates import aggregate
from gridcep.compute.evaluate import evaluate
from gridcep.compute.ranges import aggregate_ranges
from gridcep.model import state
from gridcep.model.errors import ProgramError
from gridcep.model.expr import Column, Literal
from gridcep.model.types import DOUBLE, TEXT
from tests.compute.samples import AGGREGATES, about, as_batch, random_rows, typed
from tests.reference import aggregates as reference


def over_ranges(agg, batch, starts, ends):
    result = aggregate_ranges(
        agg, [evaluate(arg, batch) for arg in agg.args], np.array(starts), np.array(ends)
    )
    assert result.type == agg.type
    return result.to_pylist()


def both_ways(name, values, *settings):
    batch = pa.record_batch({"v": values})
    agg = aggregate(name, [Column(batch.schema.field(0).type, "v"), *settings])
    running = Accumulators([agg])
    running.update(np.zeros(len(values)), batch)
    (result,) = over_ranges(agg, batch, [0], [len(values)])
    assert running.results(np.zeros(1))[0].to_pylist() == [result]
    return result


@pytest.mark.parametrize("spec", AGGREGATES, ids=str)
def test_ranges_agree_with_the_reference(spec):
    chance = random.Random(str(spec))
    rows = random_rows(chance, 20)
    ranges = [(3, end) for end in range(3, 21)] + [sorted(chance.choices(range(21), k=2)) for _ in range(30)]
    expected = [about(reference.aggregate(*spec, rows[start:end])) for start, end in ranges]
    assert over_ranges(typed(*spec), as_batch(rows), *zip(*ranges, strict=True)) == expected
    assert over_ranges(typed(*spec), as_batch([]), [0], [0]) == [reference.aggregate(*spec, [])]
    assert over_ranges(typed(*spec), as_batch(rows), [], []) == []


@pytest.mark.parametrize("seed", range(3))
def test_running_groups_agree_with_the_reference(seed):
    chance = random.Random(seed)
    aggregates = [typed(*spec) for spec in AGGREGATES]
    running, groups = Accumulators(aggregates), {slot: [] for slot in (0, 1, 2, 40)}
    for _ in range(12):
        rows = random_rows(chance, chance.choice([1, 3, 12]))
        slots = chance.choices(list(groups), k=len(rows))
        running.update(np.array(slots), as_batch(rows))
        for slot, row in zip(slots, rows, strict=True):
            groups[slot].append(row)
        if chance.random() < 0.4:
            saved = state.encode({"values": running.save(np.array(list(groups)))})
            running, moved = Accumulators(aggregates), chance.sample(list(groups), len(groups))
            running.load(np.array(moved), state.decode(saved)["values"])
            groups = dict(zip(moved, groups.values(), strict=True))
        asked = chance.sample(list(groups), 3)
        for spec, result in zip(AGGREGATES, running.results(np.array(asked)), strict=True):
            assert result.to_pylist() == [about(reference.aggregate(*spec, groups[s])) for s in asked], spec
        running.clear(np.array(asked[:1]))
        groups[asked[0]] = []
    running.clear(np.array(list(groups)))
    assert running.held() == 0


def test_a_whole_sum_is_exact_or_null():
    assert both_ways("sum", [2**63 - 1, 5, -6]) == 2**63 - 2
    assert both_ways("sum", [2**63 - 1, 1]) is None
    assert both_ways("avg", [2**62] * 4) == 2.0**62


def test_deviation_survives_a_large_mean():
    assert both_ways("stddev", [1e12 + 1, 1e12 + 2, 1e12 + 3]) == 1.0


def test_percentiles_interpolate():
    assert both_ways("percentile", [40, 10, None, 20, 30, 50], Literal(DOUBLE, 0.9)) == pytest.approx(46)


def test_rows_and_untyped_nulls_can_be_picked():
    assert both_ways("last_value", [{"a": [1]}, {"a": [2]}, None]) == {"a": [2]}
    assert [both_ways(name, [None]) for name in ("max", "first", "sum", "count")] == [None, None, None, 0]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("sum", [Column(TEXT, "s")], '"sum" cannot take TEXT. It takes BIGINT or DOUBLE or INTERVAL.'),
        ("max_by", [Column(TEXT, "s")], "takes 2 arguments, not 1"),
        ("percentile", [Column(DOUBLE, "x"), Literal(DOUBLE, 95.0)], "from 0 to 1"),
        ("stdev", [], 'Did you mean "stddev"'),
    ],
)
def test_bad_aggregates_are_refused(name, args, message):
    with pytest.raises(ProgramError, match=message):
        aggregate(name, args)
