"""Functions of one earlier row are computed for whole batches, with the answers of row-by-row calls."""

import random

import pytest

import gridcep
from gridcep.matcher import bytecode, registers


def matches(condition):
    chance = random.Random(7)
    events = [
        {"ts": f"2026-01-{1 + n // 24:02}T{n % 24:02}:00", "s": chance.choice(["a", "A", "b", None])}
        for n in range(200)
    ]
    sql = f"""SELECT * FROM e MATCH_RECOGNIZE (ORDER BY ts MEASURES FIRST(ts) AS began, count(*) AS n
        PATTERN (A? B+) DEFINE A AS s = 'a', B AS {condition})"""
    return gridcep.query(sql, e=events).to_pylist()


@pytest.mark.parametrize(
    ("condition", "compiled"),
    [
        ("upper(B.s) = upper(A.s)", True),
        ("day(B.ts) = day(FIRST(ts)) AND lower(PREV(s)) <> 'b'", True),
        ("B.ts < A.ts + INTERVAL '1' DAY AND NEXT(s) LIKE '_'", True),
        ("upper(LAST(B.s, 1)) IS NULL", True),
        # This has a value even where A has no row.
        ("concat_ws('', A.s, 'b') = B.s", False),
    ],
)
def test_a_function_of_one_row(condition, compiled, monkeypatch):
    fall_back, slow = bytecode.Assembler._fall_back, []
    monkeypatch.setattr(bytecode.Assembler, "_fall_back", lambda *args: slow.append(args) or fall_back(*args))
    found = matches(condition)
    assert (not slow) == compiled
    monkeypatch.setattr(registers, "_as_navigation", lambda call: None)
    assert found == matches(condition) != []
