"""Urgent alerts beside a routine rule at ten times its capacity, in a real `gridcep serve` behind Mosquitto.

Meters send a last gasp when they lose power, and a restore when it is back. The routine pattern pairs the two
within a feeder. It compares each restore with every open gasp, and there are as few feeders as make that ten
times the work that this machine can do. An urgent filter passes fire alarms on to the broker. One process
publishes, and another times each alert from its publishing to its return.
"""

import argparse
import json
import multiprocessing
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from heapq import merge
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
from paho.mqtt import client as paho

import gridcep
from benchmarks import servers
from tests.services import Serve, read_lines, wait_until

BOUND_MS, OVERLOAD = 100, 10
EVENTS_PER_SECOND, ALERTS_PER_SECOND = 2_000, 40
EXPIRING_ATTEMPTS, ALARM_KEYS = 8_000, 1_000_000
# From a gasp to its restore, in seconds.
_OUTAGE = (0.5, 1.5)

_COLUMNS = "(ts TIMESTAMP, feeder BIGINT, meter TEXT, kind TEXT, v DOUBLE, sent BIGINT) TIME ts"
_ROUTINE = """CREATE STREAM Routine AS SELECT * FROM {source} MATCH_RECOGNIZE (
  PARTITION BY feeder ORDER BY ts MEASURES A.meter AS meter AFTER MATCH SKIP TO NEXT ROW
  PATTERN (A X*? B) WITHIN INTERVAL '3' SECOND
  DEFINE A AS kind = 'gasp', B AS kind = 'restore' AND starts_with(B.meter, A.meter))"""
_RISE = """CREATE STREAM Rise AS SELECT * FROM Other MATCH_RECOGNIZE (
  PARTITION BY feeder ORDER BY ts MEASURES B.v AS v PATTERN (A X*? B) WITHIN INTERVAL '3' SECOND
  DEFINE B AS B.v > A.v + 100) QOS priority = 7;"""
_LOW = """CREATE STREAM Low AS SELECT meter, state FROM ALARM (Other) PARTITION BY meter
  RAISE WHEN v < 207 CLEAR WHEN v > 212 MEASURES min(v) AS lowest QOS priority = 7;"""

# When it is due, its topic, and its fields but for the time.
Event = tuple[float, str, str]


@dataclass(frozen=True)
class Case:
    is_shared: bool = False
    # What else the server runs.
    beside: str = ""
    # Without it, no priorities and no bound are declared.
    has_qos: bool = True
    # The routine rule reads only a tenth of the feeders, so that it need not shed.
    samples_keys: bool = False

    def sql(self) -> str:
        by_kind = "PRIORITY CASE WHEN kind = 'fire' THEN 1 ELSE 7 END" if self.is_shared else "PRIORITY 7"
        urgent, supply, bound = "PRIORITY 1", by_kind, f"QOS latency <= {BOUND_MS} ms"
        if not self.has_qos:
            urgent = supply = bound = ""
        source = f"(SELECT * FROM Supply WHERE feeder % {OVERLOAD} = 0)" if self.samples_keys else "Supply"
        return f"""
CREATE STREAM Fire {_COLUMNS} {urgent};
CREATE STREAM Supply {_COLUMNS} {supply};
CREATE STREAM Other {_COLUMNS} {"PRIORITY 7" if self.has_qos else ""};
CREATE STREAM Urgent AS SELECT sent FROM {"Supply" if self.is_shared else "Fire"} WHERE kind = 'fire' {bound};
{_ROUTINE.format(source=source)} QOS memory <= 4000 EVENTS ON OVERLOAD SHED;
{self.beside}"""


CASES = {
    "own_input": Case(),
    "qos": Case(is_shared=True),
    "expiry": Case(beside=_RISE),
    "checkpoints": Case(beside=_LOW),
    "fifo": Case(is_shared=True, has_qos=False),
    "by_key": Case(is_shared=True, samples_keys=True),
}


def _fields(feeder: int, meter: int, kind: str, volts: float = 230) -> str:
    return f'"feeder":{feeder},"meter":"m{meter:07}","kind":"{kind}","v":{volts}'


def outages(seconds: float, feeders: int, rate: float = EVENTS_PER_SECOND) -> list[Event]:
    chance = np.random.default_rng(0)
    gasps = chance.uniform(0, seconds, round(rate / 2 * seconds))
    moments = {"gasp": gasps, "restore": gasps + chance.uniform(*_OUTAGE, len(gasps))}
    return sorted(
        (float(due), "supply", _fields(meter % feeders, meter, kind))
        for kind, dues in moments.items()
        for meter, due in enumerate(dues)
    )


def routine_sql() -> str:
    return f"CREATE STREAM Supply {_COLUMNS}; {_ROUTINE.format(source='Supply')}"


def load_of(feeders: int, seconds: float = 6) -> float:
    """The routine rule's processor time without shedding, over the storm's time. One feeder is tried."""
    events = outages(seconds, 1, EVENTS_PER_SECOND / feeders)
    rows = [json.loads(f'{{"ts":{1e9 + due},"sent":0,{fields}}}') for due, _, fields in events]
    spent = []
    for given in (rows[:2], rows[:2], rows):
        began = time.process_time()
        gridcep.query(routine_sql(), Supply=given)
        spent.append(time.process_time() - began)
    return (spent[2] - spent[1]) * feeders / seconds


def calibrate() -> tuple[int, float]:
    """The number of feeders, and the overload that is measured with it."""
    feeders, load = 40, load_of(40)
    # The load goes with the open gasps of a feeder, but not exactly.
    while load < OVERLOAD and feeders > 1:
        feeders = max(1, min(feeders - 1, round(feeders * (load / OVERLOAD) ** 0.7)))
        load = load_of(feeders)
    return feeders, load


def _beside(case: Case, seconds: float, keys: int) -> Iterator[Event]:
    if case.beside == _RISE:
        # One key's attempts open within a second or two, and all expire at its next event.
        for start in np.arange(0, seconds - 2, 5):
            fields = _fields(0, 0, "reading")
            yield from (
                (start + 2 * n / EXPIRING_ATTEMPTS, "other", fields) for n in range(EXPIRING_ATTEMPTS)
            )
    elif case.beside == _LOW:
        chance = np.random.default_rng(1)
        for due in np.arange(0, seconds, 1 / 200):
            yield due, "other", _fields(0, chance.integers(keys), "reading", chance.uniform(100, 200))


def _spelt(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat()


def _publish(port: int, events: list[Event]) -> None:
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.max_inflight_messages = 0
    client.connect("127.0.0.1", port)
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    began = time.monotonic()
    for due, topic, fields in events:
        time.sleep(max(0.0, began + due - time.monotonic()))
        payload = f'{{"ts":"{_spelt(time.time())}","sent":{time.monotonic_ns()},{fields}}}'
        last = client.publish(topic, payload, qos=1)
        client.loop_read()
    while not last.is_published():
        client.loop()


def _raise_alarms(server: Serve, keys: int) -> None:
    for first in range(0, keys, 5_000):
        now, meters = _spelt(time.time()), range(first, min(keys, first + 5_000))
        body = "\n".join(f'{{"ts":"{now}",{_fields(0, meter, "reading", 200)}}}' for meter in meters).encode()
        request = Request(
            f"{server.url}/streams/Other/events", body, {"Content-Type": "application/x-ndjson"}
        )
        wait_until(partial(_is_taken, request), 600)


def _is_taken(request: Request) -> bool:
    try:
        urlopen(request).close()
    except HTTPError as refusal:
        with refusal:
            if refusal.code != 503:
                raise
        return False
    return True


def _status(server: Serve) -> dict:
    with urlopen(f"{server.url}/status") as answer:
        return json.load(answer)


def run(case: Case, seconds: float, feeders: int, keys: int = ALARM_KEYS) -> dict:
    routine, topic = outages(seconds, feeders), "supply" if case.is_shared else "fire"
    dues = np.sort(np.random.default_rng(2).uniform(0, seconds, round(ALERTS_PER_SECOND * seconds)))
    fires = [(due, topic, _fields(0, 0, "fire")) for due in dues]
    events = list(merge(routine, fires, _beside(case, seconds, keys)))
    with servers.mosquitto() as broker:
        inputs = [f"--input={name}={broker.url(name.lower())}" for name in ("Fire", "Supply", "Other")]
        outputs = [f"--output=Urgent={broker.url('alerts')}", "--output=Routine=routine.jsonl"]
        with servers.serve(case.sql(), "--http=0", "--checkpoint-interval=2", *inputs, *outputs) as server:
            server.start()
            if case.beside == _LOW:
                _raise_alarms(server, keys)
            before = _status(server)["checkpoints"]
            publisher = multiprocessing.get_context("spawn").Process(
                target=_publish, args=(broker.port, events)
            )
            alerts = broker.collect("alerts")
            publisher.start()
            publisher.join()
            give_up_at = time.monotonic() + 60
            wait_until(lambda: len(alerts) >= len(fires) or time.monotonic() > give_up_at, 90)
            status = _status(server)
            server.stop()
            kept = {row["meter"] for row in read_lines(server.folder / "routine.jsonl")}
    # paho stamps a message with the monotonic clock.
    sent = {json.loads(alert.payload)["sent"]: alert.timestamp for alert in reversed(alerts)}
    delays = np.array([1e3 * received - published / 1e6 for published, received in sent.items()])
    own = status["engine"]["streams"]["Urgent"]
    return {
        "urgent_p50_ms": float(np.median(delays)),
        "urgent_p99_ms": float(np.percentile(delays, 99)),
        "urgent_max_ms": float(delays.max()),
        "urgent_within_bound": float(np.sum(delays <= BOUND_MS) / len(fires)),
        "urgent_recall": len(delays) / len(fires),
        "routine_recall": 2 * len(kept) / len(routine),
        "reported_p99_ms": own["latency_ms"]["p99"],
        "reported_max_ms": own["latency_ms"]["max"],
        "reported_parts_p99_ms": {name: part["p99"] for name, part in own["latency_parts_ms"].items()},
        "shed": status["engine"]["shed"],
        "checkpoints": status["checkpoints"] - before,
    }


def is_reported_truly(row: dict) -> bool:
    pairs = ((row[f"reported_{key}_ms"], row[f"urgent_{key}_ms"]) for key in ("p99", "max"))
    return all(abs(reported - seen) <= max(10, 0.2 * seen) for reported, seen in pairs)


def show(figures: dict, names: list[str]) -> None:
    print(
        f"{EVENTS_PER_SECOND:,} routine events a second for {figures['seconds']:g} s, "
        f"{figures['overload']:.1f} times the rule's capacity. The bound is {BOUND_MS} ms.\n"
    )
    heads = ("p99 ms", "reported", "max ms", "reported", "in bound", "alerts", "routine", "report true")
    print(" " * 12 + "".join(f"{head:>12}" for head in heads))
    for name in names:
        row = figures[name]
        times = (row[f"{who}_{key}_ms"] for key in ("p99", "max") for who in ("urgent", "reported"))
        shares = (row[key] for key in ("urgent_within_bound", "urgent_recall", "routine_recall"))
        cells = [*(f"{each:.1f}" for each in times), *(f"{each:.1%}" for each in shares)]
        cells.append("yes" if is_reported_truly(row) else "NO")
        print(f"{name:<12}" + "".join(f"{cell:>12}" for cell in cells))
    print("\nqos: one input for both. fifo: the same without priorities. by_key: a tenth of the feeders.")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storm", description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--keys", type=int, default=ALARM_KEYS, help="raised alarms, in the checkpoints case")
    arguments = parser.parse_args()
    feeders, overload = calibrate()
    figures = {"bound_ms": BOUND_MS, "seconds": arguments.seconds, "feeders": feeders, "overload": overload}
    for name in arguments.only:
        print(f"{name} ...", file=sys.stderr)
        figures[name] = run(CASES[name], arguments.seconds, feeders, arguments.keys)
    print(json.dumps(figures, indent=2)) if arguments.json else show(figures, arguments.only)
    return 0


if __name__ == "__main__":
    sys.exit(main())
