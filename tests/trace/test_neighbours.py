import pytest

from tests.trace.test_tracer import ask, events, findings

LATER = "FROM E b WHERE b.k = E.k AND b.v > E.v AND b.ts BETWEEN E.ts AND E.ts + 5 SECONDS"


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        (
            "SELECT k FROM E QUALIFY v - lag(v) OVER (PARTITION BY k ORDER BY ts) > 5",
            "v - lag(v) > 5 was false",
        ),
        (
            "SELECT k FROM E QUALIFY rank() OVER (PARTITION BY k, date_trunc('hour', ts) ORDER BY v) > 5",
            "rank() > 5",
        ),
        (f"SELECT k FROM E WHERE EXISTS (SELECT 1 {LATER})", "found no row of b for k = 'm-17'"),
        ("SELECT a.k FROM E a, E b WHERE a.k = b.k AND b.ts < a.ts AND b.v < a.v", "found no row of b"),
        ("SELECT k FROM E GROUP BY k, ts HAVING max(v) > 5", "max(v) > 5 was false"),
        (
            "SELECT k FROM E GROUP BY k, time_bucket(3 SECONDS, ts) FILL (0) HAVING max(v) > 5",
            "max(v) > 5 was false",
        ),
        ("SELECT k FROM E, UNNEST(ARRAY[v, 0]) u(x) WHERE x > 5", "> 5 was false"),
        (
            "SELECT k FROM HOP(TABLE E, DESCRIPTOR(ts), 1 SECOND, 1001 SECONDS) GROUP BY k, window_end "
            "HAVING median(v) > 5",
            "median(v) > 5",
        ),
    ],
)
def test_why_names_what_stopped_an_event(sql, words):
    said = [finding["text"] for finding in findings(ask(sql, events((0, 3), (2, 2), (9, 1))))]
    assert any(words in text for text in said), said
