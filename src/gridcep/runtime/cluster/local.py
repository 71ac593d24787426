"""A private Ray cluster on this machine, and the connection to any cluster.

Ray reads its switches when it is imported, so nothing here imports it before they are set.
"""

import ctypes
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from gridcep.model.errors import DataError, missing_extra

_OBJECT_STORE_BYTES = 512 * 2**20
# Ray's sockets lie deep in its folder, and the path of a socket may have only about 100 bytes.
_LONGEST_FOLDER = 22
_SET_CHILD_SUBREAPER = 36
# For a head that is just starting.
_REACH_SECONDS, _RETRY_SECONDS = 5.0, 0.25
_SWITCHES = {
    # Left to itself Ray reports its usage, and connects to a public address to learn its own.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Most of its ports listen on every interface.
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "OPENBLAS_NUM_THREADS": "1",
}


def require_ray() -> None:
    if find_spec("ray") is None:
        raise missing_extra("ray", "gridcep deploy")


@contextmanager
def connection(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # The calls that fail with a lost worker are never looked at.
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
    # Otherwise Ray tries for over ten minutes to talk to a server that is not its head.
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    if (fault := _why_unreachable(address)) is not None:
        raise DataError(f"Cannot join the Ray cluster at {address}: {fault}")
    import ray

    # Ray would tell of a dead node on standard output, among the results, and has no public switch for it.
    ray._private.worker._worker_logs_enabled = False
    try:
        with _keeping_sigterm():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise DataError(f"Cannot join the Ray cluster at {address}: {str(error).strip()}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _why_unreachable(address: str) -> str | None:
    if address == "auto" or "://" in address:
        return None
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        return "--ray takes HOST:PORT, auto or local. The head's port is usually 6379."
    give_up_at = time.monotonic() + _REACH_SECONDS
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), _REACH_SECONDS).close()
        except UnicodeError:
            return "that is not the name of a host."
        except OSError as error:
            if time.monotonic() > give_up_at:
                return f"nothing answers there ({error.strerror or error}). Is its head running?"
            time.sleep(_RETRY_SECONDS)
        else:
            return None


class LocalCluster:
    """One Ray node for each set of labels. Leaving it ends every process that it has started."""

    def __init__(self, labels: Sequence[Mapping[str, str]]) -> None:
        self._labels = labels
        self.nodes: list[Any] = []
        self._cluster: Any = None
        self._processes: set[Any] = set()

    @property
    def address(self) -> str:
        return str(self._cluster.address)

    def __enter__(self) -> Self:
        if "ray" in sys.modules:
            raise RuntimeError("Ray was imported before its switches were set")
        with ExitStack() as stack:
            parent = tempfile.gettempdir()
            self._folder = tempfile.mkdtemp(
                prefix="gc", dir=parent if len(parent) < _LONGEST_FOLDER else "/tmp"
            )
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            # With this file in its home, Ray does not ask the clouds' metadata services where it is.
            Path(self._folder, "ray_bootstrap_config.yaml").write_text("{}\n")
            os.environ.update(_SWITCHES, RAY_TMPDIR=self._folder, RAY_AUTH_TOKEN=secrets.token_hex(32))
            _adopt_orphans()
            from ray.cluster_utils import Cluster

            self._cluster = Cluster()
            stack.callback(self._end)
            for labels in self._labels:
                self.add(labels)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def add(self, labels: Mapping[str, str]) -> None:
        before = _children()
        try:
            with _home(self._folder), _keeping_sigterm():
                node = self._cluster.add_node(
                    num_cpus=os.cpu_count(),
                    resources={"TPU": 0},
                    labels=dict(labels),
                    include_dashboard=False,
                    include_log_monitor=False,
                    no_monitor=True,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    node_ip_address="127.0.0.1",
                )
        finally:
            self._processes |= _children() - before
        self.nodes.append(node)

    def kill(self, number: int) -> None:
        """Ends a node's processes without warning, as a power cut would."""
        import psutil

        started = (info.process.pid for infos in self.nodes[number].all_processes.values() for info in infos)
        self._processes |= _kill({psutil.Process(pid) for pid in started})

    def _end(self) -> None:
        # Nothing of Ray's is worth keeping, and a second Ctrl-C must not leave the job half done.
        import psutil

        with _uninterrupted():
            # A process whose node was killed has become a child of this one.
            orphans = {child for child in _children() if child.name().startswith("ray::")}
            psutil.wait_procs(_kill(self._processes | orphans), timeout=10)
            for node in self.nodes:
                node.all_processes.clear()


def _children() -> set[Any]:
    # Ray brings psutil along.
    import psutil

    return set(psutil.Process().children())


def _kill(roots: set[Any]) -> set[Any]:
    """Each is stopped before its children are listed, so that it starts no more."""
    import psutil

    doomed, pending = [], list(roots)
    while pending:
        with suppress(psutil.NoSuchProcess):
            process = pending.pop()
            process.suspend()
            doomed.append(process)
            pending += process.children()
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return set(doomed)


def _adopt_orphans() -> None:
    """Otherwise they would go to the first process, which in a container may leave them as zombies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@contextmanager
def _home(folder: str) -> Iterator[None]:
    """For the processes that start meanwhile. They still find the packages in the user's real home."""
    before = dict(os.environ)
    os.environ.update(HOME=folder, PYTHONUSERBASE=site.getuserbase())
    try:
        yield
    finally:
        for name in ("HOME", "PYTHONUSERBASE"):
            del os.environ[name]
            if name in before:
                os.environ[name] = before[name]


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray installs a handler of its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
