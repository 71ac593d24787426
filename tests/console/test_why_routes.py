import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx

from gridcep.console import why
from tests.console.consoles import event, plain_server, post, running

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
