"""`gridcep serve`."""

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

from gridcep.cli import job_options as shared
from gridcep.cli import live_options as live
from gridcep.cli.serve_sensors import Commands, SensorFlags, Sensors, TopologyFile, read_topology
from gridcep.cli.tokens import TokenFile, read_token
from gridcep.connectors.files.options import ReadOptions
from gridcep.connectors.live.address import Address
from gridcep.connectors.program import read_program
from gridcep.model.errors import missing_extra
from gridcep.model.topology import Topology
from gridcep.placement.deployment import Deployment
from gridcep.runtime.live.outputs import Route
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.settings import Settings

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
        from gridcep.console.app import create_app
        from gridcep.console.guard import Access
        from gridcep.console.listener import serving
        from gridcep.console.network import Site
        from gridcep.console.page import is_page
        from gridcep.console.views import console

        access = Access(self.token, lambda path: path == "/healthz" or is_page(path))
        with (
            console(server, topology and Site(topology, deployment)) as routers,
            serving(create_app(server, access, routers), self.listening),
        ):
            yield


def command(
    app: shared.App,
    state: live.StateFolder,
    inputs: live.Inputs = None,
    tables: shared.Tables = None,
    outputs: live.Outputs = None,
    rejects: live.Rejects = None,
    late: live.Late = None,
    http: live.Http = None,
    token_file: TokenFile = None,
    timezone: shared.Timezone = "UTC",
    epoch_unit: live.EpochUnit = None,
    date_order: live.DateOrder = None,
    evidence: live.Evidence = None,
    idle: live.Idle = 1,
    max_skew: live.MaxSkew = 900,
    checkpoint_interval: live.CheckpointInterval = 5,
    outbox_limit: live.OutboxLimit = 1024,
    topology_file: TopologyFile = None,
    sensors: Sensors = None,
    commands: Commands = None,
    node: live.Node = None,
    placement: live.Placement = None,
    broker: live.Broker = None,
) -> None:
    """Run an application on live streams, and carry on after a crash."""

    def read_rules() -> Rules:
        may_infer = not (is_node or control.given)
        return Rules(
            str(app), read_program(app), timezone, evidence, supervised=control.given, may_infer=may_infer
        )

    log_to_standard_error()
    control = SensorFlags(sensors, commands)
    is_node = (node, placement, broker) != (None, None, None)
    topology = read_topology(topology_file)
    spelling = ReadOptions(timezone, date_order, epoch_unit)
    rules = read_rules()
    results = live.routes("--output", outputs)
    if not (results or is_node):
        results = [Route(query.name, Address("file", "-")) for query in rules.compile().queries[-1:]]
    settings = Settings(
        rules,
        state,
        inputs=live.routes("--input", inputs),
        outputs=[*results, *live.side_routes(rejects, late, state)],
        tables=live.table_readers(tables, spelling),
        timing=live.timing(idle, max_skew, spelling),
        checkpoint_seconds=live.positive("--checkpoint-interval", checkpoint_interval),
        outbox_bytes=live.positive("--outbox-limit", outbox_limit) * 2**20,
        has_api=http is not None,
    )
    server: Server
    if is_node:
        from gridcep.cli.serve_node import node_server

        device = node_server(settings, node, placement, broker)
        server, placed = device, lambda: device.share.deployment
    else:
        server, placed = control.server(settings, topology), None
    api = None if http is None else Api.bind(http, read_token(token_file))
    serve(server, api, read_rules, topology, placed)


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
