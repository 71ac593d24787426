"""Damaged programs give a plan that runs, or an error with a place, and nothing else."""

import contextlib
import random
import re

import pyarrow as pa
import pytest

import gridcep
from gridcep.model.errors import DataError
from tests.sql.programs import at

HEAD = "CREATE STREAM m (ts TIMESTAMP, k TEXT, v DOUBLE, n BIGINT, r ROW(x INT), a ARRAY(INT))"
DATA = pa.table(
    {
        "ts": [at(0), at(1), at(1), at(70)],
        "k": ["a", None, "a", "a"],
        "v": [1.0, 2.0, None, 0.5],
        "n": [3, 0, 1, None],
        "r": [{"x": 1}, None, {"x": None}, {"x": 2}],
        "a": [[1], [], None, [2, 3]],
    }
)
PROGRAMS = [
    "; SELECT DISTINCT k, r.x + a[1] AS y FROM m WHERE v BETWEEN 0 AND 2 OR k LIKE 'a%' ORDER BY 1 DESC "
    "LIMIT 3",
    "; SELECT CASE n WHEN 1 THEN 'x' ELSE k END, CAST(v AS TEXT), ts + 1 DAY, n IN (1, NULL), m.* FROM m",
    "; SELECT EXTRACT(HOUR FROM ts), TRIM(BOTH 'a' FROM k), ARRAY[n], v IS NOT NULL, DATE '2026-01-01' "
    "FROM m",
    "TIME ts LATENESS 1 s PRIORITY n + 1 PRODUCER k ID n; SELECT producer(m), priority(), evidence() FROM m",
    "PRIORITY n; SELECT k, evidence(), count(*) FILTER (WHERE v > 1) FROM m GROUP BY k HAVING max(n) > 0",
    "; SELECT k, window_start, avg(v) FROM TABLE(HOP(TABLE m, DESCRIPTOR(ts), 1 MINUTE, 2 MINUTES)) "
    "WHERE n >= 0 GROUP BY k, window_start, window_end QOS latency <= 20 ms AND priority = 1 ON "
    "OVERLOAD SHED",
    "; SELECT * FROM TABLE(SESSION(TABLE m PARTITION BY k, DESCRIPTOR(ts), INTERVAL '5' SECOND)) w",
    "; SELECT window_time, last(v) FROM TUMBLE(TABLE m PARTITION BY (k), DESCRIPTOR(ts), 2 EVENTS) "
    "GROUP BY window_time, k QUALITY accuracy < CASE WHEN v > 1 THEN 2 ELSE 5 END AND latency <= 2 SECONDS",
    "; WITH u (b, c) AS (SELECT ts, n FROM m UNION ALL SELECT ts, v FROM m) SELECT c FROM u UNION "
    "SELECT n FROM m",
    "PRIORITY n; SELECT *, evidence() FROM m MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts, n "
    "MEASURES A.ts AS t, "
    "count(B.*) AS c, LAST(U.v, 1) AS w AFTER MATCH SKIP TO NEXT ROW PATTERN (A (B | C)*? C{1,2}) "
    "WITHIN 2 MINUTES "
    "SUBSET U = (A, B) DEFINE B AS v > PREV(FIRST(A.v), 2), C AS sum(n) > 0) AS x",
    "; CREATE STREAM d AS SELECT * FROM m MATCH_RECOGNIZE (ORDER BY v DESC MEASURES CLASSIFIER() AS c, "
    "FINAL max(n) AS z, MATCH_NUMBER() AS i ALL ROWS PER MATCH PATTERN (^ PERMUTE(A, {- B -}) ()? $?) "
    "DEFINE A AS r.x = 1); SELECT c, event_type(), reception_time() IS NULL FROM (SELECT * FROM d) q",
]
ODD = [
    "NULL",
    "*",
    "''",
    '""',
    '"$time"',
    "1e999",
    "99999999999999999999",
    "0",
    "-",
    "'",
    "/*",
    "\0",
    "\u201c",
]


def tokens(text):
    return re.findall(r"'[^']*'|\{-|-\}|[<>]=|\w+(?:\.\d+)?|\S", text)


def damaged(chance, words):
    program = tokens(chance.choice(PROGRAMS))
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        start = chance.randrange(len(program))
        other = tokens(chance.choice(PROGRAMS))
        cut = chance.randrange(len(other))
        names = [index for index, word in enumerate(program) if word.islower() or word.isdigit()]
        if names and chance.random() < 0.6:
            program[chance.choice(names)] = chance.choice([*ODD[:8], *(w for w in words if w.islower())])
        else:
            new = chance.choice([[], [chance.choice(words)], other[cut : cut + chance.randint(1, 8)]])
            program[start : start + chance.choice([0, 1, 1, 3])] = new or [" "]
    return f"{HEAD} {' '.join(program)}"


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_undamaged_programs_run(program):
    assert gridcep.query(f"{HEAD} {program}", m=DATA).num_columns > 0


def test_damaged_programs(seed=1, count=600):
    chance = random.Random(seed)
    words = [*ODD, *(word for program in PROGRAMS for word in tokens(program))]
    ran = 0
    for _ in range(count):
        program = damaged(chance, words)
        try:
            with contextlib.suppress(DataError):
                gridcep.query(program, m=DATA)
            ran += 1
        except gridcep.Error as error:
            assert error.line or "no query" in error.message or "no input" in error.message, program
        except Exception as error:
            error.add_note(program)
            raise
    assert ran > count // 20
