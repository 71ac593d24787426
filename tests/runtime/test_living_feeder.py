import signal

import httpx
import msgspec

from gridcep.model.time import SECOND, parse_moment
from gridcep.runtime.demo.living import living_rules
from gridcep.runtime.demo.scenes import CYCLE_SECONDS, TICKS_A_SECOND, events_at
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.settings import Settings
from tests.services import GRIDCEP, Serve, wait_until


def test_the_storm_sheds_only_routine_work_and_every_theft_is_found(tmp_path):
    clock = [parse_moment("2026-01-01")]
    with Server(Settings(living_rules(), tmp_path, has_api=True), clock=lambda: clock[0]) as server:
        for tick in range(CYCLE_SECONDS * TICKS_A_SECOND):
            clock[0] += SECOND // TICKS_A_SECOND
            for stream, events in events_at(tick, clock[0]).items():
                server.post(stream, [msgspec.json.encode(event) for event in events])
            if tick % 8 == 7:
                server.step()
        status, plan = server.status_now(), server.pipeline.plan
    engine = status["engine"]
    losing = {name for name, unit in engine["units"].items() if unit["shed_state"] or unit["shed"]}
    assert losing and losing <= {stage.id for stage in plan.own_stages["Interruption"]}
    assert engine["streams"]["Tampering"]["events"] == 8
    assert engine["streams"]["TamperWave"]["events"] == 4
    assert status["events"]["Reading"]["late"] and status["events"]["Reading"]["rejected"]


def test_the_demo_serves_the_console_and_leaves_nothing_behind(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    demo = Serve(tmp_path, env={"TMPDIR": str(temporary)})
    demo.command = [*GRIDCEP, "demo", "--http", "127.0.0.1:0"]
    try:
        with httpx.Client(base_url=demo.start().url, trust_env=False, timeout=60) as client:
            assert "<title>gridcep</title>" in client.get("/").text
            wait_until(lambda: client.get("/streams/Tampering/recent").json(), step=0.2)
        assert any(temporary.iterdir())
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(60) == 0, demo.log
    finally:
        demo.kill()
    assert not any(temporary.iterdir())
