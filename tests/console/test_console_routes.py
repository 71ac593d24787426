import json
import re
import socket
import threading
import tracemalloc
from importlib.resources import files

import httpx
import pytest

from gridcep.connectors.topology.network import load_topology
from gridcep.console import history, inbox, trial
from gridcep.console.drafts import _within_reach
from gridcep.console.history import Sampler
from gridcep.console.readings import Reading
from gridcep.model.time import SECOND
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.live import intake
from tests.console.consoles import APP, event, plain_server, post, rule_names, running
from tests.services import wait_until

LOW = "CREATE STREAM Low AS SELECT meter FROM Reading WHERE voltage < 207"
EVERY = APP.partition("CREATE STREAM Tampering")[0] + "CREATE STREAM Each AS SELECT * FROM Reading;"


@pytest.fixture
def client(tmp_path):
    with running(plain_server(tmp_path)) as client:
        yield client


def check(client, sql):
    return client.post("/console/check", json={"sql": sql}).json()


def test_only_the_page_is_public_and_it_may_load_nothing_from_elsewhere(tmp_path):
    with running(plain_server(tmp_path), "secret") as client:
        stranger = httpx.Client(base_url=client.base_url, trust_env=False)
        page = stranger.get("/")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert stranger.get("/static/main.js").headers["content-type"].startswith("text/javascript")
        for path in ("pulse", "program", "network", "units", "sensors"):
            assert stranger.get(f"/console/{path}").status_code == 401
            assert client.get(f"/console/{path}").status_code == 200
        for path in ("check", "trial"):
            assert stranger.post(f"/console/{path}", json={"sql": LOW}).status_code == 401
        assert stranger.get("/static/%2e%2e/page.py").status_code == 401
        assert client.get("/static/..%2fpage.py").status_code == 404


def test_no_script_turns_text_into_markup():
    scripts = [file for file in files("gridcep.console").joinpath("static").iterdir() if ".js" in file.name]
    sinks = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|DOMParser|document\.write|\beval\(")
    assert scripts and [file.name for file in scripts if sinks.search(file.read_text())] == []


def test_a_check_places_the_fault_and_changes_nothing(client):
    fault = check(client, "\n  CREATE STREAM Low AS SELECT volts FROM Reading")["fault"]
    assert (fault["line"], fault["column"], fault["length"]) == (2, 31, 5)
    broken = check(client, "CREATE STREAM Reading (ts TIMESTAMP, meter TEXT) TIME ts")["fault"]
    assert "line" not in broken and broken["message"].startswith("app.sql:")
    valid = check(client, LOW)
    assert (valid["fault"], valid["inputs"]) == (None, ["Reading"])
    assert valid["statements"] == [{"name": "Low", "exists": False}]
    assert "Low" not in rule_names(client)


def test_a_check_compiles_only_what_the_draft_reads_or_changes(tmp_path):
    with plain_server(tmp_path, f"{APP} {LOW}; CREATE STREAM Lower AS SELECT * FROM Low;") as server:

        def compiled(sql):
            rules = _within_reach(server.pipeline.rules, server.pipeline.plan, sql)
            return {query.name for query in rules.compile().queries}

        assert compiled("CREATE STREAM New AS SELECT * FROM lower") == {"New", "Lower", "Low"}
        assert compiled(LOW) == {"Low"}
        assert compiled(LOW + "0") == {"Low", "Lower"}


def test_on_an_undeclared_stream_a_check_says_what_deploying_would(tmp_path):
    with running(plain_server(tmp_path, f"{LOW};", may_infer=True)) as client:
        misspelt = "CREATE STREAM High AS SELECT metre FROM Reading WHERE voltage > 253"
        assert check(client, misspelt)["warnings"] == []
        post(client, event(0, "m1", 230))
        assert "no value for metre" in check(client, misspelt)["warnings"][0]
        for refused in ("CREATE STREAM High AS SELECT meter FROM Raeding", "CREATE STREAM Other (v DOUBLE)"):
            fault = check(client, refused)["fault"]["message"]
            assert client.post("/queries", json={"sql": refused}).json()["message"] in fault
        draft = {"sql": misspelt.replace("metre", "meter"), "samples": {"Reading": "meter,voltage\nm7,260\n"}}
        (found,) = client.post("/console/trial", json=draft).json()["results"]["High"]["first"]
        assert found["result"] == {"meter": "m7"}


def test_a_trial_takes_a_sample_as_text_and_never_as_a_path(client, tmp_path):
    file = tmp_path / "readings.csv"
    file.write_text("ts;meter;kind;voltage\n2026-01-01 10:00;m1;volts;199.5\n2026-01-01 10:01;m2;volts;x\n")
    outcome = client.post(
        "/console/trial", json={"sql": LOW, "samples": {"reading": file.read_text()}}
    ).json()
    assert [row["result"] for row in outcome["results"]["Low"]["first"]] == [{"meter": "m1"}]
    assert [(reject["stream"], reject["line"]) for reject in outcome["rejects"]] == [("Reading", 3)]
    as_path = client.post("/console/trial", json={"sql": LOW, "samples": {"Reading": str(file)}})
    assert "m1" not in as_path.text and "Reading" in as_path.text
    assert client.get("/status").json()["events"]["Reading"]["read"] == 0


def test_a_trial_is_refused_past_its_limits(client, monkeypatch):
    def tried(sql, **samples):
        return client.post("/console/trial", json={"sql": sql, "samples": samples})

    assert tried(LOW, Reading="x" * 2**20).status_code == 413
    assert "no input" in tried(LOW, Elsewhere="").json()["error"]
    assert "no query" in tried("CREATE STREAM Other (ts TIMESTAMP) TIME ts").json()["error"]
    monkeypatch.setattr(trial, "SECONDS", 0.01)
    assert "was stopped" in tried(LOW, Reading="").json()["error"]


def test_the_pulse_gives_each_result_once_with_alarms_and_losses(client):
    post(client, event(0, "m1"), event(1, "m1", 150), event(2, "m2", 230), event(-9, "m3", 230))
    post(client, event(-9, "m1", 230))
    pulse = wait_until(
        lambda: (
            (p := client.get("/console/pulse").json())["summary"]
            and p["summary"]["alarms"][0]["raised"]
            and p["summary"]["last_minute"] == {"read": 5, "lost": 1}
            and len(p["results"]) == 2
            and p
        )
    )
    assert pulse["summary"]["alarms"][0]["latest"][0]["key"] == {"meter": "m1"}
    assert [pulse["summary"]["streams"][name]["late"] for name in ("Reading", "Dip")] == [1, 1]
    tampering = next(result for result in pulse["results"] if result["query"] == "Tampering")
    assert [cause["attributes"]["kind"] for cause in tampering["evidence"]] == ["cover", "volts"]
    newest = max(result["serial"] for result in pulse["results"])
    assert client.get("/console/pulse", params={"result": newest}).json()["results"] == []


def test_samples_hold_rates_and_the_slowest_result_and_only_the_latest_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "KEPT_SAMPLES", 3)
    with plain_server(tmp_path, EVERY) as server:
        kept, start = Sampler(server), wall_clock()

        def sample(seconds):
            kept.record(Reading(start + seconds * SECOND, server.pipeline.plan, server.status_now()))
            return [json.loads(bytes(encoded)) for _, encoded in kept.latest.samples]

        sample(0)
        server.post("Reading", [json.dumps(event(0, "m1", 230)).encode()] * 500)
        server.step()
        (busy,) = sample(100)
        assert busy["totals"]["events"] == busy["streams"]["Each"]["events"] == 5
        assert (
            busy["streams"]["Each"]["latency"]
            == server.status_now()["engine"]["streams"]["Each"]["latency_ms"]["max"]
        )
        assert sample(200)[-1]["streams"]["Each"] == {}
        sample(300)
        assert [each["number"] for each in sample(400)] == [2, 3, 4]


def test_the_pulse_is_answered_while_the_engine_is_busy(tmp_path):
    with running(server := plain_server(tmp_path)) as client:
        began, release = threading.Event(), threading.Event()
        server.ask(lambda: (began.set(), release.wait(60)))
        assert began.wait(60)
        try:
            assert client.get("/console/pulse", timeout=20).status_code == 200
        finally:
            release.set()


def test_a_stalled_browser_holds_neither_the_engine_nor_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "_REST_SECONDS", 0)
    # The messages that are kept in case they turn out late would outweigh what is measured.
    monkeypatch.setattr(intake, "_RECENT_POLLS", 1)
    requests = 100

    def burst(second):
        post(client, *(event(second, "m" * 4_000, 230) for _ in range(100)))

    with running(plain_server(tmp_path, EVERY)) as client, socket.socket() as stalled:
        burst(0)
        answer = len(client.get("/console/pulse").content)
        tracemalloc.start()
        try:
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            stalled.connect((client.base_url.host, client.base_url.port))
            stalled.sendall(b"GET /console/pulse HTTP/1.1\r\nHost: localhost\r\n\r\n" * requests)
            for second in range(1, 31):
                burst(second)
                client.get("/console/pulse", params={"result": 10**9})
            held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/http[xc]*/*")])
        finally:
            tracemalloc.stop()
        assert client.get("/status").json()["engine"]["streams"]["Each"]["events"] == 3_100
        assert len(client.get("/console/pulse").json()["results"]) == 100
        assert sum(trace.size for trace in held.traces) < requests * answer / 8


def test_the_907_buses_come_as_one_tree_with_their_operators(tmp_path, shared_data):
    file = tmp_path / "topology.yaml"
    grid = json.dumps(str(shared_data / "topologies" / "ieee_european_lv.json"))
    file.write_text(
        f"grid: {grid}\nlink_defaults: {{latency: 1 ms}}\nproducers: {{Reading: {{role: load}}}}\n"
    )
    with running(plain_server(tmp_path, EVERY), topology=load_topology(file)) as client:
        network = client.get("/console/network").json()
    (root,) = (node for node in network["nodes"] if node["parent"] is None)
    assert (len(network["nodes"]), network["planned"], network["fault"]) == (907, True, None)
    assert [end["query"] for end in root["consumers"]] == ["Each"]
    assert sum(any(unit["produces"] for unit in node["units"]) for node in network["nodes"]) == 55


def test_a_rule_may_name_a_context_of_the_running_program(client):
    context = "CREATE CONTEXT Opened PARTITION BY meter OPENED BY Reading WHERE kind = 'cover' FOR 1 MINUTE"
    rule = "CREATE STREAM Inside AS\nSELECT meter FROM Reading DURING Opened"
    assert client.post("/queries", json={"sql": context}).is_success
    fault = check(client, rule + "x")["fault"]
    assert (fault["line"], fault["column"]) == (2, 34) and "is not declared" in fault["message"]
    assert check(client, rule)["fault"] is None
    assert client.post("/queries", json={"sql": rule}).json()["added"] == ["Inside"]
