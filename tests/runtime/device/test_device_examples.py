"""Every example, with each unit on another node than those that feed it."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest

import gridcep
from gridcep.formats.writers import json_lines
from gridcep.model.time import FOREVER
from gridcep.node.messages import End
from gridcep.runtime.live.rules import Rules
from tests.runtime.device.fleet import placed

EXAMPLES = sorted((Path(__file__).resolve().parents[3] / "examples").glob("*/app.sql"))


def scattered(plan):
    deployment = placed(plan, "nodes: {n0: {memory: 10000000}}")
    depth = {}
    for unit in deployment.units:
        depth[unit.name] = max((depth[name] + 1 for port in unit.inputs for name in port), default=0)
    units = tuple(replace(unit, node=f"n{depth[unit.name]}") for unit in deployment.units)
    return replace(deployment, units=units)


def end_inputs(server, time):
    """As the end of a file does, which a live stream never has."""
    engine = server.pipeline.engine
    for source in server.pipeline.plan.sources:
        engine.advance(source.name, FOREVER if source.is_table else time)
        engine.units.worker.units[server.region.deployment.routing(source.name).units[0]].in_channels[0].send(
            End()
        )
    server.pipeline.work()


@pytest.mark.parametrize("app", EXAMPLES, ids=lambda app: app.parent.name)
def test_an_example_gives_the_results_of_run(fleet, app):
    check_example(fleet, app)


def check_example(fleet, app):
    sql = app.read_text()
    plan = Rules("", sql).compile()
    files = {
        source: path for source in plan.sources if (path := app.with_name(f"{source.name}.csv")).exists()
    }
    fleet.run(sql, scattered(plan), {source.name: path for source, path in files.items() if source.is_table})
    for source, path in files.items():
        if not source.is_table:
            rows = csv.DictReader(path.read_text().splitlines())
            events = sorted(rows, key=lambda row: row[source.time_column])
            counts = fleet.post(
                "n0", source.name, [{k: v or None for k, v in e.items()} for e in events]
            ).counts
            assert counts.accepted == len(events)
    fleet.settle()
    fleets = fleet.servers["n0"].pipeline.generator.fleets.values()
    end_inputs(fleet.servers["n0"], max(time for each in fleets for time in each.edges.values()))
    fleet.settle()
    for query in plan.queries:
        table = gridcep.query(sql, select=query.name, **{source.name: path for source, path in files.items()})
        expected = sorted(line.decode() for batch in table.to_batches() for line in json_lines(batch, "UTC"))
        assert fleet.results(query.name) == expected, query.name
    assert any(fleet.results(query.name) for query in plan.queries)
    assert not any(server.exchange.rejected for server in fleet.servers.values())
