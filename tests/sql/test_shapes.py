"""UNNEST, UNPIVOT, set operations, grouping sets and everyday spelling, against DuckDB."""

import random

import pytest

import gridcep
from gridcep.sql.parameters import with_parameters
from tests.sql import duck
from tests.sql.programs import METERS, readings, refusal, rows

JSON = """'{"a": {"b": [1, "xé", null]}, "n": ' || n || '}'"""


@pytest.mark.parametrize(
    ("sql", "streams"),
    [
        ("SELECT id, w, i FROM a CROSS JOIN UNNEST(split(s, ' ')) WITH ORDINALITY AS u(w, i)", True),
        ("SELECT id, x FROM a LEFT JOIN UNNEST(ARRAY[n, g]) AS u(x) ON x > 1", True),
        ("SELECT k, ts, sum(x) FROM a, UNNEST(ARRAY[n, g]) u(x) GROUP BY ALL", True),
        ("SELECT id, what, x FROM a UNPIVOT (x FOR what IN (n, g AS grp))", True),
        ("SELECT k, x FROM (SELECT k, n, v FROM a) UNPIVOT INCLUDE NULLS (x FOR what IN (n, v))", True),
        ("SELECT id, unnest([n, g]) + 1, unnest(split(s, ' ')) FROM a", True),
        ("SELECT n * 2 AS twice, epoch(ts), date_part('second', ts) FROM a WHERE twice > 2", True),
        (
            "SELECT k, list(n ORDER BY id) FILTER (WHERE v > 1), list(1) FILTER (WHERE v > 1) FROM a "
            "GROUP BY k",
            False,
        ),
        ("SELECT k, n FROM a EXCEPT SELECT k, n FROM b", False),
        ("SELECT k FROM a EXCEPT ALL SELECT k FROM b", False),
        ("SELECT ts, k FROM a INTERSECT SELECT ts, k FROM b", True),
        ("SELECT n FROM a INTERSECT ALL SELECT v FROM b", False),
        (
            "SELECT id FROM a UNION ALL SELECT n FROM a INTERSECT SELECT g FROM b EXCEPT SELECT 3 FROM b",
            False,
        ),
        ("SELECT k, g, grouping(k, g), count(k), sum(v) FROM a GROUP BY ROLLUP (k, g)", False),
        (
            "SELECT k, g, max(n) FROM a GROUP BY date_trunc('minute', ts), CUBE (k, g) HAVING count(*) > 1",
            True,
        ),
        ("SELECT k || s, n, count(*) FROM a GROUP BY GROUPING SETS ((k, s), n, ()) ORDER BY 3", False),
        ("SELECT * EXCLUDE (ts, s) REPLACE (n + 1 AS n) FROM (SELECT ts, s, n, k FROM a)", True),
        ("SELECT n::DOUBLE / 4, -n::TEXT::BIGINT < 2, n * 2 AS twice, twice + 1 FROM a", True),
        ("SELECT n & 6, n | id, xor(n, id), ~n, id << 2, n >> 1, (id & 1) = 1, bit_count(n) FROM a", True),
        ("SELECT s ILIKE 'X%', s NOT ILIKE '%ENOUGH%', hex(n), hex(s) FROM a", True),
        (
            "SELECT format('{}: {:.2f} {{{:>6}}}', k, v, s), printf('%05d %-3s|%3s %x%%', n, k, k, id) "
            "FROM a",
            True,
        ),
        (
            f"SELECT j->>'n', json_extract(j, '$.a'), (j->'a')->>'$.b[1]', j->>'$.a.b[2]', j->>'$.c' FROM "
            f"(SELECT {JSON} AS j FROM a)",
            True,
        ),
    ],
)
def test_queries(sql, streams):
    chance = random.Random(sql)
    assert duck.check(sql, chance, streams=streams, a=duck.events(chance, 30), b=duck.events(chance, 20))


def value(expression, before=""):
    return rows(f"{before} SELECT {expression} FROM m", m=readings((0, "a", 2.0)))[0]


def test_codes():
    assert value("to_base64(meter || 'é'), from_base64('YcOp'), from_hex('61'), from_base64('?')") == (
        "YcOp",
        "aé",
        "a",
        None,
    )
    assert value("from_base(substr(hex(from_base64('AP8Q')), 3, 4), 16), to_base64(from_hex('00ff10'))") == (
        0xFF10,
        "AP8Q",
    )
    assert value("json_value('{', '$.a'), split_index('a/b', '/', 1), 1 << 63, format('%.1f%%', v)") == (
        None,
        "b",
        None,
        "2.0%",
    )


def test_unnest_spreads_rows_into_their_fields_and_pads_the_shorter_array():
    events = [{"phases": [{"volts": 230, "amps": 1}, {"volts": 229, "amps": 2}], "tags": ["a"]}]
    assert rows("SELECT p.volts * amps FROM e, UNNEST(phases) p", e=events) == [(230,), (458,)]
    assert rows("SELECT p.amps, t FROM e, UNNEST(phases, tags) u(p, t)", e=events) == [(1, "a"), (2, None)]


def test_macros_and_views():
    before = """CREATE MACRO per_unit(x, base) AS x / base; CREATE MACRO rms(x) AS sqrt(avg(per_unit(x, 4)
        * x));
        CREATE VIEW doubled AS SELECT v * 2 AS x FROM m;"""
    table = gridcep.query(before + "SELECT rms(x + 2) FROM doubled", m=readings((0, "a", 2.0)))
    assert table.to_pylist() == [{"rms(x + 2)": 3.0}]


def test_words_that_were_names_still_are():
    sql = (
        "SELECT max(v) AS exclude, all FROM (SELECT v, meter AS all, v unnest, v ilike FROM m unpivot) "
        "view GROUP BY all"
    )
    assert rows(sql, m=readings((0, "a", 2.0))) == [(2.0, "a")]
    assert rows("SELECT CAST(NULL AS ARRAY<ARRAY<INT>>) FROM m", m=readings((0, "a", 2.0))) == [(None,)]


def test_a_parameter_is_one_constant():
    text = "SELECT 1-:n, :name, :id, ts - :wait < ts, ':n' /* :none */ FROM m"
    values = {"N": "-2", "name": "it's'; --", "id": "007", "wait": "5 minutes"}
    assert rows(with_parameters(text, "q", values), m=readings((0, "a", 2.0))) == [
        (3, "it's'; --", "007", True, ":n")
    ]
    with pytest.raises(gridcep.Error, match="Give --param name=VALUE"):
        with_parameters(text, "q", {"n": "1"})
    with pytest.raises(gridcep.Error, match="has no :other"):
        with_parameters(text, "q", values | {"other": "1"})


BOMB = "".join(f"CREATE MACRO f{n + 1}(x) AS f{n}(f{n}(x));" for n in range(30))


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("SELECT 1 FROM m, UNNEST(v)", "takes an ARRAY"),
        ("SELECT 1 FROM m UNPIVOT (x FOR c IN (v, meter))", "DOUBLE"),
        ("SELECT * EXCLUDE (volts) FROM m", 'no column "volts"'),
        ("SELECT grouping(v) FROM m GROUP BY ROLLUP (n)", "keys of GROUP BY"),
        ("SELECT 1 FROM m GROUP BY CUBE (v, n, ts, meter, kind, v + 1, n + 1)", "64 groupings"),
        ("SELECT format('{} {}', v) FROM m", "stands for no value"),
        ("SELECT format('{:d}', v) FROM m", "no format"),
        ("SELECT json_value(meter, '$.a[*]') FROM m", "JSON path"),
        ("SELECT :limit FROM m", "--param"),
        ("CREATE MACRO f(x) AS f(x); SELECT f(1) FROM m", "calls itself"),
        ("CREATE MACRO f(x) AS x; SELECT f() FROM m", "Write f(x)"),
        (f"CREATE MACRO f0(x) AS x + x; {BOMB} SELECT f30(v) FROM m", "too large"),
    ],
    ids=lambda value: value[:40],
)
def test_refusals(sql, said):
    assert said in refusal(METERS + sql)[0]
