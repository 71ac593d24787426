"""Scenarios on a real Ray cluster of three nodes. This runs inside a network namespace with only loopback.

It reads the name of a scenario and a folder from each line of its input, and answers with a line of JSON:
null, or the traceback. `test_on_ray.py` is the other end.
"""

import json
import os
import signal
import sys
import traceback
import urllib.request
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from gridcep.connectors.topology.network import parse_topology
from gridcep.runtime.cluster.isolation import is_isolated
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.cluster.local import LocalCluster, connection
from gridcep.runtime.cluster.placers import TopologyPlacer
from gridcep.runtime.cluster.slots import labelled_slots, labels_for
from tests.runtime.cluster import on_ray_live, rig
from tests.runtime.cluster.ray_rig import HEALTH_CHECKS, NODES, Nodes, gridcep
from tests.services import GRIDCEP, Mosquitto, Serve, read_lines, wait_until

TAMPER = rig.EXAMPLES / "meter_tamper"


def fleet_for(names):
    from gridcep.runtime.cluster.ray_pool import RayPool

    return closing(RayPool(partial(labelled_slots, names)))


def where_am_i(worker):
    import ray

    return ray.get_runtime_context().get_node_labels()


def examples(nodes, folder):
    with connection(nodes.address), ExitStack() as stack:
        fleets = {}
        for name in rig.NAMES:
            sql, paths = rig.example(name)
            own = rig.EXAMPLES / name / "topology.yaml"
            placer = TopologyPlacer(
                parse_topology(own.read_text() if own == TAMPER / own.name else rig.line_of_three(sql))
            )
            if (names := tuple(placer.nodes)) not in fleets:
                fleets[names] = stack.enter_context(fleet_for(names))
            results, _, status, _ = rig.deployed(sql, paths, fleets[names], placer)
            assert results == rig.embedded(sql, paths) != {}, name
            labels = fleets[names].ask(dict.fromkeys(fleets[names].workers, where_am_i))
            assert all(
                unit["node"] in labels[unit["worker"]].values() for unit in status["units"].values()
            ), name
            assert len({unit["worker"] for unit in status["units"].values()}) > 1, name


def move(nodes, folder):
    steps = [rig.trades(400)[start : start + 50] for start in range(0, 400, 50)]
    placer, results = TopologyPlacer(parse_topology(rig.line_of_three(rig.SPECULATORS))), rig.Collected()
    with connection(nodes.address), fleet_for(placer.nodes) as fleet:
        engine = ClusterEngine(rig.plan_of(rig.SPECULATORS), results.deliver, fleet, placer)
        rig.play(engine, steps[:4])
        before = engine.status()["units"]["Speculation.situation"]
        assert engine.move(engine.coordinator.layout.moved({"Speculation.situation": "c"}))
        after = engine.status()["units"]["Speculation.situation"]
        rig.play(engine, steps[4:], first=4)
    assert (before["worker"], after["worker"]) == ("b", "c")
    assert before["memory"] == after["memory"] > 0
    assert results == rig.live_reference(rig.SPECULATORS, steps)


def replicas_by_command(nodes, folder):
    rows = rig.trades(5_000)
    rows[77]["value"] = "much"
    common = [rig.EXAMPLES / "speculators" / "app.sql", "--input", rig.write_csv(folder / "t.csv", rows)]
    ours = gridcep("deploy", *common, "--ray", nodes.address, "--workers", 4, "--rejects", folder / "1.csv")
    theirs = gridcep("run", *common, "--rejects", folder / "2.csv")
    assert ours.returncode == 0, ours.stderr
    assert "in 2 replicas" in ours.stderr
    assert "5,000 read, 1 rejected" in ours.stderr
    assert ours.stdout == theirs.stdout
    assert (folder / "1.csv").read_text() == (folder / "2.csv").read_text()


def missing_label(nodes, folder):
    (folder / "net.yaml").write_text((TAMPER / "topology.yaml").read_text().replace("harbour", "harbor"))
    inputs = [f"--input={name}={TAMPER / name}.csv" for name in ("CoverOpenAlert", "BadVoltage")]
    done = gridcep(
        "deploy", TAMPER / "app.sql", "--topology", folder / "net.yaml", "--ray", nodes.address, *inputs
    )
    assert done.returncode == 2, done.stderr
    assert 'for harbor. Is it misspelt as "harbour"?' in done.stderr


def kill_in_mid_stream(nodes, folder):
    """The node that dies holds the subscription and the first stratum. Then the driver dies too."""
    rows, out, state = rig.trades(1_500), folder / "out.jsonl", folder / "state"
    (folder / "net.yaml").write_text(rig.line_of_three(rig.SPECULATORS).replace("Trade: a", "Trade: b"))
    app = rig.EXAMPLES / "speculators" / "app.sql"
    run = gridcep(
        "run",
        app,
        "-i",
        rig.write_csv(folder / "t.csv", rows),
        "--select",
        "Speculation",
        "--format",
        "jsonl",
    )
    expected = Counter(tuple(json.loads(line).values()) for line in run.stdout.splitlines())
    broker = Mosquitto(folder, "max_queued_messages 0").start()
    flags = ["--topology", folder / "net.yaml", "--ray", nodes.address, "--state", state, "--idle", "inf"]
    flags += ["-i", f"Trade={broker.url('trades')}", "-o", f"Speculation={out}", "--http", "127.0.0.1:0"]
    server = Serve(folder)
    server.command = [*GRIDCEP, "deploy", *map(str, [app, *flags])]

    def status():
        return json.loads(gridcep("status", "--state", state, "--json").stdout)

    def fetch(path):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{server.url}/{path}"
        ) as page:
            return page.read().decode()

    def results():
        return Counter((row["customer"], row["security"], row["ts"]) for row in read_lines(out))

    try:
        server.start()
        broker.publish("trades", rows[:500])
        wait_until(lambda: results().total() > 50)
        assert status()["units"]["Speculation.situation"]["worker"] == "b"
        broker.publish("trades", rows[500:600])
        nodes.kill("b")
        broker.publish("trades", rows[600:1_000])
        wait_until(lambda: status()["sources"]["Trade"]["events"] == 1_000)
        assert status()["lost_nodes"] == ["b"]
        assert 'gridcep_unit_memory{unit="SpeculativeCustomer.situation"}' in fetch("metrics")
        wait_until(lambda: '"lost_nodes":["b"]' in fetch("console/pulse"), step=0.5)
        network = json.loads(fetch("console/network"))
        placed = {unit["name"]: node["name"] for node in network["nodes"] for unit in node["units"]}
        assert not network["planned"] and placed["Speculation.situation"] != "b"
        assert "Speculation.situation" in [unit["name"] for unit in json.loads(fetch("console/units"))]
        server.kill()
        broker.publish("trades", [*rows[1_000:], {**rows[-1], "ts": rows[-1]["ts"] + 60, "value": 1}])
        server.start()
        wait_until(lambda: status()["sources"]["Trade"]["events"] == 1_501)
        assert "Speculation.situation" in gridcep("status", "--state", state).stdout
        assert gridcep("stop", "--state", state).stderr == "Stopped.\n"
        assert server.process.wait(60) == 0
        assert gridcep("status", "--state", state).returncode == 1
        assert results() == expected
        assert (folder / "stdout").read_text() == ""
    except AssertionError as error:
        raise AssertionError(server.log) from error
    finally:
        server.kill()
        broker.stop()


def main():
    assert is_isolated()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    os.environ.update(HEALTH_CHECKS)
    with LocalCluster([labels_for(names) for names in NODES.values()]) as cluster:
        nodes, scenarios = Nodes(cluster), vars(on_ray_live) | globals()
        for line in sys.stdin:
            name, folder = json.loads(line)
            try:
                nodes.mend()
                scenarios[name](nodes, Path(folder))
                print("null", file=answers)
            except Exception:
                print(json.dumps(traceback.format_exc()), file=answers)


if __name__ == "__main__":
    main()
