import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx

from gridcep.console import why
from gridcep.runtime.device.server import RegionServer
from tests.console.consoles import APP, event, plain_server, post, running
from tests.runtime.device.fleet import Fleet, Load, Post
from tests.services import wait_until

QUESTION = {"query": "Tampering", "key": "m1"}


def test_the_keys_are_the_querys_columns_and_their_recent_values(tmp_path):
    with running(plain_server(tmp_path)) as client:

        def keys(query):
            return client.get("/why/keys", params={"query": query})

        assert keys("Tampering").json() == {"key_columns": ["meter"], "recent": []}
        post(client, event(0, "m2"), event(1, "m1", 230), event(2, None, 230), event(3, "m2", 230))
        assert keys("tampering").json()["recent"] == ["m1", "m2"]
        post(client, *(event(4, f"new-{number:03}", 230) for number in range(200)))
        assert keys("Dip").json()["recent"] == [f"new-{number}" for number in range(150, 200)]
        assert keys("Tamper").status_code == 404
        assert 'Did you mean "Tampering"?' in keys("Tamper").json()["error"]


def test_a_second_trace_is_refused_while_one_runs_and_events_still_enter(tmp_path, monkeypatch):
    began, release, trace = threading.Event(), threading.Event(), why.ask_server

    def held(*arguments):
        began.set()
        release.wait(60)
        return trace(*arguments)

    monkeypatch.setattr(why, "ask_server", held)
    with running(plain_server(tmp_path)) as client, ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.get, "/why", params=QUESTION)
        try:
            assert began.wait(60)
            refused = client.get("/why", params=QUESTION)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert post(client, event(0, "m1"))["accepted"] == 1
        finally:
            release.set()
        assert first.result().status_code == 200
        assert client.get("/why", params={"query": "Missing"}).status_code == 404
        assert client.get("/why", params=QUESTION).status_code == 200


def test_both_routes_need_the_token(tmp_path):
    with running(plain_server(tmp_path), "secret") as client:
        post(client, event(0, "m1"))
        for path in ("/why", "/why/keys"):
            stranger = httpx.get(client.base_url.join(path), params=QUESTION, trust_env=False)
            assert stranger.status_code == 401
            assert "m1" in client.get(path, params=QUESTION).text


def test_only_as_much_input_is_kept_as_was_asked_for(tmp_path):
    with running(plain_server(tmp_path, why_bytes=20_000)) as client:
        post(client, event(0, "m1"))
        assert client.get("/why", params=QUESTION).json()["reach"]["complete"]
        for second in range(1, 20):
            post(client, event(second, "m2", 230))
        assert not client.get("/why", params=QUESTION).json()["reach"]["complete"]
        assert client.get("/why/keys", params=QUESTION).json()["recent"] == ["m2"]


def test_with_no_memory_for_it_nothing_is_kept_and_the_answer_says_how_to_turn_it_on(tmp_path):
    with running(server := plain_server(tmp_path, why_bytes=0)) as client:
        post(client, event(0, "m1"), event(1, "m1", 150), event(2, "m2", 230))
        assert server.recent is None
        assert len(client.get("/streams/Tampering/recent").json()) == 1
        for path in ("/why", "/why/keys"):
            refused = client.get(path, params=QUESTION)
            assert refused.status_code == 404
            assert "--why-memory 32" in refused.json()["error"]


def test_events_without_a_time_column_are_asked_for_by_their_arrival(tmp_path):
    with running(plain_server(tmp_path, "SELECT meter FROM Reading", may_infer=True)) as client:
        before = datetime.now(UTC)
        post(client, {"meter": "m1"})
        (result,) = client.get("/why", params={"query": "result", "from": before.isoformat()}).json()[
            "results"
        ]
        assert before <= datetime.fromisoformat(result["time"]) <= datetime.now(UTC)


def test_a_match_that_lacks_only_the_end_is_open_until_another_event_comes(tmp_path):
    last = """CREATE STREAM Last AS SELECT * FROM Reading MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts
        MEASURES count(*) AS n PATTERN (A $) DEFINE A AS kind = 'cover')"""
    with running(plain_server(tmp_path, APP + last)) as client:

        def attempt():
            steps = client.get("/why", params={"query": "Last", "key": "m1"}).json()["steps"]
            return next(each for each in steps[-1]["findings"] if "took A" in each["text"])

        post(client, event(0, "m1"), event(1, "m2", 230))
        assert attempt()["outcome"] == "open" and "waits for the end of the input" in attempt()["text"]
        post(client, event(2, "m1", 230), event(3, "m2", 230))
        assert (attempt()["outcome"], attempt()["cause"]) == ("stopped", "anchor")


def test_a_node_of_a_placement_says_where_the_input_that_it_lacks_is_read(tmp_path):
    fleet = Fleet(tmp_path).deploy()
    fleet.feed(Load().burst(5))
    fleet.round(10)
    for node in list(fleet.servers):
        fleet.kill(node)

    def started(node):
        return running(RegionServer(fleet.settings([node], tmp_path / node), Post(fleet, [node])))

    with started("hub") as client:
        refused = client.get("/why", params={"query": "Suspected"})
        assert refused.status_code == 400 and "Cover on east, and Voltage on west" in refused.json()["error"]
        assert wait_until(lambda: client.get("/console/pulse").json()["summary"])["received"] > 0
    with started("west") as client:
        partial, whole = (client.get("/why", params={"query": name}).json() for name in ("Suspected", "Low"))
        assert partial["summary"].startswith("On this server's input alone, Suspected")
        assert "reads Cover on east." in partial["notes"][0]
        assert whole["summary"].startswith("Low")
