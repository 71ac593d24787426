"""Health, status and Prometheus metrics."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gridcep.console.calls import answer, json_response
from gridcep.console.nodes import survey
from gridcep.runtime.live.server import Server

_OUTCOMES = ("accepted", "rejected", "late", "duplicate")
_HEALTHS = ("ok", "degraded", "stalled")
_FAULTS = ("ahead", "behind")
# Of each stream and fault, the devices that get a series of their own, and the longest name in a label.
_NAMED_DEVICES = 20
_LONGEST_LABEL = 200
_QUANTILES = {"p50": "0.5", "p99": "0.99", "max": "1"}


def routes(server: Server) -> APIRouter:
    router = APIRouter(tags=["Health"])

    @router.get("/healthz", responses={503: {"description": "Intake has stopped."}})
    async def health() -> JSONResponse:
        """`ok`, `degraded` or `stalled`. Needs no token, so only /status says why.

        It is `degraded` while a source or a sink is away, a query or a key has failed, a query is suspended,
        or over 1% of the last minute's events were lost.
        """
        health = server.health
        return JSONResponse({"status": health}, 503 if health == "stalled" else 200)

    @router.get("/status")
    async def status() -> Response:
        """Problems, clocks, each query's losses, inputs, outputs, and the engine's units and latencies."""
        await survey(server)
        return json_response(await answer(server.status()))

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_StatusCollector(await answer(server.status())))
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router


class _StatusCollector(Collector):
    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        yield from _server_metrics(self._status)
        yield from _clock_metrics(self._status["clocks"])
        yield from _query_metrics(self._status["queries"])
        yield from _engine_metrics(self._status["engine"])
        if "channels" in self._status:
            yield from _channel_metrics(self._status["channels"])


def _server_metrics(status: dict[str, Any]) -> Iterator[Metric]:
    healths = ((health, health == status["health"]) for health in _HEALTHS)
    yield _gauge("health", "1 for the status that /healthz gives.", "status", healths)
    yield _gauge("last_minute_events", "Events read and lost.", "outcome", status["last_minute"].items())
    events = status["events"].items()
    outcomes = ((name, outcome, counts[outcome]) for name, counts in events for outcome in _OUTCOMES)
    yield _counter("events", "Events read, by what became of them.", "stream outcome", outcomes)
    watermarks = ((name, counts["watermark"]) for name, counts in events)
    yield _gauge("watermark_seconds", "How far event time has come.", "stream", watermarks)
    yield _counter("checkpoints", "Checkpoints written since the start.", "", [(status["checkpoints"],)])
    yield _gauge("stalled", "1 while intake has stopped.", "", [(bool(status["stalled"]),)])
    # Numbered, since two of one stream may look alike once their secrets are left out.
    inputs = ((each["stream"], at, each["connected"]) for at, each in enumerate(status["inputs"]))
    yield _gauge("input_connected", "1 while the input is subscribed.", "stream input", inputs)
    behind = ((each["stream"], at, each["backlog_seconds"]) for at, each in enumerate(status["inputs"]))
    yield _gauge("input_backlog_seconds", "For how long it has had unread messages.", "stream input", behind)
    outputs = list(enumerate(status["outputs"]))
    healthy = ((each["stream"], at, each["failure"] is None) for at, each in outputs)
    yield _gauge("output_up", "0 while the sink fails.", "stream output", healthy)
    waiting = ((each["stream"], at, each["waiting"]) for at, each in outputs)
    yield _gauge("output_waiting", "Results that wait on disk.", "stream output", waiting)
    refused = ((each["stream"], at, each["refused"]) for at, each in outputs)
    yield _counter("output_refused", "Results that the sink refused for good.", "stream output", refused)


def _clock_metrics(clocks: dict[str, Any]) -> Iterator[Metric]:
    streams = clocks.items()
    yield _gauge("devices", "Devices that are known.", "stream", ((n, s["devices"]) for n, s in streams))
    faulty = ((name, fault, stream[fault]) for name, stream in streams for fault in _FAULTS)
    yield _gauge("clock_faults", "Devices that are ahead of the fleet or behind it.", "stream fault", faulty)
    offsets = ((name, *offset) for name, stream in streams for offset in _offsets(stream["faults"]).items())
    meaning = "How far ahead of the fleet a device is, for those that are furthest off."
    yield _gauge("device_offset_seconds", meaning, "stream device", offsets)
    disorder = ((name, stream["disorder_seconds"]) for name, stream in streams)
    yield _gauge("disorder_seconds", "The disorder that rules across devices wait for.", "stream", disorder)
    skews = ((name, stream["skew_seconds"]) for name, stream in streams)
    yield _gauge(
        "fleet_skew_seconds", "How far ahead of the server's clock a live fleet is.", "stream", skews
    )


def _offsets(faults: list[dict[str, Any]]) -> dict[str, float]:
    """By device, since a scrape fails if two series have the same labels."""
    return {
        str(each["device"])[:_LONGEST_LABEL]: sign * each["seconds"]
        for fault, sign in zip(_FAULTS, (1, -1), strict=True)
        for each in [each for each in faults if each["fault"] == fault][:_NAMED_DEVICES]
    }


def _query_metrics(queries: dict[str, Any]) -> Iterator[Metric]:
    def by_query(key: str) -> list[tuple[str, Any]]:
        return [(name, query[key]) for name, query in queries.items()]

    yield _counter("query_late", "Events that came too late for the query.", "query", by_query("late"))
    yield _counter("query_dropped", "Events that it lost to a failure.", "query", by_query("dropped"))
    stopped = ((name, failure is not None) for name, failure in by_query("failure"))
    yield _gauge("query_stopped", "1 while a failure has stopped it.", "query", stopped)
    yield _gauge("query_failed_keys", "Its keys that are set aside.", "query", by_query("failed_keys"))


def _channel_metrics(channels: dict[str, Any]) -> Iterator[Metric]:
    waiting = ((name, each["waiting_bytes"]) for name, each in channels["outgoing"].items())
    yield _gauge("channel_waiting_bytes", "Output that waits on disk for another node.", "channel", waiting)
    rejected = [(channels["rejected_packets"],)]
    yield _counter("channel_rejected", "Malformed and foreign packets.", "", rejected)


def _engine_metrics(engine: dict[str, Any]) -> Iterator[Metric]:
    streams = engine["streams"].items()
    yield _counter("results", "Results of each query.", "stream", ((n, s["events"]) for n, s in streams))
    latencies = (
        (name, quantile, milliseconds / 1000)
        for name, stream in streams
        for key, quantile in _QUANTILES.items()
        if (milliseconds := (stream.get("latency_ms") or {}).get(key)) is not None
    )
    yield _gauge("latency_seconds", "From the input to the sink.", "stream quantile", latencies)
    parts = (
        (name, part, quantile, summary[key] / 1000)
        for name, stream in streams
        for part, summary in stream.get("latency_parts_ms", {}).items()
        for key, quantile in _QUANTILES.items()
    )
    yield _gauge("latency_part_seconds", "Where that time went.", "stream part quantile", parts)
    yield _counter("shed", "Events and partial matches that were shed.", "", [(engine["shed"],)])
    yield _gauge("violations", "Violations of requirements on record.", "", [(len(engine["violations"]),)])
    units = engine["units"].items()
    yield _gauge("unit_memory", "Events that a unit holds.", "unit", ((n, u["memory"]) for n, u in units))
    yield _gauge("unit_queued", "Events in a unit's queues.", "unit", ((n, u["queued"]) for n, u in units))
    if "workers" in engine:
        yield _gauge("workers", "Workers of the deployment that are alive.", "", [(len(engine["workers"]),)])
        yield _counter("recoveries", "Returns to a checkpoint after a loss.", "", [(engine["recoveries"],)])
        yield _gauge("suspended", "Queries for which there is no room.", "", [(len(engine["suspended"]),)])


def _counter(name: str, meaning: str, labels: str, samples: Iterable[tuple[Any, ...]]) -> Metric:
    return _filled(CounterMetricFamily(f"gridcep_{name}", meaning, labels=labels.split()), samples)


def _gauge(name: str, meaning: str, labels: str, samples: Iterable[tuple[Any, ...]]) -> Metric:
    return _filled(GaugeMetricFamily(f"gridcep_{name}", meaning, labels=labels.split()), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: Iterable[tuple[Any, ...]]) -> Metric:
    for *labels, value in samples:
        if value is not None:
            family.add_metric([str(label) for label in labels], float(value))
    return family
