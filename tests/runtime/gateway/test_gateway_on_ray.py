"""`gridcep deploy --placement` as its users run it: Ray, Mosquitto and a device, with only loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from gridcep.runtime.cluster.isolation import is_isolated
from gridcep.runtime.cluster.local import LocalCluster
from gridcep.runtime.cluster.slots import labels_for
from gridcep.runtime.live.rules import Rules
from tests.runtime.cluster.ray_rig import Deployment, eventually, gridcep
from tests.runtime.cluster.test_on_ray import without_network
from tests.runtime.device.fleet import TAMPER, Load, lines, placed
from tests.runtime.device.proxy import Proxy
from tests.runtime.device.test_device_processes import append, flowing
from tests.services import GRIDCEP, Mosquitto, Serve, find_mosquitto, read_lines

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

# Readings go from the street to the hub, which has the matcher, and its results go back to the street.
TOPOLOGY = """
nodes: {street: {memory: 100, cpu: 0.01}, hub: {cpu: 10}, control: {memory: 100, cpu: 0.01}}
links: [{a: street, b: hub, latency: 5 ms}, {a: hub, b: control, latency: 5 ms}]
producers: {Cover: control, Voltage: street}
consumers: {Low: control, Suspected: street}
"""


def test_a_device_and_ray_lose_nothing_to_a_new_rule_a_cut_link_a_dead_node_and_a_dead_driver(tmp_path):
    pytest.importorskip("paho.mqtt", reason="missing service: paho-mqtt is not installed")
    if find_mosquitto() is None:
        pytest.skip("missing service: mosquitto is not installed")
    command = without_network(sys.executable, "-m", "tests.runtime.gateway.test_gateway_on_ray", tmp_path)
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "--node, --placement and --broker go together"),
        (["--node", "control", "--node", "hbu"], 'nothing on a node "hbu". Did you mean "hub"'),
        (["--node", "hub", "--input", "Voltage=file:v.jsonl"], "reads Voltage on street, not on hub"),
        (["--node", "hub", "--input", "Voltage@street=file:v.jsonl"], "street is no --node here"),
        (["--node", "hub", "--workers", 2], "Leave out --workers"),
    ],
)
def test_a_mistake_is_named_before_ray_starts(tmp_path, flags, complaint):
    (tmp_path / "app.sql").write_text(TAMPER)
    (tmp_path / "placed.json").write_text(placed(Rules("", TAMPER).compile(), TOPOLOGY, "hub").to_json())
    common = ["--ray", "local", "--placement", "placed.json", "--broker", "mqtt://127.0.0.1", "--state", "s"]
    command = without_network(*GRIDCEP, "deploy", "app.sql", *common, *flags)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and complaint in done.stderr, done.stderr


def check_reports(driver):
    assert driver.call("status")["covers"] == ["control", "hub"]
    metrics = driver.fetch("metrics")[1]
    assert 'gridcep_unit_memory{unit="Suspected.situation"}' in metrics and "gridcep_channel_" in metrics
    network = json.loads(driver.fetch("console/network")[1])
    assert {node["name"] for node in network["nodes"] if node["units"]} == {"street", "hub", "control"}
    eventually(lambda: "Suspected.situation" in driver.fetch("console/units")[1])
    eventually(lambda: '"covers":["control","hub","street"]' in driver.fetch("console/pulse")[1])
    shown = gridcep("status", "--state", driver.state).stdout
    assert "Covers control, hub." in shown and "street" in shown and "Suspected.situation" in shown, shown


def play(folder, stack):
    broker, load = Mosquitto(folder).start(), Load()
    stack.callback(broker.stop)
    link = stack.enter_context(closing(Proxy(broker.port)))
    common = ["--placement", "placed.json", "--idle", "inf", "--checkpoint-interval", 1]
    own = ["--node", "hub", "--node", "control", "-i", f"Cover=file:{folder}/Cover.jsonl"]
    driver = Deployment(folder, None, TAMPER, TOPOLOGY, *common, *own, "--broker", broker.url("grid"))
    placing = [
        "place",
        folder / "app.sql",
        "--topology",
        folder / "net.yaml",
        "--save",
        folder / "placed.json",
    ]
    assert gridcep(*placing).returncode == 0
    append(folder, load.burst(5))
    own = ["--node", "street", "--state", "street", "-i", "Voltage=Voltage.jsonl", "-o", "Suspected=s.jsonl"]
    device = Serve(folder, "app.sql", *common, *own, "--broker", f"mqtt://127.0.0.1:{link.port}/grid")
    stack.callback(device.kill)
    device.start(ready=False)

    def await_results():
        now = load.sent["Cover"][-1]["ts"]
        eventually(lambda: any(row["opened"] > now for row in read_lines(folder / "s.jsonl")))

    with LocalCluster([labels_for(["control"]), labels_for(["hub"])]) as cluster, driver:
        driver.address, driver.env = cluster.address, dict(os.environ)
        driver.start()
        with flowing(folder, load):
            await_results()
            assert driver.worker_of("Suspected.situation") == "hub"
            check_reports(driver)
            (folder / "app.sql").write_text(TAMPER + "CREATE STREAM Covers AS SELECT meter FROM Cover;")
            for process in (device.process, driver.process):
                process.send_signal(signal.SIGHUP)
            eventually(lambda: driver.engine["streams"].get("Covers", {}).get("events"))
            link.cut = True
            cluster.kill(1)
            eventually(lambda: driver.engine["lost_nodes"] == ["hub"])
            link.cut = False
            await_results()
            assert driver.worker_of("Suspected.situation") == "control"
            driver.kill()
    append(folder, load.burst(20))
    append(folder, load.last())
    expected = {query: load.expected(TAMPER, query) for query in ("Low", "Suspected")}
    driver.address, driver.env = "local", dict(os.environ)
    with driver.start():
        eventually(lambda: len(lines(folder / "s.jsonl")) >= len(expected["Suspected"]))
        eventually(lambda: len(driver.results("Low")) >= len(expected["Low"]))
        driver.stop()
    device.stop()
    assert lines(folder / "s.jsonl") == expected["Suspected"]
    assert sorted(json.dumps(row, separators=(",", ":")) for row in driver.results("Low")) == expected["Low"]


if __name__ == "__main__":
    assert is_isolated()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as resources:
        play(Path(sys.argv[1]), resources)
