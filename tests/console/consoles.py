"""A server with its console, in the test's own process."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
from prometheus_client.parser import text_string_to_metric_families

from gridcep.cli.serving import Api
from gridcep.operators.alarm import AlarmOperator
from gridcep.runtime.device.server import RegionServer
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.settings import Settings
from gridcep.runtime.live.watermarks import Timing
from tests.runtime.device.fleet import Fleet, Load, Post

APP = """
CREATE STREAM Reading (ts TIMESTAMP, meter TEXT, kind TEXT, voltage DOUBLE) TIME ts;
CREATE STREAM Tampering AS
SELECT meter, r.voltage
FROM SEQUENCE (Reading c WHERE kind = 'cover', Reading r WHERE kind = 'volts' AND voltage < 207)
PARTITION BY meter WITHIN 10 SECONDS
QOS latency <= 60000 ms AND memory <= 1000 EVENTS;
CREATE STREAM Dip AS SELECT meter, state FROM ALARM (Reading) PARTITION BY meter RAISE WHEN voltage < 207;
"""
SKIPS = """CREATE STREAM Skips AS SELECT * FROM Reading MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts
MEASURES count(*) AS n AFTER MATCH SKIP TO FIRST A PATTERN (A) DEFINE A AS voltage = 999)"""
START = datetime(2026, 1, 1, tzinfo=UTC)


def event(second, meter, voltage=None):
    """Without a voltage, the opening of a cover."""
    moment = (START + timedelta(seconds=second)).isoformat()
    return {"ts": moment, "meter": meter, "kind": "cover" if voltage is None else "volts", "voltage": voltage}


def plain_settings(folder, sql=APP, may_infer=False, **settings):
    rules = Rules("app.sql", sql, may_infer=may_infer)
    return Settings(rules, folder / "state", timing=Timing(idle=None), has_api=True, **settings)


def plain_server(folder, sql=APP, **settings):
    return Server(plain_settings(folder, sql, **settings))


@contextmanager
def running(server, token=None, topology=None, deployment=None):
    """Gives a client that has the token."""
    api = Api.bind("0", token)
    headers = {} if token is None else {"Authorization": f"Bearer {token}"}
    with (
        server,
        api.serving(server, topology, deployment),
        httpx.Client(base_url=api.url, headers=headers, timeout=60, trust_env=False) as client,
    ):
        loop = threading.Thread(target=server.run)
        loop.start()
        try:
            yield client
        finally:
            server.stop()
            loop.join()


@contextmanager
def placement_running(folder, dead=()):
    """Nodes that have had some events, each on a thread of its own. Gives them, and a client of `control`."""
    fleet = Fleet(folder).deploy()
    fleet.feed(Load().burst(5))
    fleet.round(10)
    for node in (*dead, "control"):
        fleet.kill(node)
    loops = [threading.Thread(target=server.run) for server in fleet.servers.values()]
    for loop in loops:
        loop.start()
    try:
        settings = fleet.settings(["control"], folder / "control")
        with running(RegionServer(settings, Post(fleet, ["control"]))) as client:
            yield fleet, client
    finally:
        for server, loop in zip(fleet.servers.values(), loops, strict=True):
            server.stop()
            loop.join()
        fleet.close()


def post(client, *events):
    return client.post("/streams/Reading/events", json=events).json()


def metrics(client):
    """By name and then the labels' values, in the order of the labels' names."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def make_trouble(client, monkeypatch, slow):
    """A clock behind and one ahead, an event that is late for Tampering, a failed key and a stopped query."""
    client.post("/queries", json={"sql": SKIPS})
    offsets = {**{f"m{number}": 0 for number in range(8)}, slow: -7200, "fast": 600}

    def send(*readings):
        now = (datetime.now(UTC) - START).total_seconds()
        post(client, *(event(now + offset, meter, voltage) for meter, offset, voltage in readings))

    for _ in range(4):
        send(*((meter, offset, 230) for meter, offset in offsets.items()))
    monkeypatch.setattr(AlarmOperator, "push", lambda *_: 1 / 0)
    send(("m1", 0, None), (slow, -7200, 999))
    send(("m1", -20, None))
    send(("m1", 0, 230))


def rule_names(client):
    return [rule["name"] for rule in client.get("/queries").json()]
