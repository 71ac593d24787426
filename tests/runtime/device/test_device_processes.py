"""`gridcep serve --node` as its users run it: processes, Mosquitto, signals and a link that is cut."""

import json
import re
import shutil
import signal
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from gridcep.cli.live_options import routes
from gridcep.cli.serve_node import RegionFlags
from gridcep.cli.serve_sensors import SensorFlags
from gridcep.model.errors import ProgramError
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.settings import Settings
from tests.runtime.device.fleet import STREAMS, TAMPER, TOPOLOGY, Load, lines, placed
from tests.runtime.device.proxy import Proxy
from tests.services import GRIDCEP, read_lines, wait_until

ADDED = "CREATE STREAM Covers AS SELECT meter FROM Cover;"
QUERIES = ("Low", "Suspected")
TWO_DEVICES = """
nodes: {east: {memory: 2000}, west: {memory: 2000}, control: {memory: 1000000}}
links: [{a: east, b: control, latency: 5 ms}, {a: west, b: control, latency: 5 ms}]
producers: {Cover: east, Voltage: west}
consumers: {Low: control, Suspected: control}
"""


def append(folder, events):
    for stream, burst in events.items():
        with (folder / f"{stream}.jsonl").open("a") as file:
            file.writelines(json.dumps(event) + "\n" for event in burst)


@contextmanager
def flowing(folder, load):
    done = threading.Event()

    def flow():
        while not done.wait(0.05):
            append(folder, load.burst(5))

    thread = threading.Thread(target=flow)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
def test_a_cut_link_a_broker_restart_a_new_rule_and_kills_lose_and_repeat_nothing(tmp_path, mosquitto, serve):
    (tmp_path / "app.sql").write_text(TAMPER)
    (tmp_path / "topology.yaml").write_text(TWO_DEVICES)
    place = ["place", "app.sql", "--topology", "topology.yaml", "--save", "placed.json"]
    subprocess.run([*GRIDCEP, *place], cwd=tmp_path, check=True, capture_output=True)
    load = Load()
    append(tmp_path, load.burst(5))

    def node(name, port, *flags):
        broker = f"mqtt://127.0.0.1:{port}/grid/7"
        common = ["--placement", "placed.json", "--idle", "inf", "--checkpoint-interval", "1"]
        return serve("app.sql", "--node", name, "--broker", broker, "--state", name, *common, *flags)

    def await_results():
        """Until both devices have been heard of after now."""
        now = load.sent["Cover"][-1]["ts"]
        wait_until(
            lambda: any(row["opened"] > now for row in read_lines(tmp_path / "Suspected.jsonl")), step=0.1
        )

    outputs = ["--output=*=all.jsonl", *(f"--output={q}={q}.jsonl" for q in QUERIES)]
    with closing(Proxy(mosquitto.port)) as link:
        east = node("east", mosquitto.port, "--input", "Cover=Cover.jsonl").start(ready=False)
        west = node("west", link.port, "--input", "Voltage=Voltage.jsonl").start(ready=False)
        control = node("control", mosquitto.port, *outputs).start()
        with flowing(tmp_path, load):
            await_results()
            link.cut = True
            time.sleep(1.5)
            west.kill()
            west.start(ready=False)
            control.kill()
            control.start()
            link.cut = False
            await_results()
            mosquitto.process.kill()
            mosquitto.stop()
            mosquitto.start()
            await_results()
            mosquitto.publish("grid/7/control/east", [b"not a frame"])
            (tmp_path / "app.sql").write_text(TAMPER + ADDED)
            for server in (west, control):
                server.process.send_signal(signal.SIGHUP)
            for victim in (east, control):
                victim.kill()
                victim.start()
                await_results()
            wait_until(lambda: "Covers" in (tmp_path / "all.jsonl").read_text())
        append(tmp_path, load.last())
        expected = {query: load.expected(TAMPER, query) for query in QUERIES}
        wait_until(lambda: all(len(lines(tmp_path / f"{q}.jsonl")) >= len(expected[q]) for q in QUERIES))
        if (proc := Path(f"/proc/{west.process.pid}")).exists():
            assert int(re.search(r"VmHWM:\s*(\d+)", (proc / "status").read_text())[1]) * 1024 < 150e6
            assert not re.search("highspy|pandas|/ray/", (proc / "maps").read_text())
        for server in (east, west, control):
            server.stop()
    assert {query: lines(tmp_path / f"{query}.jsonl") for query in QUERIES} == expected
    (reject,) = read_lines(tmp_path / "control" / "rejects.jsonl")
    assert (reject["origin"], reject["text"]) == ("grid/7/control/east", "not a frame")


def test_the_channels_go_over_tls_within_the_manuals_access_list(tmp_path, mosquitto, serve):
    if not (shutil.which("openssl") and shutil.which("mosquitto_passwd")):
        pytest.skip("missing service: openssl or mosquitto_passwd is not installed")
    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    for command in (
        f"{certify} -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem",
        "mosquitto_passwd -b -c passwords west sesame",
        "mosquitto_passwd -b passwords control sesame",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "acl").write_text("pattern read grid/%u/+\npattern write grid/+/%u\n")
    files = {"certfile": "cert.pem", "keyfile": "key.pem", "password_file": "passwords", "acl_file": "acl"}
    mosquitto.stop()
    mosquitto.configure("allow_anonymous false", *(f"{key} {tmp_path / name}" for key, name in files.items()))
    mosquitto.start()
    sql = f"{STREAMS} CREATE STREAM Low AS SELECT place, voltage FROM Voltage WHERE voltage < 207;"
    topology = TWO_DEVICES.replace("Cover: east, ", "").replace(", Suspected: control", "")
    (tmp_path / "app.sql").write_text(sql)
    (tmp_path / "placed.json").write_text(placed(Rules("", sql).compile(), topology).to_json())
    load = Load()
    append(tmp_path, load.burst(50))

    def node(name, state, options, *flags):
        broker = f"mqtts://{name}@127.0.0.1:{mosquitto.port}/grid?password_env=SECRET{options}"
        flags = ["--node", name, "--placement", "placed.json", "--broker", broker, "--state", state, *flags]
        return serve("app.sql", *flags, env={"SECRET": "sesame"}).start(ready=False)

    untrusting = node("control", "untrusting", "", "--output", "Low=none.jsonl")
    node("west", "west", "&ca=cert.pem", "--input", "Voltage=Voltage.jsonl")
    node("control", "control", "&ca=cert.pem", "--output", "Low=Low.jsonl")
    assert untrusting.process.wait(60) == 1
    assert "certificate is not trusted" in untrusting.log and "Traceback" not in untrusting.log
    expected = load.expected(sql, "Low")
    wait_until(lambda: len(lines(tmp_path / "Low.jsonl")) >= len(expected) > 0)
    assert lines(tmp_path / "Low.jsonl") == expected


def test_a_refused_login_ends_the_start(tmp_path, mosquitto, serve):
    mosquitto.stop()
    mosquitto.configure("allow_anonymous false")
    mosquitto.start()
    (tmp_path / "app.sql").write_text(TAMPER)
    (tmp_path / "placed.json").write_text(placed(Rules("", TAMPER).compile(), TOPOLOGY, "hub").to_json())
    flags = ["--node", "hub", "--placement", "placed.json", "--broker", mosquitto.url(""), "--state", "hub"]
    server = serve("app.sql", *flags).start(ready=False)
    assert server.process.wait(60) == 1
    assert "refused the connection (Not authorized)" in server.log and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"node": "easst"}, 'puts nothing on a node "easst". Did you mean "east"'),
        ({"node": "east"}, "reads Cover on east. Start it with --input Cover=URL"),
        ({"inputs": ["Voltage=v.jsonl"]}, "reads Voltage on west, not on hub"),
        ({"outputs": ["Low=low.jsonl"]}, "delivers Low to control, not to hub"),
        ({"node": "control"}, "delivers Low to control. Start it with --output Low="),
        ({"sql": TAMPER.replace("BY place", "BY place, ts")}, "placement is of another application"),
        ({"controllers": ["hub"]}, "only that node --sensors"),
        ({"controllers": ["eest"]}, 'nothing on a node "eest"'),
        ({"broker": None}, "go together"),
        ({"broker": "kafka://127.0.0.1"}, "--broker takes mqtt://"),
        ({"broker": "mqtt://127.0.0.1/a/#"}, "cannot hold a wildcard"),
    ],
)
def test_what_is_missing_or_misplaced_is_named_before_anything_starts(tmp_path, given, complaint):
    pytest.importorskip("paho.mqtt", reason="missing service: paho-mqtt is not installed")
    placement = tmp_path / "placed.json"
    placement.write_text(placed(Rules("", TAMPER).compile(), TOPOLOGY, "hub").to_json())
    inputs, outputs = (routes("", given.get(kind)) for kind in ("inputs", "outputs"))
    settings = Settings(Rules("app.sql", given.get("sql", TAMPER)), tmp_path / "state", inputs, outputs)
    broker = given.get("broker", "mqtt://127.0.0.1")
    flags = RegionFlags([given.get("node", "hub")], placement, broker, given.get("controllers", ()))
    with pytest.raises(ProgramError, match=complaint):
        flags.open(settings, SensorFlags(None, None), None)
