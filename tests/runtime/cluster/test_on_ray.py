"""With Ray itself, which is only ever started inside a network namespace that has nothing but loopback."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from gridcep.runtime.cluster.isolation import isolated
from tests.runtime.cluster.rig import EXAMPLES
from tests.services import GRIDCEP, find_mosquitto, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

TAMPER = EXAMPLES / "meter_tamper"
LOCAL_TRIAL = ["deploy", TAMPER / "app.sql", "--ray", "local", "--format", "csv"]
LOCAL_TRIAL += [f"--input={name}={TAMPER / name}.csv" for name in ("CoverOpenAlert", "BadVoltage")]


def without_network(*command):
    if find_spec("ray") is None:
        pytest.skip("missing service: Ray is not installed")
    if (wrapped := isolated(list(map(str, command)))) is None:
        pytest.skip("missing service: unshare may not make a network namespace here")
    return wrapped


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    command = without_network(sys.executable, "-m", "tests.runtime.cluster.on_ray")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=EXAMPLES.parent, text=True, **pipes) as process:

        def play(name):
            print(json.dumps([name, str(tmp_path_factory.mktemp(name))]), file=process.stdin, flush=True)
            if failure := json.loads(process.stdout.readline() or '"The cluster has ended."'):
                pytest.fail(failure, pytrace=False)

        yield play
        process.terminate()


@pytest.mark.parametrize("name", ["examples", "move", "replicas_by_command", "missing_label", "refusals"])
def test_on_three_nodes(scenario, name):
    scenario(name)


@pytest.mark.parametrize(
    "name", ["rules_and_why", "own_clocks", "shedding_and_strain", "sizing", "suspension", "hung_worker"]
)
def test_live(scenario, name):
    scenario(name)


@pytest.mark.parametrize("name", ["sensors", "frozen_node", "kill_in_mid_stream"])
def test_live_with_a_broker(scenario, name):
    if find_mosquitto() is None or find_spec("paho") is None:
        pytest.skip("missing service: mosquitto or paho-mqtt is not installed")
    scenario(name)


def test_a_deployment_goes_on_after_the_loss_of_the_head(scenario):
    """The last on the shared cluster, which it ends."""
    scenario("lost_head")


class Trial:
    """A command whose processes can be told from all others, by the network namespace that they share."""

    def __init__(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(without_network(*GRIDCEP, *arguments), text=True, **pipes)
        link = Path(f"/proc/{self.process.pid}/ns/net")
        wait_until(lambda: link.readlink() != Path("/proc/self/ns/net").readlink())
        # While it is held open, no other namespace can get its number.
        self._held, self._namespace = link.open("rb"), link.readlink()

    def processes(self):
        found = []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                found += [link.parts[2]] * (link.readlink() == self._namespace)
        return found

    def end(self):
        output, errors = self.process.communicate(timeout=200)
        with self._held:
            assert self.processes() == []
        return output, errors


def test_a_local_trial_gives_the_expected_results_and_leaves_no_process():
    trial = Trial(*LOCAL_TRIAL, "--topology", TAMPER / "topology.yaml")
    output, errors = trial.end()
    assert trial.process.returncode == 0, errors
    assert output == (TAMPER / "expected" / "MeterSuspected.csv").read_text()


def test_an_interrupted_trial_leaves_no_process():
    trial = Trial(*LOCAL_TRIAL)
    wait_until(lambda: len(trial.processes()) > 4)
    trial.process.send_signal(signal.SIGINT)
    output, errors = trial.end()
    assert (trial.process.returncode, output) == (130, "")
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--select", "Nothing"], 'There is no query "Nothing"'),
        (["--topology", TAMPER / "topology.yaml", "--workers", 2], "Leave out --workers"),
        (["--late", "late.jsonl"], "--late is only for a live run"),
        (["--format", "jsonl", "--http", "127.0.0.1:0"], "needs --state"),
    ],
)
def test_bad_usage_is_refused_before_ray_starts(flags, message):
    done = subprocess.run(without_network(*GRIDCEP, *LOCAL_TRIAL, *flags), capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr
