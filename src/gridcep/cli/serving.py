"""The process of a live server: its signals, its log and its HTTP API. For `serve`, `deploy` and `demo`."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from gridcep.model.errors import missing_extra
from gridcep.model.topology import Topology
from gridcep.placement.deployment import Deployment
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.server import Server

_log = logging.getLogger(__name__)

# Tells the console where the operators are now.
Placed: TypeAlias = Callable[[], Deployment | None]

# A sink's thread needs several turns to send an alert, and by default would wait 5 ms for each.
_THREAD_TURN_SECONDS = 0.0002
# More than one poll decodes, so that short-lived rows do not bring on collections.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


@dataclass(frozen=True)
class Api:
    """The HTTP API's socket, bound but not yet served."""

    listening: socket.socket
    token: str | None
    url: str

    @classmethod
    def bind(cls, address: str, token: str | None) -> "Api":
        try:
            import prometheus_client  # noqa: F401

            from gridcep.console.listener import bind, url_of
        except ModuleNotFoundError:
            raise missing_extra("http", "--http") from None
        listening = bind(address, token)
        return cls(listening, token, url_of(listening))

    @contextmanager
    def serving(
        self, server: Server, topology: Topology | None = None, deployment: Placed | None = None
    ) -> Iterator[None]:
        from gridcep.console.app import application
        from gridcep.console.listener import serving
        from gridcep.console.network import Site

        site = None if topology is None else Site(topology, deployment)
        with application(server, self.token, site) as app, serving(app, self.listening):
            yield


def log_to_standard_error() -> None:
    logger = logging.getLogger("gridcep")
    logger.addHandler(logging.StreamHandler(sys.stderr))
    logger.setLevel(logging.INFO)
    logger.propagate = False


def serve(
    server: Server,
    api: Api | None,
    read_rules: Callable[[], Rules],
    topology: Topology | None = None,
    deployment: Placed | None = None,
) -> None:
    """Runs until SIGTERM or SIGINT. SIGHUP reads the rules and tables again."""

    def announce() -> None:
        print("gridcep is ready" + ("." if api is None else f" at {api.url}"), file=sys.stderr, flush=True)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: server.stop())
    signal.signal(signal.SIGHUP, lambda *_: server.reload(read_rules).add_done_callback(_report_reload))
    with ExitStack() as stack:
        stack.enter_context(server)
        if api is not None:
            stack.enter_context(api.serving(server, topology, deployment))
        # What start-up made lives for good, and would lengthen every pause of the collector.
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        sys.setswitchinterval(_THREAD_TURN_SECONDS)
        server.run(announce)
    for name, intake in server.pipeline.intakes.items():
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in intake.counts.status().items())
        _log.info("%s: %s.", server.pipeline.plan.source(name).name, counts)


def _report_reload(outcome: Future[Any]) -> None:
    if (error := outcome.exception()) is None:
        _log.info("The rules are loaded again.")
    else:
        _log.error("The rules stay as they were. %s", error)
