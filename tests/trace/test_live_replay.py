"""`why` on a server whose devices keep their own times."""

import pytest

from gridcep.operators.alarm import AlarmOperator
from gridcep.runtime.live.why import Standing, ask_server
from gridcep.trace.answer import Question
from tests.fleet.fleets import RULES, program, random_fleet
from tests.runtime.live.rig import Rig, at

APP = """
CREATE STREAM E (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts PRODUCER k;
CREATE STREAM Pair AS SELECT k FROM SEQUENCE (E a WHERE v = 1, E b WHERE v = 2)
PARTITION BY k WITHIN 5 SECONDS;
CREATE STREAM Quiet AS SELECT k FROM SILENCE OF E PARTITION BY k FOR 6 SECONDS;
CREATE STREAM Held AS SELECT k, state FROM ALARM (E) PARTITION BY k RAISE WHEN v = 3 FOR 4 SECONDS;
CREATE STREAM Own AS SELECT k, count(*) AS n FROM TABLE(TUMBLE(TABLE E, DESCRIPTOR(ts), 5 SECONDS))
GROUP BY k, window_end;
CREATE STREAM Total AS SELECT count(*) AS n FROM TABLE(TUMBLE(TABLE E, DESCRIPTOR(ts), 2 SECONDS))
GROUP BY window_end;
CREATE STREAM Skips AS SELECT * FROM E MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts MEASURES count(*) AS n
AFTER MATCH SKIP TO FIRST A PATTERN (A) DEFINE A AS v = 9);
"""
OFFSETS = {"slow": -7200, "fast": 600, **{f"m{number}": 0 for number in range(6)}}


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path, APP).start()
    yield rig
    rig.crash()


def play(rig, first, last, values=None, without=()):
    """Each device sends once a second. `values` are by second, for all of them."""
    for second in range(first, last + 1):
        rig.go_to(second)
        value = (values or {}).get(second, 0)
        sent = (name for name in OFFSETS if name not in without)
        rig.send("E", *({"ts": at(second + OFFSETS[name]), "k": name, "v": value} for name in sent))


def ask(rig, query, *keys):
    return ask_server(rig.server, Standing.of(rig.server), Question(query, keys), {})


def findings(answer):
    return [(each["outcome"], each["cause"]) for each in answer["steps"][-1]["findings"]]


def test_the_replay_gives_what_the_server_gave_for_slow_fast_and_backlog_devices(rig):
    play(rig, 0, 14, {8: 1, 10: 2})
    rig.send("E", *({"ts": at(second - 4000), "k": "backlog", "v": second} for second in (1, 2, 3)))
    play(rig, 15, 24, without=["m0"])
    for key in ("slow", "fast", "backlog", "m0", "m1"):
        assert ask(rig, "Pair", key)["fired"] == 1
        assert findings(ask(rig, "Pair", key)) == [("fired", "matched")]
        for query in ("Quiet", "Held", "Own"):
            answer, results = ask(rig, query, key), [row for row in rig.results(query) if row[0] == key]
            assert (answer["fired"], answer["steps"][-1]["passed"]) == (len(results), len(results))
            assert [outcome for outcome, _ in findings(answer)].count("fired") == len(results)
            assert answer["losses"] == []
    assert sorted(rig.results("Quiet")) == [("backlog",), ("m0",)]
    assert findings(ask(rig, "Quiet")).count(("fired", "silent")) == 2


def test_on_a_random_fleet_the_replay_has_the_servers_results_and_late_events(tmp_path):
    names = ("Joined", "Silent", "Either", "Storm", "Sums")
    rig = Rig(tmp_path, program(rules={name: RULES[name] for name in names})).start()
    fleet = random_fleet(3, offsets=(-7200, 600, -30), pause=10, length=40)
    for sent in fleet.sent:
        rig.go_to(sent.arrival)
        rig.send(sent.stream, sent.event)
    rig.go_to(fleet.sent[-1].arrival + 3)
    status, answers = rig.status()["queries"], {name: ask(rig, name) for name in names}
    rig.crash()
    assert status["Silent"]["late"]
    for name, answer in answers.items():
        assert (answer["fired"], len(answer["losses"])) == (len(rig.results(name)), status[name]["late"])
    assert findings(answers["Silent"]).count(("fired", "silent")) == len(rig.results("Silent"))


def test_deadlines_are_judged_by_each_devices_own_time(rig):
    play(rig, 0, 12, {11: 1, 12: 3})
    for key in ("slow", "fast", "m1"):
        assert findings(ask(rig, "Pair", key)) == [("open", "waiting")]
        assert findings(ask(rig, "Held", key)) == [("open", "hold_time")]
        assert ("open", "deadline") in findings(ask(rig, "Quiet", key))
    assert set(findings(ask(rig, "Pair"))) == {("open", "waiting")}
    assert f"own time has only reached {at(12 - 7200)[:19]}" in ask(rig, "Held", "slow")["summary"]
    play(rig, 13, 20, without=["slow", "fast"])
    assert set(findings(ask(rig, "Pair"))) == {("stopped", "time_limit")}
    assert findings(ask(rig, "Held", "slow")) == [("fired", "raised")]


def test_a_late_event_is_laid_only_to_the_queries_that_lost_it(rig):
    play(rig, 0, 12, without=["slow"])
    rig.send("E", {"ts": at(-100), "k": "backlog", "v": 1})
    assert ask(rig, "Pair", "backlog")["losses"] == []
    (loss,) = ask(rig, "Total", "k=backlog")["losses"]
    assert loss["cause"].startswith("late for Total. DELIVERED WITHIN") and "backlog" in loss["text"]
    assert any("yet to see" in note and "the fleet" in note for note in ask(rig, "Total", "k=fast")["notes"])

    # The stream of late events has it once, with the names of only one of these.
    rig.send("E", {"ts": at(1), "k": "m1", "v": 3})
    for query in ("Quiet", "Held", "Own"):
        (loss,) = ask(rig, query, "m1")["losses"]
        assert (loss["kind"], loss["time"]) == ("late", at(1)[:19] + "Z")
        assert loss["cause"].startswith(f"late for {query}.") and "would have kept it" in loss["cause"]
        assert ask(rig, query, "m2")["losses"] == []


def test_a_stopped_query_and_a_key_that_is_set_aside_are_said(rig, monkeypatch):
    play(rig, 0, 3)
    rig.send("E", {"ts": at(3.5), "k": "m1", "v": 9})
    with monkeypatch.context() as patch:
        patch.setattr(AlarmOperator, "push", lambda *_: 1 / 0)
        play(rig, 4, 6)
        assert "Held has stopped" in ask(rig, "Held", "m1")["summary"]
    assert "Held has stopped" in ask(rig, "Held", "m1")["summary"]
    assert "The key k = m1 is set aside" in ask(rig, "Skips", "m1")["summary"]
    assert "set aside" not in ask(rig, "Skips", "m2")["summary"]


def test_only_an_edit_that_resets_a_query_is_noted(rig):
    def is_noted_after(sql):
        rig.do(rig.server.edit(lambda rules: rules.put(sql)))
        return any("changed while running" in note for note in ask(rig, "Quiet")["notes"])

    play(rig, 0, 1)
    quiet = "CREATE STREAM Quiet AS SELECT k AS meter FROM SILENCE OF E PARTITION BY k FOR {} SECONDS"
    assert not is_noted_after(quiet.format(6))
    assert is_noted_after(quiet.format(7))
