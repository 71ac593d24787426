import threading
from contextlib import contextmanager

import httpx
import pytest

from gridcep.console.app import application
from gridcep.console.guard import LARGEST_BODY
from gridcep.console.listener import bind, serving, url_of
from gridcep.model.errors import ProgramError
from gridcep.runtime.live import feed
from tests.console.consoles import metrics
from tests.runtime.live.rig import Rig, at

APP = """CREATE STREAM S (ts TIMESTAMP, v BIGINT) TIME ts;
CREATE STREAM Big AS SELECT v FROM S WHERE v > 10;"""
RULE = "CREATE STREAM Small AS SELECT v FROM S WHERE v < 0"


@contextmanager
def running(folder, token=None):
    rig = Rig(folder, APP, evidence=True).start()
    loop = threading.Thread(target=rig.server.run)
    loop.start()
    listening = bind("0", token)
    with (
        application(rig.server, token) as app,
        serving(app, listening),
        httpx.Client(base_url=url_of(listening), timeout=60, trust_env=False) as client,
    ):
        try:
            yield client
        finally:
            rig.server.stop()
            loop.join()
            rig.crash()


@pytest.fixture
def client(tmp_path):
    with running(tmp_path) as client:
        yield client


def post(client, *values):
    return client.post("/streams/s/events", json=[{"ts": at(0), "v": v} for v in values])


def names(client, **options):
    return [rule["name"] for rule in client.get("/queries", **options).json()]


def test_events_go_in_and_results_rejects_and_metrics_come_out(client):
    receipt = post(client, 1, 11, "many").json()
    assert (receipt["accepted"], receipt["rejected"]) == (2, 1) and "many" in receipt["causes"][0]
    lines = f'{{"ts":"{at(0)}","v":12}}\n{{"ts":"{at(-5)}","v":13}}\n'
    client.post("/streams/S/events", content=lines, headers={"Content-Type": "application/x-ndjson"})
    binary = {"ce-specversion": "1.0", "ce-id": "1", "ce-source": "m1", "ce-time": at(1)}
    client.post("/streams/S/events", json={"v": 14}, headers=binary)
    assert client.post("/streams/S/events", content=b"{").status_code == 400
    assert client.post("/streams/Big/events", json={}).status_code == 404

    recent = client.get("/streams/big/recent?limit=2&evidence=true").json()
    assert [(row["number"], row["result"]) for row in recent] == [(3, {"v": 13}), (4, {"v": 14})]
    assert recent[0]["evidence"][0]["attributes"]["v"] == 13
    assert len(client.get("/rejects").json()) == 2
    assert client.get("/rejects?kind=late").json() == []
    samples = metrics(client)
    assert samples["gridcep_events_total", "accepted", "S"] == 5
    assert samples["gridcep_results_total", "Big"] == 4
    assert client.get("/healthz").json() == {"status": "ok"}
    assert {"/queries", "/streams/{stream}/events", "/metrics"} <= set(
        client.get("/openapi.json").json()["paths"]
    )


def test_rules_are_added_replaced_and_removed(client):
    assert client.post("/queries", json={"sql": RULE}).json()["added"] == ["Small"]
    assert client.post("/queries", content=RULE).status_code == 409
    changes = client.put("/queries/small", content=RULE + " AND v > -9").json()
    assert (changes["kept"], changes["reset"]) == (["Big", "Small"], [])
    refusal = client.put("/queries/Small", content=RULE + "\nAND w > 1")
    assert (refusal.status_code, refusal.json()["line"], refusal.json()["column"]) == (400, 2, 5)
    for body in (RULE, b"\xff", '{"sql": 1}', '{"sql": "\\ud800"}'):
        assert client.put("/queries/Other", content=body).status_code == 400
    assert names(client) == ["S", "Big", "Small"]
    assert [client.delete(f"/queries/{name}").status_code for name in ("S", "Big", "Big")] == [400, 200, 404]
    assert client.delete("/queries/Small").status_code == 200
    assert post(client, 1).json()["accepted"] == 1


def test_a_subscriber_resumes_and_is_told_what_it_missed(client, monkeypatch):
    def read(count, resume_at=""):
        with client.stream("GET", "/streams/Big/events", headers={"Last-Event-ID": resume_at}) as events:
            if not resume_at:
                post(client, 11)
            lines = (line for line in events.iter_lines() if line[:1] not in ":")
            return [next(lines) for _ in range(count)]

    monkeypatch.setattr(feed, "_MOST_BATCHES", 1)
    event_id, data = read(2)
    assert data == 'data: {"v":11}'
    post(client, 12, 13)
    post(client, 14)
    gap, missed, _, data = read(4, event_id.removeprefix("id: "))
    assert (gap, missed, data) == ("event: gap", 'data: {"missed":2}', 'data: {"v":14}')


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://page.invalid"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "page.invalid", "Origin": "http://page.invalid"},
        {"Host": "127.0.0.1.page.invalid"},
    ],
)
def test_a_page_from_another_origin_cannot_drive_it(client, headers):
    assert client.post("/queries", content=RULE, headers=headers).status_code == 403
    assert names(client, headers={"Origin": str(client.base_url)}) == ["S", "Big"]


def test_a_body_has_a_limit_with_or_without_a_length(client):
    body = b" " * (LARGEST_BODY + 1)
    for content in (body, iter([body[:9], body[9:]])):
        assert client.post("/streams/S/events", content=content).status_code == 413


def test_a_token_guards_all_but_health(tmp_path):
    with running(tmp_path, "sesame") as client:
        for headers in ({}, {"Authorization": "Bearer mistaken"}, {"Authorization": "sesame"}):
            assert client.post("/queries", content=RULE, headers=headers).status_code == 401
            for path in ("/metrics", "/status", "/openapi.json", "/streams/Big/events", "/rejects"):
                assert client.get(path, headers=headers).status_code == 401
        assert client.get("/healthz").status_code == 200
        assert names(client, headers={"Authorization": "Bearer sesame"}) == ["S", "Big"]


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "gateway.invalid:0"])
def test_any_other_address_than_loopback_needs_a_token(address):
    with pytest.raises(ProgramError, match="needs a token"):
        bind(address, None)
