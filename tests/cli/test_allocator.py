import os
import subprocess
import sys

import pytest

SCRIPT = """
import atexit
from gridcep.cli.main import main
atexit.register(lambda: print(__import__("pyarrow").default_memory_pool().backend_name))
main()
"""


@pytest.mark.parametrize("flags", [["--node", "edge"], ["--node=edge"], []])
def test_only_a_small_device_uses_the_frugal_allocator(flags):
    environment = {name: value for name, value in os.environ.items() if name != "ARROW_DEFAULT_MEMORY_POOL"}
    command = [sys.executable, "-c", SCRIPT, "serve", *flags, "--help"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout.split()[-1] == "system") == bool(flags)
