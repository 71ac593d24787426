"""What a simulation found, as plain data."""

from typing import Any

from gridcep.model.time import MILLISECOND, SECOND, to_datetime
from gridcep.node.latency import Latencies
from gridcep.plan.graph import Query, upstream
from gridcep.simulation.links import Wire
from gridcep.simulation.simulator import Simulator

FORMAT_VERSION = 1

Report = dict[str, Any]


def build_report(simulator: Simulator) -> Report:
    start = simulator.start or 0
    span = max(1, simulator.agenda.now - start)
    verdicts = [verdict for query in simulator.plan.queries for verdict in _verdicts(simulator, query, span)]
    violations = [
        vars(violation) | {"time": _iso(simulator, violation.time)}
        for violation in simulator.watch.violations
    ]
    violations += [
        {"time": _iso(simulator, simulator.agenda.now)} | {key: verdict[key] for key in _VIOLATION_KEYS}
        for verdict in verdicts
        if verdict["met"] is False and verdict["dimension"] != "latency"
    ]
    units = simulator.devices.wiring.units
    return {
        "format": FORMAT_VERSION,
        "seed": simulator.settings.seed,
        "start": _iso(simulator, start),
        "seconds": span / SECOND,
        "events": simulator.sampler.events,
        "timed_events": simulator.sampler.timed_events,
        "tick_ms": simulator.tick / MILLISECOND,
        "heartbeat_ms": simulator.heartbeat / MILLISECOND,
        "requirements": verdicts,
        "streams": {query.name: _stream(simulator, query) for query in simulator.plan.queries},
        "nodes": _nodes(simulator, span),
        "links": _links(simulator, span),
        "units": {
            name: {"node": simulator.deployment.by_name[name].node} | units[name].status() for name in units
        },
        "shed": sum(unit.counts.lost for unit in units.values()),
        "violations": violations,
        "faults": [
            {
                "kind": fault.kind,
                "subject": fault.subject,
                "from_s": fault.start / SECOND,
                "to_s": fault.end / SECOND,
            }
            for fault in simulator.faults
        ],
        "queue_depth": [
            {"s": (time - start) / SECOND, "nodes": depths} for time, depths in simulator.history.points
        ],
    }


_VIOLATION_KEYS = ("query", "dimension", "bound", "measured")


def _iso(simulator: Simulator, time: int) -> str:
    return to_datetime(time, simulator.plan.timezone).isoformat()


def _stream(simulator: Simulator, query: Query) -> Report:
    latencies = simulator.watch.latencies.get(query.name, Latencies())
    status = simulator.watch.status(query.name, simulator.results[query.name])
    return {key: status[key] for key in ("events", "latency_ms", "overdue")} | {
        "timed": latencies.count,
        "expected_ms": simulator.deployment.latency_ms.get(query.name),
        "distribution_ms": [[round(edge, 3), events] for edge, events in latencies.distribution()],
    }


def _nodes(simulator: Simulator, span: int) -> Report:
    nodes = {}
    for node in simulator.topology.nodes:
        device = simulator.devices.by_name.get(node.name)
        nodes[node.name] = {
            "memory": None if node.memory is None else int(node.memory),
            "peak_memory": device.peak_memory if device else 0,
            "cpu_load": round(device.busy_micros / span, 6) if device else 0.0,
            "units": list(device.node.units) if device else [],
        }
    return nodes


def _links(simulator: Simulator, span: int) -> list[Report]:
    return [
        {
            "a": link.a,
            "b": link.b,
            "bandwidth_bps": link.bandwidth_bps,
            "mean_bps": round(bits * SECOND / span, 3),
        }
        for link, bits in zip(simulator.topology.links, simulator.links.bits.tolist(), strict=True)
        if bits
    ]


def _verdicts(simulator: Simulator, query: Query, span: int) -> list[Report]:
    """`met` is None for a latency that no timed result could show."""
    qos = query.qos
    stages = {stage.id for stage in upstream([query.stage])}
    units = [unit for unit in simulator.devices.wiring.units.values() if unit.stage.id in stages]
    found: list[tuple[str, float, float | None, str]] = []
    if qos.latency_ms is not None:
        latencies = simulator.watch.latencies.get(query.name)
        found.append(("latency", qos.latency_ms, latencies.most / MILLISECOND if latencies else None, "ms"))
    if qos.memory_events is not None:
        own = {stage.id for stage in simulator.plan.own_stages[query.name]}
        peak = max((unit.counts.peak_memory for unit in units if unit.stage.id in own), default=0)
        found.append(("memory", qos.memory_events, peak, "events"))
    if qos.bandwidth_bps is not None:
        wires = (out_channel.channel for unit in units for out_channel in unit.out_channels.values())
        bits = sum(
            wire.bits for wire in wires if isinstance(wire, Wire) and wire.serves in {*stages, query.name}
        )
        # A rate taken over less than a second would say more about the sample than about the query.
        found.append(("bandwidth", qos.bandwidth_bps, round(bits * SECOND / max(span, SECOND), 3), "bit/s"))
    return [
        {
            "query": query.name,
            "dimension": dimension,
            "bound": bound,
            "measured": measured,
            "unit": unit,
            "met": None if measured is None else measured <= bound,
        }
        for dimension, bound, measured, unit in found
    ]
