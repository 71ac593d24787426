"""A failure in a server stays with its key or its query, and health and the status tell of it."""

import re
import signal
from contextlib import contextmanager

import pytest

from gridcep.operators.window import WindowOperator
from gridcep.runtime.live.intake import Intake
from tests.runtime.live.rig import Rig, at
from tests.services import read_lines, wait_until

READINGS = "CREATE STREAM R (ts TIMESTAMP, meter TEXT, v BIGINT) TIME ts {options};\n"
COPY = "CREATE STREAM Copy AS SELECT meter, ts FROM R;\n"
TUMBLE = "TABLE(TUMBLE(TABLE R, DESCRIPTOR(ts), INTERVAL '10' SECOND))"
COUNTS = f"""CREATE STREAM Counts AS SELECT meter, window_start, count(*) AS n
    FROM {TUMBLE} GROUP BY meter, window_start, window_end;\n"""
TOTAL = f"""CREATE STREAM Total AS SELECT window_start, count(*) AS n
    FROM {TUMBLE} GROUP BY window_start, window_end;\n"""
METERS = [f"m{number:02}" for number in range(50)]


def program(*queries, options=""):
    return READINGS.format(options=options) + "".join(queries)


def readings(second, meters=METERS, v=0):
    return [{"ts": at(second), "meter": meter, "v": v} for meter in meters]


def report(rig, seconds, meters=METERS, v=0):
    for second in seconds:
        rig.go_to(second)
        rig.send("R", *readings(second, meters, v))


def restart(rig, how):
    if how != "none":
        getattr(rig, how)()
        rig.start()


def hang_up(rig):
    rig.do(rig.server.reload(lambda: rig.settings.rules))


def check_key_is_named(rig, query, cause):
    status = rig.status()
    own = status["queries"][query]
    assert (status["health"], status["problems"][0]) == (
        "degraded",
        f"Keys are set aside in {query}: meter = bad.",
    )
    assert (own["failure"], own["failed_keys"]) == (None, 1)
    assert own["latest_failed_keys"][0]["key"] == {"meter": "bad"}
    assert cause in own["latest_failed_keys"][0]["cause"]
    return own


@pytest.mark.parametrize("how", ["none", "crash", "stop"])
def test_a_key_with_too_many_matches_costs_the_others_nothing(make_rig, caplog, how):
    rig = make_rig(
        program("""CREATE STREAM Triples AS SELECT meter, c.ts
            FROM SEQUENCE (R a WHERE v = 1, R b WHERE v = 2, R c WHERE v = 3)
            PARTITION BY meter WITHIN 5 SECONDS PICK EVERY""")
    )
    for start in (0, 10):
        for v in (1, 2, 3):
            # 320 times 320 is past the limit of 100,000 matches.
            report(rig, [start + v], METERS[:25] + ["bad"] * (320 if v < 3 else 1) + METERS[25:], v)
        restart(rig, how)
    rig.go_to(20)
    assert sorted(rig.results("Triples")) == [(meter, second) for meter in METERS for second in (3, 13)]
    assert check_key_is_named(rig, "Triples", "100,000")["dropped"] >= 641
    assert "Triples has set the key meter = bad aside" in caplog.text


@pytest.mark.parametrize("how", ["none", "crash", "stop"])
def test_a_key_that_cannot_skip_costs_the_others_nothing(make_rig, how):
    rig = make_rig(
        program("""CREATE STREAM Skips AS SELECT * FROM R MATCH_RECOGNIZE (
            PARTITION BY meter ORDER BY ts MEASURES C.ts AS ts AFTER MATCH SKIP TO B
            PATTERN (A B? C) DEFINE A AS v = 1, B AS v = 2, C AS v = 3)""")
    )
    everyone = [*METERS[:25], "bad", *METERS[25:]]
    for start in (0, 10, 20):
        for v in (1, 2, 3):
            report(rig, [start + v], METERS if (start, v) == (0, 2) else everyone, v)
        restart(rig, how)
        if start == 10:
            assert check_key_is_named(rig, "Skips", "SKIP")["dropped"] == 3
            hang_up(rig)
    rig.go_to(90)
    wanted = [("bad", 3), ("bad", 23), *((meter, second) for meter in METERS for second in (3, 13, 23))]
    assert sorted(rig.results("Skips")) == wanted
    assert rig.status()["health"] == "ok"


@contextmanager
def memory_runs_out(times):
    """After half of a batch has gone into the window's state."""
    push, left = WindowOperator.push, [times]

    def failing(operator, batch):
        if not left[0]:
            return push(operator, batch)
        left[0] -= 1
        push(operator, batch.slice(0, batch.num_rows // 2))
        raise MemoryError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WindowOperator, "push", failing)
        yield
    assert left[0] < times


@pytest.mark.parametrize("how", ["none", "crash", "stop"])
@pytest.mark.parametrize("query", ["Counts", "Total"])
def test_a_window_that_runs_out_of_memory_once_gives_no_false_row(make_rig, query, how):
    rig = make_rig(program(COPY, COUNTS if query == "Counts" else TOTAL))
    report(rig, range(12))
    rig.server.checkpoint()
    report(rig, range(12, 16))
    with memory_runs_out(1):
        report(rig, [16, 17])
    report(rig, range(18, 25))
    restart(rig, how)
    report(rig, range(25, 30))
    rig.go_to(45)
    status, found = rig.status(), sorted(rig.results(query))
    if status["queries"][query]["failure"] is None:
        starts = (0, 10, 20)
    else:
        starts = (0,)
        assert status["problems"][0] == f"Stopped by a failure: {query}."
    each = [(meter, start, 10) for meter in METERS for start in starts]
    assert found == (each if query == "Counts" else [(start, 500) for start in starts])
    assert sorted(rig.results("Copy")) == [(meter, second) for meter in METERS for second in range(30)]


@pytest.mark.parametrize("how", ["none", "stop"])
@pytest.mark.parametrize("revival", ["change of rules", "SIGHUP"])
def test_a_window_that_always_runs_out_of_memory_stops_until_it_is_revived(make_rig, caplog, revival, how):
    rig = make_rig(program(COPY, COUNTS))
    report(rig, range(5))
    with memory_runs_out(10**6):
        report(rig, range(5, 15))
        restart(rig, how)
        report(rig, range(15, 20))
    status = rig.status()
    assert (status["health"], status["problems"][0]) == ("degraded", "Stopped by a failure: Counts.")
    assert [query["failure"] for query in status["queries"].values()] == [None, "Memory ran out."]
    assert status["queries"]["Counts"]["dropped"] >= 14 * len(METERS)
    assert "Counts has stopped. Memory ran out." in caplog.text
    rig.put("CREATE STREAM Added AS SELECT v FROM R") if revival == "change of rules" else hang_up(rig)
    report(rig, range(20, 30))
    rig.crash()
    rig.start()
    report(rig, range(30, 40))
    rig.go_to(90)
    assert sorted(rig.results("Counts")) == [(meter, start, 10) for meter in METERS for start in (20, 30)]
    assert len(rig.results("Copy")) == 40 * len(METERS)
    assert rig.status()["health"] == "ok"


def test_a_revived_window_gives_no_row_for_a_span_that_it_saw_in_part(make_rig):
    rig = make_rig(program(COUNTS))
    report(rig, range(3))
    with memory_runs_out(10**6):
        report(rig, range(3, 6))
    changes = rig.do(rig.server.reload(lambda: rig.settings.rules))
    report(rig, range(6, 20))
    rig.go_to(40)
    assert "Counts" in changes.reset or {n for _, _, n in rig.results("Counts")} == {10}


KILLER = """
import os, signal
from gridcep.cli.main import main
from gridcep.operators.window import WindowOperator

def push(operator, batch, push=WindowOperator.push):
    if "bad" in batch.column("meter").to_pylist():
        os.kill(os.getpid(), signal.SIGKILL)
    return push(operator, batch)

WindowOperator.push = push
main()
"""
MOST_RESTARTS = 4


@pytest.mark.slow
def test_an_event_that_kills_the_process_causes_no_loop_of_restarts(tmp_path, serve, mosquitto):
    (tmp_path / "app.sql").write_text(program(COPY, COUNTS))
    routes = ("--input", f"R={mosquitto.url('meters')}", "--output", "Copy=copy.jsonl")
    server = serve("app.sql", *routes, "--output", "Counts=counts.jsonl", "--state", "state")
    server.command[2] = KILLER
    server.start()
    mosquitto.publish("meters", readings(0, ["m00", "bad", "m01"]) + readings(1, ["m00", "bad"]))
    assert server.process.wait(60) == -signal.SIGKILL
    mosquitto.publish("meters", readings(2, ["m00"]))

    def copies():
        return [row["meter"] for row in read_lines(tmp_path / "copy.jsonl")]

    for _ in range(MOST_RESTARTS):
        server.start(ready=False)
        wait_until(lambda: server.process.poll() is not None or "is ready" in server.log)
        if server.process.poll() is None:
            break
    wait_until(lambda: len(copies()) >= 6 or server.process.poll() is not None)
    server.stop()
    assert "Counts has stopped. The server crashed here at each start." in server.log
    assert copies() == ["m00", "bad", "m01", "m00", "bad", "m00"]


class Killed(BaseException):
    """Nothing in the server catches it."""


def start_until_it_lasts(rig):
    for _ in range(MOST_RESTARTS):
        rig.crash()
        try:
            return rig.start()
        except Killed:
            continue
    raise AssertionError("It is killed at every start.")


def test_a_query_that_kills_the_server_is_stopped_and_stays_so(make_rig, monkeypatch):
    def push(operator, batch, push=WindowOperator.push):
        if "bad" in batch.column("meter").to_pylist():
            raise Killed
        return push(operator, batch)

    monkeypatch.setattr(WindowOperator, "push", push)
    rig = make_rig(program(COPY, COUNTS))
    report(rig, range(5))
    with pytest.raises(Killed):
        report(rig, [5], [*METERS, "bad"])
        rig.go_to(9)
    start_until_it_lasts(rig)
    report(rig, range(10, 12), [*METERS, "bad"])
    restart(rig, "crash")
    assert rig.status()["problems"][0] == "Stopped by a failure: Counts."
    assert (len(rig.results("Copy")), len(set(rig.results("Copy"))), rig.results("Counts")) == (403, 403, [])


def test_a_journalled_message_that_kills_its_reader_is_rejected(make_rig, monkeypatch):
    def admit(intake, arrival, clock, admit=Intake.admit):
        if any(b"bad" in payload for messages in arrival.messages for payload in messages.payloads):
            raise Killed
        return admit(intake, arrival, clock)

    rig = make_rig(program(COUNTS))
    report(rig, range(5))
    report(rig, [5], ["bad"])
    report(rig, range(5, 8))
    monkeypatch.setattr(Intake, "admit", admit)
    start_until_it_lasts(rig)
    report(rig, range(8, 10))
    rig.go_to(30)
    assert sorted(rig.results("Counts")) == [(meter, 0, 10) for meter in METERS]
    assert [(row["kind"], "bad" in row["text"]) for row in rig.set_aside] == [("rejected", True)]


def slow_network(rig):
    """The events of ten meters take 20 s."""
    for second in range(80):
        rig.go_to(second)
        rig.send(
            "R",
            *readings(second, METERS[10:]) * (second < 60),
            *readings(second - 20, METERS[:10]) * (second >= 20),
        )


def batch_uploads(rig):
    """Ten meters keep their readings, and upload them every 30 s."""
    for second in range(60):
        report(rig, [second], METERS[10:] if second else METERS)
        if second % 30 == 29:
            kept = range(max(1, second - 29), second + 1)
            rig.send("R", *(event for moment in kept for event in readings(moment, METERS[:10])))


def own_disorder(rig):
    """Ten meters send each 15 readings newest first."""
    for second in range(60):
        report(rig, [second], METERS[10:])
        if second % 15 == 14:
            for moment in range(second, second - 15, -1):
                rig.send("R", *readings(moment, METERS[:10]))


@pytest.mark.parametrize(
    ("query", "send"),
    [
        ("Total", slow_network),
        ("Total", batch_uploads),
        ("Total", own_disorder),
        ("Counts", batch_uploads),
        ("Counts", own_disorder),
    ],
)
@pytest.mark.parametrize("declared", ["", "PRODUCER meter"])
def test_the_advised_setting_keeps_the_events_that_were_late(make_rig, tmp_path, query, send, declared):
    queries = (COPY, COUNTS if query == "Counts" else TOTAL)
    rig = make_rig(program(*queries, options=declared))
    send(rig)
    status = rig.status()
    late, advice = status["queries"][query]["late"], status["queries"][query]["advice"]
    assert (status["health"], status["queries"]["Copy"]["late"]) == ("degraded", 0)
    assert re.fullmatch(r"Rules lost [\d,]+ events in the last minute.*", status["problems"][0])
    assert late == len(rig.set_aside) > 0
    assert all(row["cause"].startswith(f"late for {query}. ") for row in rig.set_aside)
    rig.go_to(150)
    assert sum(row[-1] for row in rig.results(query)) + late == len(rig.results("Copy")) == 3000
    assert rig.status()["health"] == "ok"

    (tmp_path / "advised").mkdir()
    rig = Rig(tmp_path / "advised", program(*queries, options=" ".join([declared, *advice]))).start()
    send(rig)
    rig.go_to(200)
    rig.crash()
    assert (advice, rig.set_aside[:1], sum(row[-1] for row in rig.results(query))) == (advice, [], 3000)
