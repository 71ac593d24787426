"""`gridcep serve` as its users run it: a process of its own, real sockets, and signals."""

import json
import random
import signal
import subprocess
import threading
import time

import pytest

from tests.runtime.live.rig import at
from tests.services import GRIDCEP, read_lines, wait_until

TAMPER = """
CREATE STREAM Cover (ts TIMESTAMP, meter TEXT, place TEXT) TIME ts;
CREATE STREAM Voltage (ts TIMESTAMP, place TEXT, voltage DOUBLE) TIME ts;
CREATE STREAM Low AS SELECT place, voltage FROM Voltage WHERE voltage < 207;
CREATE STREAM Suspected AS SELECT place, c.meter, c.ts AS opened, v.ts AS seen
FROM SEQUENCE (Cover c, Voltage v) PARTITION BY place WITHIN 2 MINUTES;
"""
QUERIES = ("Low", "Suspected")
FILES = [part for name in QUERIES for part in ("--output", f"{name}={name}.jsonl")]
KILLS = 20


@pytest.fixture(autouse=True)
def app(tmp_path):
    (tmp_path / "app.sql").write_text(TAMPER)


def gridcep(folder, *arguments):
    return subprocess.run([*GRIDCEP, *arguments], cwd=folder, capture_output=True, text=True, timeout=120)


class Load:
    """Old events on two streams, among them equal times and honest identical messages."""

    def __init__(self, folder, publish):
        self.folder = folder
        self._publish = publish
        self._chance = random.Random(1)
        self._second = 0
        self._sent = {"Cover": [], "Voltage": []}

    def burst(self):
        chance, events = self._chance, {"Cover": [], "Voltage": []}
        for _ in range(8):
            self._second += chance.choice([0, 1, 1, 7])
            event = {"ts": at(self._second), "place": f"p{chance.randrange(12)}"}
            events["Cover"].append({**event, "meter": f"m{chance.randrange(50)}"})
            place, voltage = f"p{chance.randrange(12)}", chance.choice([190.5, 230.5])
            events["Voltage"] += [{**event, "place": place, "voltage": voltage}] * chance.choice([1, 1, 2])
        self._second += 1
        for stream, burst in events.items():
            self._publish(stream, burst)
            self._sent[stream] += burst

    def during(self, action):
        done = threading.Event()

        def flow():
            while not done.wait(0.01):
                self.burst()

        thread = threading.Thread(target=flow)
        thread.start()
        try:
            action()
        finally:
            done.set()
            thread.join()

    def assert_same_as_run(self, server):
        for stream, events in self._sent.items():
            (self.folder / f"{stream}.jsonl").write_text(
                "".join(json.dumps(event) + "\n" for event in events)
            )
        inputs = [part for stream in self._sent for part in ("--input", f"{stream}={stream}.jsonl")]
        ran = gridcep(self.folder, "run", "app.sql", *inputs, *(part.replace("=", "=run-") for part in FILES))
        assert ran.returncode == 0, ran.stderr

        def lines(name):
            return sorted((self.folder / f"{name}.jsonl").read_text().splitlines())

        wait_until(lambda: all(len(lines(name)) >= len(lines(f"run-{name}")) for name in QUERIES))
        server.stop()
        for name in QUERIES:
            assert lines(name) == lines(f"run-{name}") and lines(name)
        for stream, events in self._sent.items():
            assert f" {len(events):,} accepted, 0 rejected, 0 late" in server.log.partition(f"\n{stream}:")[2]


def tamper_server(serve, urls, *more):
    inputs = [part for stream, url in urls.items() for part in ("--input", f"{stream}={url}")]
    return serve("app.sql", *inputs, *FILES, "--state", "state", "--checkpoint-interval", 0.05, *more)


def kill_again_and_again(server, load):
    chance = random.Random(2)

    def kill_soon():
        time.sleep(chance.uniform(0, 0.25))
        server.kill()

    for _ in range(KILLS):
        server.start()
        load.during(kill_soon)
        load.burst()
    load.assert_same_as_run(server.start())


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_twenty_kills_under_mqtt_load(tmp_path, serve, mosquitto):
    server = tamper_server(serve, {stream: mosquitto.url(stream) for stream in ("Cover", "Voltage")})
    kill_again_and_again(server, Load(tmp_path, mosquitto.publish))


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_twenty_kills_under_kafka_load(tmp_path, serve, kafka):
    topics = {stream: kafka.new_topic() for stream in ("Cover", "Voltage")}
    server = tamper_server(serve, {stream: kafka.url(topic) for stream, topic in topics.items()})

    def publish(stream, events):
        kafka.publish(topics[stream], events, lambda event: int(event["place"][1:]) % kafka.PARTITIONS)

    kill_again_and_again(server, Load(tmp_path, publish))


def test_the_broker_restarts(tmp_path, serve, mosquitto):
    urls = {stream: mosquitto.url(stream) for stream in ("Cover", "Voltage")}
    mosquitto.collect("alerts", client_id="operator")
    mosquitto.stop()
    server = tamper_server(serve, urls, "--output", f"Low={mosquitto.url('alerts')}").start(ready=False)
    server.wait_for("Trying again")
    assert "ready" not in server.log
    mosquitto.start()
    server.wait_for("is ready")
    load = Load(tmp_path, mosquitto.publish)
    for _ in range(2):
        load.during(lambda: time.sleep(0.1))
        mosquitto.stop()
        mosquitto.start()
    load.burst()
    received = mosquitto.collect("alerts", client_id="operator")

    def alerts():
        by_id = {alert.pop("_id"): alert for alert in (json.loads(message.payload) for message in received)}
        return list(by_id.values())

    load.assert_same_as_run(server)
    wait_until(lambda: alerts() == read_lines(tmp_path / "Low.jsonl"))


def test_rules_change_by_command_and_by_signal_and_no_secret_shows(tmp_path, serve, mosquitto):
    httpx = pytest.importorskip("httpx")
    url = mosquitto.url("Voltage?user=ann&password_env=BROKER_PASSWORD")
    (tmp_path / "token").write_text("sesame-token\n")
    api = ("--token-file", "token")
    arguments = ["app.sql", "--input", f"Voltage={url}", "--state", "state", "--http", "127.0.0.1:0", *api]
    server = serve(*arguments, env={"BROKER_PASSWORD": "sesame-password"}).start()
    api = (*api, "--http", server.url)

    (tmp_path / "high.sql").write_text("CREATE STREAM High AS\nSELECT volts FROM Voltage")
    refused = gridcep(tmp_path, "rules", "add", "high.sql", *api)
    assert refused.returncode == 2 and refused.stderr.startswith("high.sql:2:8:")
    (tmp_path / "high.sql").write_text(
        "CREATE STREAM High AS SELECT voltage FROM Voltage WHERE voltage > 253"
    )
    assert "Added: High." in gridcep(tmp_path, "rules", "add", "high.sql", *api).stdout
    (tmp_path / "app.sql").write_text(TAMPER.replace("207", "200"))
    server.process.send_signal(signal.SIGHUP)
    server.wait_for("State kept: Low")

    with httpx.Client(
        base_url=server.url, headers={"Authorization": "Bearer sesame-token"}, timeout=60
    ) as client:
        client.post("/streams/Cover/events", json={"ts": at(0), "meter": "m1", "place": "p1"})
        with client.stream("GET", "/streams/High/events") as events:
            mosquitto.publish("Voltage", [{"ts": at(30), "place": "p1", "voltage": 260.5}])
            assert next(line for line in events.iter_lines() if "data" in line) == 'data: {"voltage":260.5}'
        shown = client.get("/metrics").text + client.get("/status").text
    assert wait_until(lambda: read_lines(tmp_path / "stdout"))[0]["meter"] == "m1"
    assert gridcep(tmp_path, "serve", *arguments[:1], "--state", "state").returncode == 1
    server.stop()
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert "sesame" not in shown + server.log and b"sesame" not in stored
