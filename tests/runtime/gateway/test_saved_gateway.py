"""The state folders of a gateway and its devices, as earlier versions wrote them, must still open.

`python -m tests.runtime.gateway.test_saved_gateway FOLDER` writes those of the running version.
"""

import re
import shutil
import sys
from pathlib import Path

import pytest

from gridcep.runtime.device import exchange
from tests.runtime.device.fleet import Load
from tests.runtime.device.test_device_nodes import assert_same_as_run
from tests.runtime.device.test_saved_device_state import BURSTS, SQL, start, unacknowledged
from tests.runtime.gateway.mixed import GATEWAY, Mixed

SAVED = Path(__file__).parent / "saved"


def first_part(mixed):
    """Leaves partial matches on a worker, and output for the control centre in the gateway's spool."""
    load = Load()
    for cut in ((), {"control"}, {"control"}, {"control", "west"}):
        for server in mixed.servers.values():
            server.checkpoint()
        mixed.cut = set(cut)
        mixed.feed(load.burst(15))
        mixed.round(30)


def with_the_hub_on_ray(mixed):
    mixed.on_ray = ("hub",)
    return start(mixed)


@pytest.mark.parametrize("version", ["version-1", "version-2"])
@pytest.mark.parametrize("fall_back", [False, True])
def test_saved_folders_go_on_like_nodes_that_never_stopped(mixed, caplog, version, fall_back):
    caplog.set_level("INFO")
    shutil.copytree(SAVED / version, mixed.folder, dirs_exist_ok=True)
    if fall_back:
        max(mixed.folder.glob(f"{GATEWAY}/checkpoint-*")).write_bytes(b"")
    with_the_hub_on_ray(mixed)
    assert unacknowledged(mixed, GATEWAY) > 0
    (matcher,) = mixed.engine["units"].values()
    assert matcher["memory"] > 0
    load = Load()
    for _ in range(BURSTS):
        load.burst(15)
    mixed.feed(load.burst(15))
    assert_same_as_run(mixed, load, SQL)
    assert "afresh" not in caplog.text and "forgotten" not in caplog.text
    assert re.search("Journal entries after its checkpoint: [1-9]", caplog.text)


if __name__ == "__main__":
    exchange.time = made = Mixed(Path(sys.argv[1]))
    first_part(with_the_hub_on_ray(made))
    made.close()
