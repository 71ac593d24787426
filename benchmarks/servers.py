"""The processes of the live benchmarks, each in a folder of its own, and what Linux says that they use."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.services import Mosquitto, Serve


@contextmanager
def serve(sql: str, *arguments: str) -> Iterator[Serve]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "app.sql").write_text(sql)
        server = Serve(folder, "app.sql", "--state", "state", *arguments)
        try:
            yield server
        finally:
            server.kill()


@contextmanager
def peer(*arguments: object) -> Iterator[Serve]:
    with serve("") as bare:
        bare.command = [sys.executable, str(Path(__file__).with_name("live_peers.py")), *map(str, arguments)]
        yield bare


@contextmanager
def mosquitto() -> Iterator[Mosquitto]:
    with tempfile.TemporaryDirectory() as folder:
        broker = Mosquitto(folder, "max_queued_messages 0", "set_tcp_nodelay true")
        try:
            yield broker.start()
        finally:
            broker.stop()


def cpu_seconds(process: Serve) -> float:
    fields = Path(f"/proc/{process.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mb(process: Serve, *, with_files: bool = True) -> float:
    """The kernel evicts idle pages of files, such as libraries, which can hide growth."""
    _, resident, of_files, *_ = map(int, Path(f"/proc/{process.process.pid}/statm").read_text().split())
    return (resident if with_files else resident - of_files) * os.sysconf("SC_PAGESIZE") / 1e6
