"""Devices' state folders written by earlier versions must still open, and go on as if nothing had happened.

`python -m tests.runtime.device.test_saved_device_state FOLDER` writes those of the running version.
"""

import re
import shutil
import sys
from pathlib import Path

import pytest

from gridcep.placement.deployment import Deployment
from gridcep.runtime.device import exchange
from tests.runtime.device.fleet import Fleet, Load

SAVED = Path(__file__).parent / "saved"
SQL = (SAVED / "app.sql").read_text()
BURSTS = 4


def start(fleet):
    return fleet.run(SQL, Deployment.from_json((SAVED / "placed.json").read_text()))


def unacknowledged(fleet, node):
    return sum(
        each["unacknowledged_messages"] for each in fleet.status(node)["channels"]["outgoing"].values()
    )


def first_part(fleet):
    """Leaves partial matches at the hub, and output in the spools from either side of a checkpoint."""
    load = Load()
    for cut in ((), {"control"}, {"control", "west"}, {"control", "west"}):
        for server in fleet.servers.values():
            server.checkpoint()
        fleet.cut = set(cut)
        fleet.feed(load.burst(15))
        fleet.round(30)


@pytest.mark.parametrize("version", ["version-1", "version-2"])
@pytest.mark.parametrize("fall_back", [False, True])
def test_saved_folders_go_on_like_nodes_that_never_stopped(fleet, caplog, version, fall_back):
    caplog.set_level("INFO")
    shutil.copytree(SAVED / version, fleet.folder, dirs_exist_ok=True)
    if fall_back:
        max(fleet.folder.glob("hub/checkpoint-*")).write_bytes(b"")
    start(fleet)
    assert unacknowledged(fleet, "east") > 0 and unacknowledged(fleet, "west") > 0
    (matcher,) = fleet.status("hub")["engine"]["units"].values()
    assert matcher["memory"] > 0
    load = Load()
    for _ in range(BURSTS):
        load.burst(15)
    fleet.feed(load.burst(15))
    fleet.feed(load.last())
    fleet.settle()
    for query in ("Low", "Suspected"):
        assert fleet.results(query) == load.expected(SQL, query) != []
    assert "afresh" not in caplog.text and "forgotten" not in caplog.text
    assert re.search("Journal entries after its checkpoint: [1-9]", caplog.text)


if __name__ == "__main__":
    exchange.time = made = Fleet(Path(sys.argv[1]))
    first_part(start(made))
    made.close()
