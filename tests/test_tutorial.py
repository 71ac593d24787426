"""Types the tutorial into a shell in an empty folder, with no network but loopback."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gridcep.runtime.cluster.isolation import isolated

TUTORIAL = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
STEPS = re.findall(r"```sh\n(.*?)```\n```text\n(.*?)```", TUTORIAL, re.DOTALL)
BETWEEN = "=== next step ==="


@pytest.mark.slow
def test_every_command_of_the_tutorial_prints_what_it_says(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    for program in ("mosquitto", "mosquitto_pub"):
        if not shutil.which(program, path=path):
            pytest.skip(f"missing service: {program}")
    pytest.importorskip("ray", reason="missing service: Ray")
    script = f"\necho '{BETWEEN}'\n".join(commands for commands, _ in STEPS)
    if (command := isolated(["bash", "-ec", script])) is None:
        pytest.skip("missing service: a network namespace")
    assert len(STEPS) == TUTORIAL.count("```sh")

    log = tmp_path.parent / "tutorial.log"
    with log.open("w") as stream:
        shell = subprocess.Popen(
            command,
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            stdout=stream,
            stderr=stream,
            process_group=0,
        )
        try:
            status = shell.wait(200)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    assert status == 0, log.read_text()
    for (_, shown), printed in zip(STEPS, log.read_text().split(BETWEEN), strict=True):
        assert re.search(
            ".*".join(re.escape(part.strip("\n")) for part in shown.split("...")), printed, re.DOTALL
        ), printed
