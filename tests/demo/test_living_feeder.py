import signal

import httpx

from gridcep.connectors.topology.network import parse_topology
from gridcep.demo import gateway
from gridcep.demo.feeder import packaged
from gridcep.demo.living import LivingFeeder
from gridcep.model.time import SECOND, parse_moment
from gridcep.runtime.live.reader import TICK
from tests.services import GRIDCEP, Serve, wait_until

START = parse_moment("2026-01-01")


def played(folder, seconds):
    """In virtual time, which passes only while the gateway works or the server is idle."""
    now = START

    def sleep(micros):
        nonlocal now
        now += micros

    with LivingFeeder(folder, parse_topology(packaged("living.yaml")), lambda: now, sleep) as server:
        while now < START + seconds * SECOND:
            if not server.step():
                sleep(TICK)
        return server.status_now(), server.pipeline.plan


def test_the_storm_overloads_the_gateway_and_only_routine_work_suffers(tmp_path):
    status, plan = played(tmp_path, 45)
    engine = status["engine"]
    losing = {name for name, unit in engine["units"].items() if unit["shed_state"] or unit["shed"]}
    assert losing and losing <= {stage.id for stage in plan.own_stages["Interruption"]}
    assert engine["streams"]["Interruption"]["latency_ms"]["max"] > 1_000
    assert engine["violations"] == []
    assert engine["streams"]["Tampering"]["events"] == 5
    assert engine["streams"]["TamperWave"]["events"] == 2
    assert status["events"]["Reading"]["late"] and status["events"]["Reading"]["rejected"]


def test_a_fast_processor_would_shed_nothing_in_that_storm(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "MICROS_PER_EVENT", 0)
    engine = played(tmp_path, 26)[0]["engine"]
    assert engine["shed"] == 0
    assert engine["streams"]["Interruption"]["events"] > 8_000


def test_the_demo_serves_the_console_and_leaves_nothing_behind(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    demo = Serve(tmp_path, env={"TMPDIR": str(temporary)})
    demo.command = [*GRIDCEP, "demo", "--http", "127.0.0.1:0"]
    try:
        with httpx.Client(base_url=demo.start().url, trust_env=False, timeout=60) as client:
            assert "<title>gridcep</title>" in client.get("/").text
            wait_until(lambda: client.get("/streams/Tampering/recent").json(), step=0.2)
        assert "modelled slow gateway" in demo.log
        assert any(temporary.iterdir())
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(60) == 0, demo.log
    finally:
        demo.kill()
    assert not any(temporary.iterdir())
