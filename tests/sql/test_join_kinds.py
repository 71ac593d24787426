"""SEMI, ANTI and ASOF joins against their definitions."""

import operator
import random
from collections import Counter

import pyarrow as pa
import pytest

from tests.sql.programs import at, kinds, refusal, rows

COLUMNS = "(ts TIMESTAMP, k TEXT, v BIGINT, id BIGINT)"
STREAMS = f"CREATE STREAM use {COLUMNS}; CREATE STREAM t {COLUMNS};"
REVERSED = f"CREATE STREAM t {COLUMNS}; CREATE STREAM use {COLUMNS};"
TABLE = f"CREATE STREAM use {COLUMNS}; CREATE TABLE t {COLUMNS};"
SIGNS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
CONDITIONS = {
    "USING (k)": lambda a, b: same_key(a, b),
    "ON use.k = t.k AND use.v < t.v": lambda a, b: (
        same_key(a, b) and None not in (a[2], b[2]) and a[2] < b[2]
    ),
    "ON use.v = 1 AND t.v = 2": lambda a, b: a[2] == 1 and b[2] == 2,
    "ON use.k = t.k OR t.v = 0": lambda a, b: same_key(a, b) or b[2] == 0,
}


def same_key(a, b):
    return a[1] is not None and a[1] == b[1]


def sides(seed):
    """Rows of (seconds, k, v, id), with ties and NULLs."""
    chance = random.Random(seed)
    return [
        [
            (chance.randrange(40), chance.choice(["a", "b", None]), chance.choice([0, 1, 2, None]), n)
            for n in ids
        ]
        for ids in (range(30), range(chance.choice([3, 25])))
    ]


def run(sql, left, right):
    schema = pa.schema({"ts": pa.timestamp("us", "UTC"), "k": pa.string(), "v": pa.int64(), "id": pa.int64()})
    use, t = (
        pa.Table.from_pylist(
            [dict(zip(schema.names, (at(s), *rest), strict=True)) for s, *rest in side], schema
        )
        for side in (left, right)
    )
    return Counter(rows(sql, use=use, t=t, until=at(100)))


@pytest.mark.parametrize("words", ["SEMI", "ANTI", "LEFT SEMI", "left anti"])
@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("declarations", [TABLE, STREAMS, REVERSED], ids=["table", "streams", "reversed"])
def test_semi_and_anti_joins(words, condition, declarations):
    limit, clause = (99, "") if declarations == TABLE else (4, "WITHIN 4 SECONDS")
    left, right = sides(words + condition + declarations)
    expected = [
        a
        for a in left
        if any(CONDITIONS[condition](a, b) and abs(a[0] - b[0]) < limit for b in right) == ("SEMI" in words)
    ]
    sql = f"{declarations} SELECT * FROM use {words} JOIN t {condition} {clause}"
    assert run(sql, left, right) == Counter(expected)


@pytest.mark.parametrize("word", ["SEMI", "ANTI"])
@pytest.mark.parametrize(("low", "high"), [(0, 3), (-3, 0), (-2, 5), (1, 4)])
def test_semi_and_anti_joins_with_bounds_in_the_condition(word, low, high):
    left, right = sides(low)
    bounds = f"t.ts BETWEEN use.ts + INTERVAL '{low}' SECOND AND use.ts + INTERVAL '{high}' SECOND"
    expected = [
        a
        for a in left
        if any(same_key(a, b) and low <= b[0] - a[0] <= high for b in right) == (word == "SEMI")
    ]
    sql = f"{STREAMS} SELECT * FROM use {word} JOIN t ON t.k = use.k AND {bounds}"
    assert run(sql, left, right) == Counter(expected)


@pytest.mark.parametrize("word", ["SEMI", "ANTI"])
def test_semi_and_anti_joins_with_a_table_of_groups(word):
    left, right = sides(1)
    sums = Counter()
    for _, key, value, _ in right:
        sums[key] += value or 0
    sql = f"""{TABLE} CREATE TABLE g AS SELECT k, sum(v) AS total FROM t GROUP BY k;
        SELECT * FROM use {word} JOIN g ON g.k = use.k AND use.id < g.total"""
    expected = [a for a in left if (a[1] is not None and a[3] < sums[a[1]]) == (word == "SEMI")]
    assert 0 < len(expected) < len(left)
    assert run(sql, left, right) == Counter(expected)


@pytest.mark.parametrize("words", ["ASOF", "ASOF LEFT"])
@pytest.mark.parametrize("sign", SIGNS)
@pytest.mark.parametrize(
    ("declarations", "limit"), [(TABLE, None), (STREAMS, None), (STREAMS, 4), (REVERSED, 4)], ids=range(4)
)
@pytest.mark.parametrize("keyed", [True, False])
def test_asof_joins(words, sign, declarations, limit, keyed):
    sql = f"""{declarations} SELECT use.id, t.ts FROM use {words} JOIN t
        ON {"t.k = use.k AND" * keyed} use.ts {sign} t.ts {f"WITHIN {limit} SECONDS" if limit else ""}"""
    left, right = sides(sql)
    expected = []
    for a in left:
        near = [b for b in right if abs(a[0] - b[0]) < (limit or 99) and (same_key(a, b) or not keyed)]
        times = [b[0] for b in near if SIGNS[sign](a[0], b[0])]
        if times or "LEFT" in words:
            expected.append((a[3], (max if ">" in sign else min)(times, default=None)))
    assert run(sql, left, right) == Counter(expected)


@pytest.mark.parametrize("declarations", [TABLE, STREAMS, TABLE[:-1] + " KEY k VALID FROM ts;"])
@pytest.mark.parametrize("condition", ["USING (k, ts)", "ON t.ts <= use.ts AND use.k = t.k"])
def test_an_asof_join_takes_the_whole_nearest_row(declarations, condition):
    left, right = [(5, "a", 0, 0), (9, "a", 0, 1)], [(1, "a", 7, 10), (5, "a", None, 11), (6, "a", 8, 12)]
    sql = f"{declarations} SELECT k, use.ts, t.ts, t.v, t.id FROM use ASOF JOIN t {condition}"
    assert list(run(sql, left, right)) == [("a", 5, 5, None, 11), ("a", 9, 6, 8, 12)]


def test_an_asof_join_with_a_table_may_compare_any_values():
    sql = f"{TABLE} SELECT use.id, t.id FROM use ASOF JOIN t ON use.v >= t.v"
    assert list(run(sql, [(0, "a", 15, 0)], [(0, "a", v, v) for v in (0, 10, 20)])) == [(0, 10)]


@pytest.mark.parametrize("join", ["ANTI JOIN t USING (k)", "ASOF LEFT JOIN t USING (k, ts)"])
def test_events_keep_their_time_through_a_lookup(join):
    declarations = TABLE if "ANTI" in join else STREAMS
    sql = f"""{declarations} CREATE STREAM j AS SELECT use.ts FROM use {join};
        SELECT count(*) FROM TUMBLE(TABLE j, DESCRIPTOR(ts), 1 HOUR) GROUP BY window_start"""
    assert "sort" not in kinds(sql)


@pytest.mark.parametrize("word", ["anti", "semi", "asof", "natural", "positional", "outer", "any", "final"])
@pytest.mark.parametrize(
    "query",
    [
        "SELECT t.id FROM use AS {0} JOIN t USING (k)",
        'SELECT t.id FROM use "{0}" JOIN t USING (k)',
        "SELECT t.id FROM use {0} JOIN t ON {0}.k = t.k",
        "SELECT t.id FROM use {0} INNER JOIN t USING (k) ORDER BY {0}.v",
        "SELECT t.id FROM (SELECT * FROM use) {0} LEFT JOIN t USING (k) WHERE {0}.k = 'a'",
        "SELECT t.id FROM use {0} JOIN t USING (k) WHERE priority({0}) = 5",
        "WITH {0} AS (SELECT * FROM use) SELECT t.id FROM {0} JOIN t USING (k)",
    ],
)
def test_the_words_of_joins_are_still_names(word, query):
    right = [(0, "a", 1, 7), (0, "a", 1, 8)]
    assert list(run(TABLE + query.format(word), [(0, "a", 1, 0), (0, "b", 1, 1)], right)) == [(7,), (8,)]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT use.id FROM use ANTI JOIN t anti ON anti.k = use.k",
        "SELECT anti.id FROM use anti ANTI JOIN t USING (k)",
        "SELECT id FROM (SELECT anti.* FROM use anti) ANTI JOIN t USING (k)",
        "SELECT use.id FROM use LEFT JOIN t u ON u.id = 99 ANTI JOIN t ON t.k = use.k",
    ],
)
def test_a_name_elsewhere_does_not_make_the_word_an_alias(query):
    assert list(run(TABLE + query, [(0, "a", 1, 0), (0, "b", 1, 1)], [(0, "a", 1, 7)])) == [(1,)]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (TABLE + "SELECT * FROM use NATURAL JOIN t", "There is no NATURAL JOIN. Name the shared columns"),
        (TABLE + "SELECT * FROM use u POSITIONAL JOIN t", "There is no POSITIONAL JOIN."),
        (TABLE + "SELECT * FROM use OUTER JOIN t USING (k)", "Write LEFT, RIGHT or FULL JOIN."),
        (TABLE + "SELECT * FROM use RIGHT ANTI JOIN t USING (k)", "Swap the two sides."),
        (TABLE + "SELECT * FROM use LEFT INNER JOIN t USING (k)", "There is no LEFT INNER JOIN."),
        (TABLE + "SELECT * FROM use ANY LEFT JOIN t USING (k)", "There is no ANY JOIN."),
        (TABLE + "SELECT t.v FROM use SEMI JOIN t USING (k)", 'Nothing is named "t"'),
        (TABLE + "SELECT * FROM use ASOF JOIN t ON t.k = use.k", "exactly one inequality"),
        (TABLE + "SELECT * FROM use ASOF JOIN t ON t.v < use.v AND t.ts < use.ts", "exactly one inequality"),
        (TABLE + "SELECT * FROM use ASOF JOIN t ON t.v < 3", "exactly one inequality"),
        (TABLE[:-1] + " VALID FROM ts; SELECT * FROM use ASOF JOIN t ON t.ts > use.ts", "hold at its time"),
        (STREAMS + "SELECT * FROM use ASOF JOIN t ON t.v <= use.v WITHIN 1 HOUR", "their events' times"),
        (STREAMS + "SELECT * FROM use ASOF FULL JOIN t USING (ts)", "There is no ASOF FULL JOIN."),
    ],
)
def test_joins_that_are_refused(sql, message):
    assert message in refusal(sql)[0]
