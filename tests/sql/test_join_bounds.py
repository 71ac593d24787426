"""Joins of two streams whose ON bounds the times, without WITHIN."""

import random
from datetime import UTC, datetime, timedelta

import pytest

import gridcep

# The clocks in Paris go back on the second day, which has 25 hours.
START = datetime(2026, 10, 24, tzinfo=UTC)


def events(seed):
    chance = random.Random(seed)
    return [{"ts": START + timedelta(hours=chance.randrange(72)), "n": n} for n in range(40)]


def pairs(join):
    sql = f"SELECT a.n AS a, b.n AS b FROM a {join}"
    found = gridcep.query(sql, a=events(1), b=events(2), timezone="Europe/Paris", until="2027-01-01")
    return sorted(map(str, found.to_pylist()))


@pytest.mark.parametrize(
    "condition",
    [
        "b.ts BETWEEN a.ts AND a.ts + INTERVAL '2' HOUR",
        "b.ts BETWEEN a.ts - 5 HOURS AND a.ts - 3 HOURS",
        "a.ts < b.ts AND b.ts - a.ts < 3 HOURS AND a.n <> b.n",
        "b.ts >= a.ts AND b.ts <= a.ts + 1 DAY",
        "a.ts = b.ts",
    ],
)
@pytest.mark.parametrize("kind", ["INNER", "FULL"])
def test_the_implied_limit_cuts_off_no_pair(kind, condition):
    join = f"{kind} JOIN b ON {condition}"
    assert pairs(join) == pairs(f"{join} WITHIN 10 DAYS") != []


@pytest.mark.parametrize("condition", ["a.n = b.n", "b.ts > a.ts", "b.ts = a.ts OR a.n = 1"])
def test_a_join_without_a_limit_finds_all_pairs(condition):
    assert pairs(f"JOIN b ON {condition}") == pairs(f"JOIN b ON {condition} WITHIN 10 DAYS") != []
