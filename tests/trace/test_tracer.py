import random

import pytest

import gridcep
from gridcep.matcher import pattern_reporter
from gridcep.runtime.job import Job
from gridcep.runtime.memory_input import MemoryInput
from gridcep.runtime.why import ask_files
from gridcep.sql.compile import parse
from gridcep.trace import inquiry, recording
from gridcep.trace.answer import Question
from tests.events import Harnessed, at

STREAM = "CREATE STREAM E (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts; CREATE STREAM Q AS "
PAIR = "SELECT k FROM SEQUENCE (E a WHERE v = 1, {}) PARTITION BY k WITHIN 5 SECONDS"
PATTERN = "SELECT * FROM E MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts MEASURES count(*) AS n PATTERN {})"
GAP = PATTERN.format("(A X*? B) WITHIN INTERVAL '5' SECOND DEFINE A AS v = 1, B AS v = 2")
RISE = PATTERN.format("(A B+ C) DEFINE A AS v = 1, B AS v > PREV(v), C AS v < A.v")
TO_END = PATTERN.format("({} $) WITHIN 5 SECONDS DEFINE A AS v = 1, B AS v = 2")
ALARM = "SELECT k, state FROM ALARM (E) PARTITION BY k RAISE WHEN v > 1 FOR 3 SECONDS"
SILENCE = "SELECT k FROM SILENCE OF E PARTITION BY k FOR 4 SECONDS"
WINDOW = "SELECT k, sum(v) FROM TABLE(TUMBLE(TABLE E, DESCRIPTOR(ts), 5 SECONDS)) GROUP BY k, window_end"
JOIN = (
    "SELECT a.k FROM (SELECT * FROM E WHERE v = 1) a {} JOIN (SELECT * FROM E WHERE v = 2) b ON a.k = b.k {}"
)


def events(*rows):
    return [{"ts": at(second), "k": "m-17", "v": v} for second, v in rows]


def ask(sql, rows, key="m-17"):
    return ask_files(Job(parse(STREAM + sql), {"E": MemoryInput(rows)}), Question("Q", (key,)))


def findings(answer):
    return [finding for step in answer["steps"] for finding in step["findings"]]


@pytest.mark.parametrize(
    ("sql", "rows", "cause", "words"),
    [
        ("SELECT * FROM E WHERE v > 0 AND v > 9", [(0, 8), (1, 2)], "condition", "v > 9 was false (v = 8)"),
        ("SELECT * FROM E WHERE v > 9", [(0, None)], "condition", "v > 9 was NULL"),
        (GAP, [(0, 1), (2, 3), (9, 2)], "time_limit", "v = 2 was false (v = 3)"),
        (RISE, [(0, 1), (1, 3), (2, 2)], "condition", "not C, as v < A.v was false"),
        (PATTERN.format("(^ A B) DEFINE A AS v = 1"), [(0, 0), (1, 1)], "anchor", "which ^ or $ requires"),
        (
            PATTERN.format("((^ A | B) C) DEFINE B AS v = 2"),
            [(0, 0)] * 3 + [(1, 1)],
            "condition",
            "^ requires",
        ),
        (TO_END.format("A B"), [(0, 1), (1, 2), (2, 3)], "anchor", "took A B, but $ requires the end"),
        (TO_END.format("A B+"), [(0, 1), (1, 2), (2, 3)], "anchor", "was not B, as v = 2 was false (v = 3)"),
        (TO_END.format("A B+"), [(0, 1), (1, 2), (7, 2)], "anchor", "WITHIN 5 s left no time"),
        (TO_END.format("A X*? B"), [(0, 1), (1, 2), (2, 3)], "anchor", "followed at 2026-01-01T00:00:02Z"),
        (PATTERN.format("(A (B C | D)) DEFINE A AS v = 1"), [(0, 1)], "waiting", "waiting for D"),
        (PAIR.format("E b WHERE v = 2"), [(0, 1), (7, 2)], "time_limit", "2 s too late"),
        (PAIR.format("E b WHERE b.v > a.v + 5"), [(0, 1), (1, 3)], "waiting", "b.v > a.v + 5 was false"),
        (PAIR.format("NOT E b WHERE v = 2"), [(0, 1), (1, 2)], "forbidden", "NOT b"),
        (PAIR.format("E b WHERE v = 2") + " CONSUME", [(0, 1), (1, 1), (2, 2)], "consumed", "another match"),
        (PAIR.format("NOT E n WHERE v = 0, E b WHERE v = 2"), [(0, 1), (1, 0)], "forbidden", "NOT n"),
        (PAIR.format("E b WHERE v = 2") + " PICK LATEST", [(0, 1), (1, 1), (2, 2)], "not_picked", "LATEST"),
        (RISE, [(0, 1), (1, 2), (2, 1), (3, 1), (4, 0)], "condition", "(v = 1, PREV(v) = 2)"),
        (GAP, [(0, 1), (1, 1), (2, 2)], "skipped", "1 event from 2026-01-01T00:00:01Z on"),
        (ALARM, [(0, 2), (2, 0)], "hold_time", "lasted 2 s of the 3 s"),
        (ALARM, [(0, 2), (4, 2)], "already_raised", "has not cleared"),
        (SILENCE, [(0, 1), (3, 1)], "heard", "was 3 s"),
        (WINDOW + " HAVING sum(v) > 9", [(0, 1), (3, 2)], "condition", "sum(v) > 9 was false (sum(v) = 3)"),
        (JOIN.format("ASOF", "AND a.ts >= b.ts"), [(0, 1), (5, 2)], "no_row", "the first is valid from"),
        (JOIN.format("SEMI", "WITHIN 2 SECONDS"), [(0, 1), (5, 2)], "time_limit", "3 s too late"),
        (JOIN.format("ANTI", "WITHIN 2 SECONDS"), [(0, 1), (1, 2)], "forbidden", "NOT right"),
        ("SELECT * FROM E THROTTLE 1 HOUR PER k", [(0, 1), (3, 1)], "throttled", "3 s after"),
        (
            "SELECT * FROM E DURING C; CREATE CONTEXT C PARTITION BY k OPENED BY E WHERE v = 1 FOR 2 SECONDS",
            [(0, 1), (3, 0)],
            "outside_context",
            "the last closed at 2026-01-01T00:00:02Z",
        ),
    ],
)
def test_a_miss_is_named_with_its_values(sql, rows, cause, words):
    found = findings(ask(sql, events(*rows)))
    assert any(each["cause"] == cause and words in each["text"] for each in found), found


def test_an_anti_join_with_a_table_says_that_a_row_fitted():
    script = parse(STREAM + "SELECT k FROM E ANTI JOIN T USING (k); CREATE TABLE T (k TEXT)")
    inputs = {"E": MemoryInput(events((0, 1), (1, 1))), "T": MemoryInput([{"k": "m-17"}])}
    summary = ask_files(Job(script, inputs), Question("Q", ("m-17",)))["summary"]
    assert "a row of T fitted, so ANTI JOIN dropped the event. So it was with 1 earlier event." in summary


def test_a_mistyped_key_gets_a_suggestion():
    assert 'Did you mean "m-17"?' in ask(GAP, events((0, 1)), "m-71")["notes"][0]


def test_a_long_attempt_is_cut(monkeypatch):
    monkeypatch.setattr(pattern_reporter, "MOST_STEPS", 10)
    found = findings(ask(RISE, events(*((second, 1 + second) for second in range(30)))))
    assert [each["cause"] for each in found if each["outcome"] == "open"] == ["cut"]


def test_too_many_events_are_refused(monkeypatch):
    monkeypatch.setattr(recording, "MOST_IN_RANGE", 1)
    with pytest.raises(gridcep.Error, match="shorter range"):
        ask(GAP, events((0, 1), (1, 1)))


@pytest.mark.parametrize(
    "sql",
    [
        GAP,
        RISE,
        PATTERN.format("((^ | A) B+ (C | $)) DEFINE A AS v = 1, B AS v > 1, C AS v = 0"),
        ALARM,
        SILENCE,
        WINDOW,
        PAIR.format("NOT E n WHERE v = 0, E b WHERE b.v > a.v"),
        PAIR.format("E b{2} WHERE v > 1") + " CONSUME",
        "SELECT k FROM ALL OF (E a WHERE v = 1, E b WHERE v = 2) PARTITION BY k WITHIN 3 SECONDS",
        "SELECT k FROM AT LEAST 3 DISTINCT v OF (E a) PARTITION BY k WITHIN 6 SECONDS CONSUME",
    ],
)
def test_verdicts_agree_with_the_real_run(sql, monkeypatch):
    monkeypatch.setattr(inquiry, "MOST_SHOWN", 1_000)
    fired = 0
    for seed in range(10):
        chance = random.Random(seed)
        seconds = sorted(chance.choices(range(50), k=50))
        rows = [{"ts": at(s), "k": chance.choice("xy"), "v": chance.randrange(4)} for s in seconds]
        real = gridcep.query(STREAM + sql, E=rows).column("k").to_pylist().count("x")
        answer = ask(sql, rows, "x")
        assert answer["fired"] == sum(each["outcome"] == "fired" for each in findings(answer)) == real
        # These mean that an attempt was reported complete, and yet gave no result.
        assert not {"undecided", "not_picked"} & {each["cause"] for each in findings(answer)}
        fired += real
    assert fired


def test_shedding_is_listed_if_it_touches_the_range():
    run = Harnessed(STREAM + PAIR.format("E b WHERE v = 2") + " QOS memory <= 5 EVENTS ON OVERLOAD SHED")
    run.push("E", events(*((second / 100, 1) for second in range(50))))
    run.runtime.run()
    spans = [span for unit in run.runtime.status()["units"].values() for span in unit["shed_spans"]]
    assert sum(count for _, _, count in spans) == run.runtime.shed > 0
    for start, expected in (("2026-01-01", len(spans)), ("2026-01-02", 0)):
        losses = inquiry.Inquiry(run.runtime.plan, Question("Q", start=start)).losses
        for span in spans:
            losses.shed("Q", "sequence", *span)
        assert losses.count == expected
