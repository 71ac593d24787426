"""`gridcep deploy` on Ray nodes that each see another folder under one path, as separate machines do."""

import ctypes
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gridcep.runtime.cluster.isolation import is_isolated
from gridcep.runtime.cluster.local import LocalCluster
from gridcep.runtime.cluster.slots import labels_for
from tests.runtime.cluster import rig
from tests.runtime.cluster.ray_rig import Deployment, eventually, gridcep
from tests.runtime.cluster.test_on_ray import without_network
from tests.services import Mosquitto, find_mosquitto

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

NEW_MOUNTS, NO_MOUNTS = 0x20000, 77
TOPOLOGY = rig.line_of_three(rig.SPECULATORS, key="customer")


def test_each_machine_reads_its_own_file_and_one_broker_is_subscribed_once(tmp_path):
    if find_mosquitto() is None:
        pytest.skip("missing service: mosquitto is not installed")
    command = without_network(sys.executable, "-m", "tests.runtime.cluster.test_inputs_on_ray", tmp_path)
    done = subprocess.run(command, cwd=rig.EXAMPLES.parent, capture_output=True, text=True)
    if done.returncode == NO_MOUNTS:
        pytest.skip("missing service: no mount namespace may be made here")
    assert done.returncode == 0, done.stderr


def over_files(address, folder):
    rows = {"a": rig.trades(1_500, seed=1), "b": rig.trades(2_000, seed=2)}
    rows["b"][77]["value"] = "much"
    paths = [rig.write_csv(folder / node / "today.csv", own) for node, own in rows.items()]
    app, path = rig.EXAMPLES / "speculators" / "app.sql", folder / "here" / "today.csv"
    (folder / "net.yaml").write_text(TOPOLOGY)
    ours = gridcep("deploy", app, "--ray", address, "--topology", folder / "net.yaml", "-i", f"Trade={path}")
    assert ours.returncode == 0, ours.stderr
    assert f"a reads {path} for Trade.\nb reads {path} for Trade." in ours.stderr
    assert f"b:{path}:79: value" in ours.stderr
    assert ours.stdout == gridcep("run", app, "-i", paths[0], "-i", paths[1]).stdout
    assert ours.stdout.count("\n") > 10


def live(address, folder):
    def append(node, rows):
        with (folder / node / "now.jsonl").open("a") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in rows)

    rows, broker = rig.trades(90), Mosquitto(folder).start()
    flags = [
        "-i",
        f"Trade=file:{folder}/here/now.jsonl",
        "-i",
        f"Trade={broker.url('trades')}",
        "--idle",
        "inf",
    ]
    sql = f"{rig.TRADE} CREATE STREAM Seen AS SELECT customer, value FROM Trade"
    append("a", rows[:20])
    try:
        with Deployment(folder, address, sql, TOPOLOGY, *flags) as deployment:
            deployment.start()
            append("b", rows[20:40])
            broker.publish("trades", rows[40:60])
            eventually(lambda: len(deployment.results("Seen")) >= 60)
            deployment.kill()
            append("a", rows[60:70])
            append("b", rows[70:80])
            broker.publish("trades", rows[80:])
            deployment.start()
            eventually(lambda: len(deployment.results("Seen")) >= 90)
            deployment.stop()
            seen = sorted((row["customer"], row["value"]) for row in deployment.results("Seen"))
            assert seen == sorted((row["customer"], row["value"]) for row in rows)
    finally:
        broker.stop()


def show_as_here(folder, node):
    """For this process from now on, and so for a node that it starts next."""
    (folder / node).mkdir()
    if ctypes.CDLL(None).unshare(NEW_MOUNTS):
        sys.exit(NO_MOUNTS)
    for arguments in (["--make-rprivate", "/"], ["--bind", folder / node, folder / "here"]):
        if subprocess.run(["mount", *arguments]).returncode:
            sys.exit(NO_MOUNTS)


def main(folder):
    assert is_isolated()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    (folder / "here").mkdir()
    with LocalCluster([labels_for(["c"])]) as cluster:
        for node in "ab":
            show_as_here(folder, node)
            cluster.add(labels_for([node]))
        show_as_here(folder, "driver")
        over_files(cluster.address, folder)
        live(cluster.address, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
