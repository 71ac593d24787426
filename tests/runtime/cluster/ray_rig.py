"""A real Ray cluster whose nodes can be made to fail, and `gridcep deploy` on it as a user runs it."""

import json
import os
import signal
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from unittest import mock

from gridcep.runtime.cluster.slots import labels_for
from tests.services import GRIDCEP, Serve, read_lines, wait_until

# The first is the head.
NODES = {
    "c": ["c", "control", "substation", "harbour"],
    "a": ["a", "concentrator-north", "elm-street"],
    "b": ["b", "concentrator-south", "mill-lane"],
}
# A frozen node counts as dead after about 10 s, which a busy machine does not cause by itself.
HEALTH_CHECKS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "300",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
}


def gridcep(*arguments, env=None):
    command = [*GRIDCEP, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=env)


def eventually(condition):
    return wait_until(condition, seconds=120, step=0.1)


class Nodes:
    def __init__(self, cluster):
        self.address = cluster.address
        self._cluster = cluster
        self._numbers = {name: number for number, name in enumerate(NODES)}

    def processes(self, name):
        import psutil

        started = self._cluster.nodes[self._numbers[name]].all_processes.values()
        roots = [psutil.Process(info.process.pid) for infos in started for info in infos]
        return [process for root in roots for process in (root, *root.children(recursive=True))]

    def worker(self, name):
        """Its only one, once that of the deployment before has ended."""

        def alone():
            found = [each for each in self.processes(name) if _title(each).startswith("ray::Host")]
            return len(found) == 1 and found[0]

        return eventually(alone)

    @property
    def head(self):
        return self._cluster.nodes[0].all_processes["gcs_server"][0].process

    def have_ended(self, processes):
        """A worker takes its node for alive until the parent, which is this process, has noted its end."""
        for node in self._cluster.nodes:
            node.dead_processes()
        return not any(map(_title, processes))

    def kill(self, name):
        self._cluster.kill(self._numbers.pop(name))

    def start(self, name, **variables):
        with mock.patch.dict(os.environ, variables):
            self._cluster.add(labels_for(NODES[name]))
        self._numbers[name] = len(self._cluster.nodes) - 1

    def mend(self):
        """Starts those that the scenario before has left dead."""
        for name in sorted(NODES.keys() - self._numbers.keys()):
            self.start(name)
        table = self._cluster._cluster.global_state.node_table
        eventually(lambda: sum(node["Alive"] for node in table()) == len(NODES))

    def abandon(self, name):
        """For one that Ray has taken for dead."""
        del self._numbers[name]


def _title(process):
    """Empty once it has ended."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


@contextmanager
def frozen(processes):
    """They neither answer nor close their sockets, like a machine that is cut off."""

    def tell(number):
        for process in processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    tell(signal.SIGSTOP)
    try:
        yield
    finally:
        tell(signal.SIGCONT)


class Deployment(Serve):
    """A live one, with all its results in one file. A failure within `with` shows its log."""

    def __init__(self, folder, address, sql, topology, *flags):
        super().__init__(folder)
        self.state, self.address = folder / "state", address
        (folder / "app.sql").write_text(sql)
        self._flags = ["app.sql", "--state", self.state, "--http", "127.0.0.1:0", "-o", "*=out.jsonl", *flags]
        if topology is not None:
            (folder / "net.yaml").write_text(topology)
            self._flags += ["--topology", "net.yaml"]

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        self.kill()
        if isinstance(error, Exception):
            raise AssertionError(f"The deployment's log:\n{self.log}") from error

    def start(self, ready=True):
        self.command = [*GRIDCEP, "deploy", "--ray", self.address, *map(str, self._flags)]
        return super().start(ready)

    def stop(self):
        assert gridcep("stop", "--state", self.state).stderr == "Stopped.\n"
        assert self.process.wait(60) == 0
        assert "Traceback" not in self.log
        assert (self.folder / "stdout").read_text() == ""

    def fetch(self, path, body=None, method=None):
        """The status and the text of the answer."""
        request = urllib.request.Request(f"{self.url}/{path}", body and body.encode(), method=method)
        try:
            answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=200)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            return answer.status, answer.read().decode()

    def call(self, path, body=None, method=None):
        """A 503 says that nothing was done, so the request is made again."""
        status, text = eventually(lambda: (got := self.fetch(path, body, method))[0] != 503 and got)
        assert status < 300, text
        return json.loads(text)

    def post(self, stream, rows):
        assert self.call(f"streams/{stream}/events", json.dumps(rows))["accepted"] == len(rows)

    @property
    def engine(self):
        return self.call("status")["engine"]

    @property
    def health(self):
        return json.loads(self.fetch("healthz")[1])["status"]

    def worker_of(self, unit):
        return self.engine["units"][unit]["worker"]

    def results(self, query):
        return [row for row in read_lines(self.folder / "out.jsonl") if row.pop("_stream") == query]
