import pytest

import gridcep
from gridcep.sql import limits
from gridcep.sql.compile import parse
from tests.sql.programs import METERS, plan, readings, refusal, rows


def test_an_error_says_where_what_and_what_to_do():
    with pytest.raises(gridcep.Error) as caught:
        plan(METERS + "SELECT *\nFROM m WHERE m.metre = 'a'")
    assert str(caught.value) == (
        'query:3:16: m has no column "metre". Did you mean "meter"?\n'
        "  FROM m WHERE m.metre = 'a'\n"
        "                 ^^^^^"
    )


@pytest.mark.parametrize(
    ("sql", "message", "spot"),
    [
        ("SELCT v FROM m", "Did you mean SELECT?", "SELCT"),
        ("SELECT v FROM m WHER v > 1", "Did you mean WHERE?", "WHER"),
        ("SELECT v FORM m", "Did you mean FROM?", "FORM"),
        ("SELECT v, FROM m", "Remove the comma", "FROM"),
        ("SELECT v FROM m GROUP v", "Expected BY", "v"),
        ("SELECT v FROM m WHERE v == 1", 'Write one "="', "="),
        ("SELECT v FROM m WHERE (v > 1;", '"(" on line 2 is still open', ";"),
        ("SELECT v FROM m WHERE v >", "Expected an expression, but the text ends", ""),
        ("SELECT v FROM m CREATE STREAM x (a INT)", 'End the statement before it with ";"', "CREATE"),
        ("SELECT v FROM m WHERE kind = \u2018a\u2019", "typographic quote", "\u2018"),
        ("SELECT v FROM m WHERE kind = 'a", "no closing quote", "'"),
        ("SELECT * FROM m, m", "its own alias", "m"),
        ('SELECT v FROM m WHERE kind = "open"', "single quotes: 'open'", '"open"'),
        ("SELECT v FROM m WHERE kind > 1", "Cannot compare", "kind > 1"),
        ("SELECT v FROM m WHERE v", "true or false", "v"),
        ("SELECT v FROM m WHERE max(v) > 1", "HAVING", "max(v)"),
        ("SELECT sum(max(v)) FROM m", "cannot stand here", "max(v)"),
        ("SELECT avrg(v) FROM m", 'Did you mean "avg"', "avrg"),
        ("SELECT x.v FROM m", 'Nothing is named "x"', "x"),
        ("SELECT kind, sum(v) FROM m GROUP BY meter", "must be in GROUP BY", "kind"),
        ("SELECT v FROM m ORDER BY 2", "from 1 to 1", "2"),
        ("SELECT a FROM (SELECT v AS a, n AS a FROM m)", "More than one column", "a"),
        (
            "SELECT v FROM m UNION ALL SELECT kind FROM m",
            "column 1 of the UNION is DOUBLE",
            "SELECT kind FROM m",
        ),
        ("SELECT TIMESTAMP '2026-02-30 00:00' FROM m", "no such time", "TIMESTAMP '2026-02-30 00:00'"),
        ("SELECT from_micros(n) FROM m", "no function", "from_micros"),
        ("SELECT PREV(v) FROM m", "MATCH_RECOGNIZE", "PREV(v)"),
        ("SELECT * FROM violation", 'Did you mean "Violations"', "violation"),
        ("CREATE STREAM M (a INT)", "already declared on line 1", "M"),
        ("SELECT v FROM m; SELECT n FROM m", "Only one SELECT", "SELECT n FROM m"),
        ("CREATE STREAM s (a INT, A TEXT)", "appears twice", "A"),
        ("CREATE STREAM s (a DUBLE)", 'Did you mean "DOUBLE"', "DUBLE"),
        ("CREATE STREAM s (a TIMESTAMP, b TIMESTAMP)", "add TIME a", "s"),
        ("CREATE STREAM s (a TEXT) TIME a", "is TEXT", "a"),
        ("CREATE STREAM s (a TIMESTAMP) LATENESS 5 SECNDS", "Did you mean SECONDS?", "SECNDS"),
        ("CREATE STREAM s (a INT) PRIORITY 0", "from 1", "0"),
        ("CREATE STREAM a AS SELECT * FROM b; CREATE STREAM b AS SELECT * FROM A", "a -> b -> a", "A"),
        ("SELECT * FROM TABLE(TUMBLE(TABLE m, DESCRIPTOR(n), 1 DAY))", "need a TIMESTAMP", "n"),
        ("SELECT * FROM TABLE(TUMBLE(TABLE m, DESCRIPTOR(ts), 0 DAYS))", "more than zero", "0 DAYS"),
        (
            "SELECT * FROM HOP(TABLE m, DESCRIPTOR(ts), 1 DAY)",
            "slide, size",
            "HOP(TABLE m, DESCRIPTOR(ts), 1 DAY)",
        ),
        ("SELECT v FROM m QOS latency < 5 ms AND latency > 1 s", "No latency can satisfy", "latency > 1 s"),
        ("SELECT v FROM m QOS priority = 1 AND priority = 2", "No priority", "priority = 2"),
        ("SELECT v FROM m QOS priority = 10", "1, the most urgent, to 9", "priority = 10"),
        ("SELECT v FROM m QOS memory < 1 EVENTS", "No memory", "memory < 1 EVENTS"),
        ("SELECT v FROM m QOS latency >= 5 ms", "no upper limit", "latency >= 5 ms"),
        ("SELECT v FROM m QOS latency <= 5", "like 2000 ms", "5"),
        ("SELECT v FROM m QOS memory <= 5 MB", "like 10000 EVENTS", "5 MB"),
        ("SELECT v FROM m QOS latancy <= 5 ms", 'Did you mean "latency"', "latancy"),
        ("SELECT v FROM m QUALITY accuracy < kind", "number or a duration", "kind"),
    ],
)
def test_refusal(sql, message, spot):
    said, marked = refusal(METERS + sql)
    assert message in said
    assert marked == spot


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        ("PATTERN (A)", "has no columns"),
        ("PATTERN (A) DEFINE A AS v > 1 WITHIN 5 SECONDS", "PATTERN, WITHIN, SUBSET, DEFINE"),
        ("MEASURES v AS x, n AS X PATTERN (A)", "appears twice"),
        ("MEASURES Z.v AS x PATTERN (A)", 'no variable "Z"'),
        ("MEASURES m.v AS x PATTERN (A)", 'no variable "m"'),
        ('MEASURES a.v AS x PATTERN ("a")', 'no variable "a"'),
        ("MEASURES LAST(A.v + B.v) AS x PATTERN (A B)", "same variable"),
        ("MEASURES sum(A.v + v) AS x PATTERN (A)", "same variable"),
        ("MEASURES max_by(A.v, CLASSIFIER()) AS x PATTERN (A)", "same variable"),
        ("MEASURES PREV(1) AS x PATTERN (A)", "must read a column"),
        ("MEASURES PREV(v, -1) AS x PATTERN (A)", "whole number"),
        ("MEASURES LAST(v, n) AS x PATTERN (A)", "whole number"),
        ("MEASURES LAST(v, 1, 1) AS x PATTERN (A)", "takes an expression"),
        ("MEASURES LAST(DISTINCT v) AS x PATTERN (A)", "not an aggregate"),
        ("MEASURES LAST(PREV(v)) AS x PATTERN (A)", "cannot stand inside"),
        ("MEASURES PREV(NEXT(v)) AS x PATTERN (A)", "cannot stand inside"),
        ("MEASURES PREV(1 + LAST(v)) AS x PATTERN (A)", "cannot stand inside"),
        ("MEASURES sum(PREV(v)) AS x PATTERN (A)", "cannot stand inside"),
        ("MEASURES LAST(sum(v)) AS x PATTERN (A)", "cannot stand inside"),
        ("MEASURES FINAL PREV(v) AS x PATTERN (A)", "only with FIRST, LAST and aggregates"),
        ("MEASURES sum(A.*) AS x PATTERN (A)", "Only count"),
        ("MEASURES CLASSIFIER(1) AS x PATTERN (A)", "CLASSIFIER takes"),
        ("MEASURES MATCH_NUMBER(A) AS x PATTERN (A)", "no arguments"),
        ("PATTERN (A) DEFINE A AS FINAL LAST(v) > 1", "cannot use FINAL"),
        ("PATTERN (A) DEFINE A AS v", "true or false"),
        ("PATTERN (A) DEFINE A AS TRUE, a AS FALSE", "defined twice"),
        ("PATTERN (A) SUBSET U = (A) DEFINE U AS TRUE", 'no variable "U"'),
        ("PATTERN (A) SUBSET A = (A)", "already names"),
        ("PATTERN (A) SUBSET U = (A), V = (U)", 'no variable "U"'),
        ("AFTER MATCH SKIP TO B PATTERN (A)", 'no variable "B"'),
        ("PATTERN (A{3,2})", "cannot both hold"),
        ("PATTERN (A{0})", "from 1"),
        ("PATTERN (A**)", "pattern variable"),
        ("ALL ROWS PER MATCH WITH UNMATCHED ROWS PATTERN ({- A -})", "cannot exclude"),
        ("ORDER BY n PATTERN (A) WITHIN 1 DAY", "to be a TIMESTAMP"),
        ("PATTERN (A) WITHIN 1 MONTH", "no fixed length"),
    ],
)
def test_refusal_of_a_row_pattern(clauses, message):
    assert message in refusal(f"{METERS}SELECT * FROM m MATCH_RECOGNIZE ({clauses})")[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(encoding):
    with pytest.raises(gridcep.Error) as caught:
        plan((METERS + "-- Zähler\nSELECT\u00a0volts FROM m").replace("\n", "\r\n").encode(encoding))
    assert (caught.value.line, caught.value.column) == (3, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"SELECT '\x81'", "not valid UTF-8"),
        ("SELECT 1".encode("utf-16-le")[:-1], "Save the file as UTF-8"),
        ("-- nothing\n;", "empty"),
        (" " * (limits.PROGRAM_CHARACTERS + 1), "characters"),
        ("SELECT 1;" * (limits.STATEMENTS + 1), "statements"),
    ],
    ids=range(5),
)
def test_unreadable_programs(text, message):
    with pytest.raises(gridcep.Error, match=message):
        parse(text)


NESTINGS = {
    "sum": lambda n: "SELECT v" + " + v" * n + " FROM t",
    "not": lambda n: "SELECT " + "NOT " * n + "v > 1 FROM t",
    "call": lambda n: "SELECT " + "round(" * n + "v" + " * 1.5)" * n + " FROM t",
    "text": lambda n: "SELECT " + "length(v || " * n + "v" + ")" * n + " FROM t",
    "between": lambda n: "SELECT " + "(" * n + "(v > 1)" + " BETWEEN TRUE AND TRUE)" * n + " FROM t",
    "subquery": lambda n: "SELECT v + v - v AS v FROM (" * n + "SELECT v FROM t" + ")" * n,
    "type": lambda n: "SELECT CAST(NULL AS " + "ARRAY(" * n + "INT" + ")" * n + ") IS NULL FROM t",
    "pattern": lambda n: (
        "SELECT * FROM t MATCH_RECOGNIZE (PARTITION BY v PATTERN " + "(A? " * n + ")" * n + ")"
    ),
    "condition": lambda n: (
        "SELECT * FROM t MATCH_RECOGNIZE (PARTITION BY v PATTERN (A) DEFINE A AS PREV(v)"
        + " + v" * n
        + " > 1)"
    ),
}


@pytest.mark.parametrize("make", NESTINGS.values(), ids=NESTINGS)
def test_deep_nesting_runs_or_is_refused(make):
    data, outcomes = readings((0, "a", 1)), []
    for depth in (3, 22, 55, limits.NESTING - 12, 3_000):
        try:
            gridcep.query(make(depth), t=data)
            outcomes.append("ran")
        except gridcep.Error as error:
            outcomes.append(error.message)
    assert outcomes[0] == "ran"
    assert "nested more than" in outcomes[-1]


def test_stars_cannot_multiply_columns_without_end():
    sql = METERS + "SELECT *, *, *, *, *, *, *, * FROM (" * 20 + "SELECT v FROM m" + ")" * 20
    assert "columns at most" in refusal(sql)[0]


def test_long_lists_are_not_nesting():
    data = readings((0, "a", 4_999), (1, "a", 5_000))
    assert rows("SELECT v FROM t WHERE " + " OR ".join(f"v = {n}" for n in range(5_000)), t=data) == [
        (4_999,)
    ]
    assert rows("SELECT " + "(" * 5_000 + "v" + ")" * 5_000 + " FROM t", t=data) == [(4_999,), (5_000,)]


def test_long_chains_are_not_nesting():
    streams = "".join(f"CREATE STREAM s{n} AS SELECT v + 1 AS v FROM s{n + 1};" for n in range(1_100))
    assert plan(streams + "CREATE STREAM s1100 (v BIGINT)").queries[0].stratum == 1_100
    named = "".join(f", w{n + 1} AS (SELECT v + 1 AS v FROM w{n})" for n in range(400))
    assert rows(f"WITH w0 AS (SELECT v FROM t){named} SELECT v FROM w400", t=readings((0, "a", 1))) == [
        (401,)
    ]
