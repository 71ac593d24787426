"""The process of a live server: its signals, its log and its HTTP API. For `serve`, `deploy` and `demo`."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
# How long a step may hold up a stop.
_PATIENCE_SECONDS = 5.0


class _Interrupted(BaseException):
    """Ends the process as a crash would, but lets go of what it holds."""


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
        self,
        server: Server,
        topology: Topology | None = None,
        deployment: Placed | None = None,
        *,
        enter: bool = False,
    ) -> Iterator[None]:
        """With `enter` it also enters the server, and answers while that recovers."""
        from gridcep.console.app import application
        from gridcep.console.listener import Door, serving
        from gridcep.console.network import Site

        site, door = None if topology is None else Site(topology, deployment), Door()
        with serving(door, self.listening), ExitStack() as stack:
            stack.callback(door.shut)
            if enter:
                stack.enter_context(server)
            door.open(stack.enter_context(application(server, self.token, site)))
            stack.callback(door.shut)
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

    def stop(*_: object) -> None:
        if not server.stopping:
            signal.setitimer(signal.ITIMER_REAL, _PATIENCE_SECONDS, 1)
        server.stop()

    def interrupt_a_long_step(*_: object) -> None:
        if server.step_seconds >= _PATIENCE_SECONDS:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise _Interrupted

    signal.signal(signal.SIGALRM, interrupt_a_long_step)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    signal.signal(signal.SIGHUP, lambda *_: server.reload(read_rules).add_done_callback(_report_reload))
    try:
        _run(
            server, server if api is None else api.serving(server, topology, deployment, enter=True), announce
        )
    except _Interrupted:
        _log.warning("Stopped in a long step, without a checkpoint. The next start repeats it.")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _run(server: Server, entered: AbstractContextManager[object], announce: Callable[[], None]) -> None:
    with entered:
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
