"""`gridcep serve`, with its journal and checkpoints on, against bare clients of the same brokers.

Intake is the rate at which a backlog is drained, from its first marker event to its last. The server runs the
tamper pattern meanwhile. The bare MQTT client decodes nothing; the bare Kafka one calls `json.loads`.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks import live_formats, servers
from benchmarks.measure import BenchmarkError, Row, show_rows
from tests.services import Kafka, Mosquitto, Serve, find_mosquitto, wait_until

MQTT_MESSAGES, KAFKA_MESSAGES = 100_000, 800_000
# The server shows its first marker only after a whole poll, so that many events are not credited to it.
_MQTT_POLL, _KAFKA_POLL = 400, 5_000
_RATE = 2_000
_ALERT_EVERY = 20
_STREAM = "CREATE STREAM events (ts TIMESTAMP, meter TEXT, kind TEXT, voltage DOUBLE, sent BIGINT) TIME ts;"
_TAMPER = """
CREATE STREAM Suspected AS SELECT * FROM events MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts MEASURES A.ts AS opened, B.sent AS sent
  PATTERN (A X*? B) WITHIN INTERVAL '%d' SECOND
  DEFINE A AS kind = 'cover_open', B AS kind = 'bad_voltage');
"""
_MARKERS = "CREATE STREAM Marker AS SELECT kind FROM events WHERE kind = 'marker';"
_WINDOW = """
CREATE STREAM Mean AS SELECT meter, window_start, avg(voltage) AS volts
FROM TABLE(TUMBLE(TABLE events, DESCRIPTOR(ts), INTERVAL '2' SECOND))
GROUP BY meter, window_start, window_end HAVING avg(voltage) < 0;
"""
_FILES = ("--output", "Marker=stdout", "--output", "Suspected=suspected.jsonl")


def _event(moment: np.datetime64, meter: int, kind: str, sent: int = 0) -> bytes:
    event = {"ts": f"{moment}Z", "meter": f"m{meter}", "kind": kind, "voltage": 230.5, "sent": sent}
    return json.dumps(event).encode()


def _backlog(count: int, markers_at_each_end: int) -> list[bytes]:
    chance, start = random.Random(1), np.datetime64("2020-01-01T00:00:00.000")
    kinds = chance.choices(["reading", "cover_open", "bad_voltage"], [96, 2, 2], k=count)
    kinds[:markers_at_each_end] = kinds[-markers_at_each_end:] = ["marker"] * markers_at_each_end
    return [_event(start + index, chance.randrange(10_000), kind) for index, kind in enumerate(kinds)]


def _drain(process: Serve, count: int, markers: int) -> dict[str, float]:
    def marker(number: int) -> tuple[float, float]:
        wait_until(lambda: (process.folder / "stdout").read_bytes().count(b"\n") >= number, 600, 0.005)
        return time.perf_counter(), servers.cpu_seconds(process)

    process.start(ready=False)
    (began, cpu_before), (ended, cpu_after) = marker(1), marker(markers)
    return {
        "per_second": count / (ended - began),
        "per_cpu_second": count / max(cpu_after - cpu_before, 0.01),
    }


def _require_all_accepted(server: Serve, count: int) -> None:
    server.stop()
    if f"{count:,} read, {count:,} accepted" not in server.log:
        raise BenchmarkError(f"The server did not accept all {count:,} events:\n{server.log}")


def _intake_row(name: str, ours: dict[str, float], bare: dict[str, float], limit: float) -> Row:
    details = {
        f"{who}_{key}": round(v)
        for who, rates in (("gridcep", ours), ("bare", bare))
        for key, v in rates.items()
    }
    return Row(name, 100 * ours["per_second"] / bare["per_second"], limit, "% of bare", True, details)


def mqtt_intake(count: int) -> Row:
    with (
        servers.mosquitto() as broker,
        servers.serve(
            _STREAM + _TAMPER % 120 + _MARKERS, "--input", f"events={broker.url('events')}", *_FILES
        ) as server,
        servers.peer("subscribe", broker.port) as peer,
    ):
        server.start().stop()
        peer.start().kill()
        events = _backlog(count, 1)
        for start in range(0, count, 10_000):
            broker.publish("events", events[start : start + 10_000])
        bare = _drain(peer, count, 2)
        peer.kill()
        ours = _drain(server, count - _MQTT_POLL, 2)
        _require_all_accepted(server, count)
    return _intake_row("MQTT intake", ours, bare, 70)


def kafka_intake(count: int) -> Row:
    # Compressed, since the mock keeps only 5 MiB of a partition.
    kafka = Kafka({"compression.type": "zstd", "linger.ms": 50, "queue.buffering.max.messages": count})
    topic, partitions = kafka.new_topic(), kafka.PARTITIONS
    events = _backlog(count, partitions)
    for partition in range(partitions):
        kafka.publish(topic, events[partition::partitions], partition)
    with servers.peer("consume", kafka.address, topic) as peer:
        bare = _drain(peer, count, 2 * partitions)
    with servers.serve(
        _STREAM + _TAMPER % 120 + _MARKERS, "--input", f"events={kafka.url(topic)}", *_FILES
    ) as server:
        ours = _drain(server, count - _KAFKA_POLL, 2 * partitions)
        _require_all_accepted(server, count)
    return _intake_row("Kafka intake", ours, bare, 50)


def format_intake(count: int) -> list[Row]:
    """The same events in each format, behind one filter. Sparkplug needs MQTT, and the others take Kafka."""
    events = [json.loads(event) for event in _backlog(count, Kafka.PARTITIONS)]
    kafka = Kafka({"compression.type": "zstd", "linger.ms": 50, "queue.buffering.max.messages": count})
    rates = {}
    for name, encoding in live_formats.encodings().items():
        if name == "sparkplug":
            continue
        topic = kafka.new_topic()
        for partition in range(kafka.PARTITIONS):
            kafka.publish(topic, map(encoding.encode, events[partition :: kafka.PARTITIONS]), partition)
        url = f"events={kafka.url(topic)}?{encoding.options}"
        with servers.serve(encoding.program, "--input", url, "--output", "Marker=stdout") as server:
            rates[name] = _drain(server, count - _KAFKA_POLL, 2 * kafka.PARTITIONS)
            _require_all_accepted(server, count)
    rows = [_format_row(name, rate, rates["json"]) for name, rate in rates.items() if name != "json"]
    if find_mosquitto() is not None:
        few = [json.loads(event) for event in _backlog(count // 8, 1)]
        rows.append(_format_row("sparkplug", *(_mqtt_rate(name, few) for name in ("sparkplug", "json"))))
    return rows


def _mqtt_rate(name: str, events: list[dict[str, object]]) -> dict[str, float]:
    encoding, topic = live_formats.encodings()[name], "spBv1.0/grid/NDATA/gateway"
    with servers.mosquitto() as broker:
        url = f"events={broker.url(topic)}?{encoding.options}"
        with servers.serve(encoding.program, "--input", url, "--output", "Marker=stdout") as server:
            server.start().stop()
            for start in range(0, len(events), 10_000):
                broker.publish(topic, map(encoding.encode, events[start : start + 10_000]))
            rate = _drain(server, len(events) - _MQTT_POLL, 2)
            _require_all_accepted(server, len(events))
    return rate


def _format_row(name: str, own: dict[str, float], of_json: dict[str, float]) -> Row:
    details = {
        f"{who}_{key}": round(v)
        for who, rates in ((name, own), ("json", of_json))
        for key, v in rates.items()
    }
    return Row(
        f"Intake of {name}", 100 * own["per_second"] / of_json["per_second"], 50, "% of JSON", True, details
    )


def _publish_steadily(
    broker: Mosquitto, seconds: float, each_second: Callable[[], None] = lambda: None
) -> int:
    """Every event has a new meter, but for the bad voltage that follows one in twenty."""
    client, began = broker.publisher(), time.perf_counter()
    count = int(seconds * _RATE)
    for index in range(count):
        time.sleep(max(0.0, began + index / _RATE - time.perf_counter()))
        meter, kind = (index - 1, "bad_voltage") if index % _ALERT_EVERY == 1 else (index, "cover_open")
        moment = np.datetime64(time.time_ns() // 1000, "us")
        last = client.publish("events", _event(moment, meter, kind, time.perf_counter_ns()), qos=1)
        if index % _RATE == 0:
            each_second()
    last.wait_for_publish(600)
    return count


def _alert_delays(broker: Mosquitto, seconds: float) -> dict[str, float]:
    alerts = broker.collect("alerts")
    count = _publish_steadily(broker, seconds + 1)
    wait_until(lambda: len(alerts) >= count // _ALERT_EVERY, 600)
    # paho stamps a message with the monotonic clock. The first second warms both up.
    offset = time.perf_counter() - time.monotonic()
    measured = alerts[_RATE // _ALERT_EVERY :]
    delays = [
        (alert.timestamp + offset) * 1e3 - json.loads(alert.payload)["sent"] / 1e6 for alert in measured
    ]
    return {"p50_ms": float(np.percentile(delays, 50)), "p99_ms": float(np.percentile(delays, 99))}


def latency(seconds: float) -> Row:
    with servers.mosquitto() as broker, servers.peer("republish", broker.port, "events") as peer:
        peer.start()
        bare = _alert_delays(broker, seconds)
    with servers.mosquitto() as broker:
        urls = ("--input", f"events={broker.url('events')}", "--output", f"Suspected={broker.url('alerts')}")
        with servers.serve(_STREAM + _TAMPER % 5, *urls) as server:
            server.start()
            ours = _alert_delays(broker, seconds)
    details = {
        f"{who}_{key}": round(v, 2)
        for who, got in (("gridcep", ours), ("bare", bare))
        for key, v in got.items()
    }
    return Row(
        "p99 from publish to alert", ours["p99_ms"] - bare["p99_ms"], 10, "ms above bare", False, details
    )


def soak(seconds: float) -> Row:
    """Compares the last tenth of the run with the second, by when every time limit has long been reached."""
    samples: list[float] = []
    with servers.mosquitto() as broker:
        urls = ("--input", f"events={broker.url('events')}", "--output", "Suspected=suspected.jsonl")
        with servers.serve(_STREAM + _TAMPER % 5 + _WINDOW, *urls) as server:
            server.start()
            count = _publish_steadily(broker, seconds, lambda: samples.append(servers.resident_mb(server)))
            _require_all_accepted(server, count)
    tenth = max(1, len(samples) // 10)
    early, late = statistics.median(samples[tenth : 2 * tenth]), statistics.median(samples[-tenth:])
    details = {
        "seconds": seconds,
        "keys": count - count // _ALERT_EVERY,
        "early_mb": round(early),
        "late_mb": round(late),
    }
    return Row("Memory with ever new keys", 100 * (late / early - 1), 10, "% growth", False, details)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.live", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=["mqtt", "kafka", "formats", "latency", "soak"])
    parser.add_argument("--mqtt-messages", type=int, default=MQTT_MESSAGES)
    parser.add_argument("--kafka-messages", type=int, default=KAFKA_MESSAGES)
    parser.add_argument("--latency-seconds", type=float, default=30)
    parser.add_argument("--soak-seconds", type=float, default=600)
    arguments = parser.parse_args()
    if find_mosquitto() is None and arguments.only != ["kafka"]:
        parser.error("mosquitto is not installed")
    measures = {
        "mqtt": lambda: mqtt_intake(arguments.mqtt_messages),
        "kafka": lambda: kafka_intake(arguments.kafka_messages),
        "formats": lambda: format_intake(arguments.kafka_messages // 2),
        "latency": lambda: latency(arguments.latency_seconds),
        "soak": lambda: soak(max(2, arguments.soak_seconds)),
    }
    rows = []
    for name in arguments.only or measures:
        print(f"{name} ...", file=sys.stderr)
        rows += found if isinstance(found := measures[name](), list) else [found]
    show_rows(rows, as_json=arguments.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
