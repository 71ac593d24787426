"""`gridcep status` and `gridcep stop`, against a state folder whose deployment the test plays."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from gridcep.runtime.cluster.control import Control, stop
from gridcep.runtime.live.store import Store
from tests.services import GRIDCEP, wait_until

IDLE = {key: {} for key in ("workers", "lost_nodes", "suspended", "hot_keys", "sources", "streams", "units")}
IDLE["recoveries"] = 0


def test_a_stop_that_comes_while_a_run_is_starting_is_obeyed(tmp_path):
    Control(tmp_path).publish(lambda: IDLE)
    with ThreadPoolExecutor(1) as pool:
        with closing(Store(tmp_path)):
            stopping = pool.submit(stop, tmp_path, 60)
            wait_until((tmp_path / "stop").exists)
            wait_until(Control(tmp_path).is_stop_wanted)
        assert stopping.result()
    assert not Control(tmp_path).is_stop_wanted()


def test_status_says_when_a_running_deployment_has_fallen_silent(tmp_path):
    Control(tmp_path).publish(lambda: {**IDLE, "trouble": "Too much.\n  CREATE STREAM"})
    path = tmp_path / "deployment.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "written_at": 0}))

    def status():
        return subprocess.run([*GRIDCEP, "status", "--state", tmp_path], capture_output=True, text=True)

    with closing(Store(tmp_path)):
        running = status()
    ended = status()
    assert (running.returncode, ended.returncode) == (0, 1)
    assert "reported nothing since" in running.stdout and "reported nothing since" not in ended.stdout
    assert "Stalled: Too much.\n  CREATE STREAM\n" in running.stdout
