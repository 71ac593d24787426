"""`gridcep serve`."""

from gridcep.cli import job_options as shared
from gridcep.cli import live_options as live
from gridcep.cli.program_options import read_program
from gridcep.cli.serve_node import RegionFlags
from gridcep.cli.serve_sensors import Commands, SensorFlags, Sensors, TopologyFile, read_topology
from gridcep.cli.serving import Api, log_to_standard_error, serve
from gridcep.cli.tokens import TokenFile, read_token
from gridcep.connectors.live.address import STANDARD_OUTPUT
from gridcep.formats.options import ReadOptions
from gridcep.runtime.live.outputs import Route
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.settings import Settings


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
    max_skew: live.MaxSkew = 86_400,
    checkpoint_interval: live.CheckpointInterval = 5,
    outbox_limit: live.OutboxLimit = 1024,
    why_memory: live.WhyMemory = live.WHY_MEMORY,
    topology_file: TopologyFile = None,
    sensors: Sensors = None,
    commands: Commands = None,
    node: live.Node = None,
    placement: live.Placement = None,
    broker: live.Broker = None,
    controllers: live.Controllers = None,
) -> None:
    """Run an application on live streams, and carry on after a crash."""

    def read_rules() -> Rules:
        supervised = control.given or bool(controllers)
        may_infer = not (region.given or supervised)
        return Rules(
            str(app), read_program(app), timezone, evidence, supervised=supervised, may_infer=may_infer
        )

    log_to_standard_error()
    control = SensorFlags(sensors, commands)
    region = RegionFlags([] if node is None else [node], placement, broker, controllers or ())
    topology = read_topology(topology_file)
    spelling = ReadOptions(timezone, date_order, epoch_unit)
    rules = read_rules()
    results = live.routes("--output", outputs)
    if not (results or region.given):
        results = [Route(query.name, STANDARD_OUTPUT) for query in rules.compile().queries[-1:]]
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
        why_bytes=live.why_bytes(why_memory),
    )
    server: Server
    if region.given:
        from gridcep.runtime.device.server import RegionServer

        device = RegionServer(*region.open(settings, control, topology))
        server, placed = device, lambda: device.region.deployment
    else:
        server, placed = control.server(settings, topology), None
    api = None if http is None else Api.bind(http, read_token(token_file))
    serve(server, api, read_rules, topology, placed)
