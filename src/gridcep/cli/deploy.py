"""`gridcep deploy`."""

import signal
import sys
from dataclasses import replace
from pathlib import Path

from gridcep.cli import job_options as shared
from gridcep.cli import live_options as live
from gridcep.cli.deploy_files import FileOrders, deploy_files
from gridcep.cli.deploy_live import LiveOrders, deploy_live, deploy_with_devices, is_live
from gridcep.cli.deploy_options import (
    Cluster,
    Inputs,
    Nodes,
    Outputs,
    Ray,
    State,
    TopologyFile,
    Workers,
)
from gridcep.cli.file_options import FileFlags, with_file_flags
from gridcep.cli.program_options import read_program
from gridcep.cli.results import Destinations
from gridcep.cli.serve_node import RegionFlags
from gridcep.cli.serve_sensors import Commands, SensorFlags, Sensors
from gridcep.cli.serving import Api, log_to_standard_error
from gridcep.cli.tokens import TokenFile, read_token
from gridcep.connectors.live.address import STANDARD_OUTPUT
from gridcep.connectors.topology.network import load_topology
from gridcep.model.errors import ProgramError
from gridcep.model.time import parse_moment, zone
from gridcep.runtime.cluster.local import require_ray
from gridcep.runtime.live.outputs import Route
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.settings import Settings


@with_file_flags
def command(
    app: shared.App,
    ray: Ray,
    topology_file: TopologyFile = None,
    workers: Workers = None,
    inputs: Inputs = None,
    tables: shared.Tables = None,
    select: shared.Select = None,
    outputs: Outputs = None,
    output_format: shared.Format = None,
    until: shared.Until = None,
    rejects: live.Rejects = None,
    strict: shared.Strict = False,
    state: State = None,
    checkpoint_interval: live.CheckpointInterval = 5,
    http: live.Http = None,
    token_file: TokenFile = None,
    sensors: Sensors = None,
    commands: Commands = None,
    late: live.Late = None,
    evidence: live.Evidence = None,
    idle: live.Idle = 1,
    max_skew: live.MaxSkew = 86_400,
    outbox_limit: live.OutboxLimit = 1024,
    why_memory: live.WhyMemory = live.WHY_MEMORY,
    nodes: Nodes = None,
    placement: live.Placement = None,
    broker: live.Broker = None,
    controllers: live.Controllers = None,
    *,
    flags: FileFlags,
) -> None:
    """Run an application on a Ray cluster: to the end of its files, or live."""
    timezone = flags.timezone
    require_ray()
    zone(timezone)
    log_to_standard_error()
    # As an exception, so that the cluster is taken down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    cluster = Cluster(ray, None if topology_file is None else load_topology(topology_file), workers)
    interval = live.positive("--checkpoint-interval", checkpoint_interval)
    control = SensorFlags(sensors, commands)
    saved = RegionFlags(nodes or (), placement, broker, controllers or ())
    if http is None and not (saved.given or is_live(inputs)):
        _refuse("a live run", {"--late": late, "--evidence": evidence, "--sensors": sensors})
        destinations = Destinations(
            select, outputs, output_format, None if rejects is None else Path(rejects)
        )
        end = None if until is None else parse_moment(until, timezone)
        orders = FileOrders(app, inputs, tables, flags, timezone, destinations, end, strict, state, interval)
        deploy_files(cluster, replace(orders, topology_file=topology_file))
        return

    def read_rules() -> Rules:
        return Rules(
            str(app), read_program(app), timezone, evidence, supervised=control.given or bool(controllers)
        )

    _refuse("files", {"--until": until, "--strict": strict or None})
    _refuse("files", {"--format": None if output_format == "jsonl" else output_format})
    for_files = flags.given.keys() - {"timezone", "date_order", "epoch_unit"}
    _refuse("files", {"--" + option.replace("_", "-"): True for option in sorted(for_files)})
    if state is None:
        raise ProgramError("A live deployment needs --state DIR, for its checkpoints and its journal.")
    (spelling,) = flags.read_options([""], timezone).values()
    rules, results = read_rules(), live.routes("--output", outputs)
    if select or not (results or saved.given):
        results.append(Route(rules.compile().selected(select).name, STANDARD_OUTPUT))
    settings = Settings(
        rules,
        state,
        inputs=live.routes("--input", inputs),
        outputs=[*results, *live.side_routes(rejects, late, state)],
        tables=live.table_readers(tables, spelling),
        timing=live.timing(idle, max_skew, spelling),
        checkpoint_seconds=interval,
        outbox_bytes=live.positive("--outbox-limit", outbox_limit) * 2**20,
        has_api=http is not None,
        why_bytes=live.why_bytes(why_memory),
    )
    api = None if http is None else Api.bind(http, read_token(token_file))
    live_orders = LiveOrders(settings, control, api, read_rules)
    if saved.given:
        deploy_with_devices(cluster, live_orders, saved)
    else:
        deploy_live(cluster, live_orders)


def _refuse(purpose: str, flags: dict[str, object]) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise ProgramError(
                f"{flag} is only for {purpose}. A run is live with a URL as input, --http or --placement."
            )
