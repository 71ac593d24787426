"""What a fleet of meters with every kind of fault sends, and a publisher that keeps to its timetable."""

import json
import random
import socket
import struct
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from benchmarks.measure import BenchmarkError

TOPICS = "meters/+"
FEEDERS = 100
_MOST_DELAY = 0.05
_CLOCK_SPREAD = 3
_CLOCK_ERRORS = {"fast": 600, "slow": -3600}
# Each is the fault of one meter in a hundred.
_FAULTS = ("fast", "slow", "backlog", "pause")
_BACKLOG, _STORED_EVERY, _UPLOADED_EVERY = 3 * 3600, 900, 0.02
_TAMPERED_SHARE = 0.1
_TICK = 0.001


class Event(NamedTuple):
    # Seconds from the start: when it reaches the broker, and what the meter's clock showed.
    due: float
    stamp: float
    meter: str
    feeder: str
    kind: str

    def payload(self, start: int) -> bytes:
        ts = datetime.fromtimestamp(start + self.stamp, UTC).isoformat(timespec="milliseconds")
        event = {"ts": ts, "meter": self.meter, "feeder": self.feeder, "kind": self.kind, "wh": 1}
        return json.dumps(event).encode()


@dataclass(frozen=True)
class Traffic:
    # In the order of arrival.
    events: list[Event]
    seconds: float
    # By meter: its clock less the true time, and its fault if it has one.
    offsets: dict[str, float]
    faults: dict[str, str]


def faulty_fleet(devices: int, rate: float, rounds: int) -> Traffic:
    """Each meter sends once a round. A tampered one reports an open cover, and then a bad voltage."""
    chance, period = random.Random(13), devices / rate
    meters = [f"m{number:06}" for number in range(devices)]
    faulty = chance.sample(meters, len(_FAULTS) * max(1, devices // 100))
    faults = {meter: _FAULTS[at % len(_FAULTS)] for at, meter in enumerate(faulty)}
    events, offsets = [], {}
    for number, meter in enumerate(meters):
        fault, due = faults.get(meter, ""), 0.0
        offsets[meter] = _CLOCK_ERRORS.get(fault, 0) + chance.uniform(-0.5, 0.5) * _CLOCK_SPREAD
        for sent, happened, kind in _life(chance, fault, period, rounds):
            due = max(due, sent + chance.uniform(0, _MOST_DELAY))
            events.append(
                Event(due, round(happened + offsets[meter], 3), meter, f"f{number % FEEDERS}", kind)
            )
    return Traffic(sorted(events, key=lambda event: event.due), period * rounds, offsets, faults)


def _life(
    chance: random.Random, fault: str, period: float, rounds: int
) -> Iterator[tuple[float, float, str]]:
    """One meter's events: when each is sent, when it happened, and its kind."""
    phase, is_tampered = chance.uniform(0, period), chance.random() < _TAMPERED_SHARE
    moments = [phase + period * number for number in range(rounds)]
    if fault == "pause":
        del moments[chance.randrange(1, rounds - 1)]
    if fault == "backlog":
        moments = moments[chance.randrange(rounds - 1) :]
        stored = [(moments[0] - age, "reading") for age in range(_BACKLOG, 0, -_STORED_EVERY)]
        if is_tampered:
            opened = chance.choice(stored)[0] + 60
            stored += [(opened, "cover_open"), (opened + 3, "bad_voltage")]
        for at, (happened, kind) in enumerate(sorted(stored)):
            yield moments[0] + at * _UPLOADED_EVERY, happened, kind
    first = chance.randrange(len(moments) - 1)
    kinds = {first: "cover_open", first + 1: "bad_voltage"} if is_tampered else {}
    for at, moment in enumerate(moments):
        yield moment, moment, kinds.get(at, "reading")


def one_device(like: Traffic) -> Traffic:
    """The same messages at the same moments, from one meter with a true clock."""
    meter = like.events[0].meter
    events = [event._replace(stamp=event.due, meter=meter) for event in like.events]
    return Traffic(events, like.seconds, {meter: 0}, {})


def publish(traffic: Traffic, port: int) -> tuple[int, list[float]]:
    """Gives the start in seconds since 1970, and when each event was sent by the monotonic clock.

    The packets are built ahead and written to a plain socket, since paho would take much of a core.
    """
    start = int(time.time() + 2 + len(traffic.events) / 40_000)
    packets = [
        _packet(
            0x32, _text(f"meters/{event.meter}") + struct.pack("!H", at % 65_535 + 1) + event.payload(start)
        )
        for at, event in enumerate(traffic.events)
    ]
    if time.time() > start:
        raise BenchmarkError("The machine is too busy: the packets were not ready at their start.")
    began, dues = time.monotonic() + start - time.time(), [event.due for event in traffic.events]
    sent: list[float] = []
    with socket.create_connection(("127.0.0.1", port)) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # MQTT 3.1.1, a clean session, no keep-alive.
        link.sendall(_packet(0x10, _text("MQTT") + b"\x04\x02\x00\x00" + _text("fleet")))
        # The broker accepts the connection and each message with four bytes.
        reader = threading.Thread(target=link.makefile("rb").read, args=[4 + 4 * len(packets)], daemon=True)
        reader.start()
        while len(sent) < len(packets):
            time.sleep(max(_TICK, began + dues[len(sent)] - time.monotonic()))
            now = time.monotonic()
            ready = packets[len(sent) : bisect_right(dues, now - began)]
            link.sendall(b"".join(ready))
            sent += [now] * len(ready)
        reader.join()
    return start, sent


def _text(text: str) -> bytes:
    return struct.pack("!H", len(text)) + text.encode()


def _packet(header: int, body: bytes) -> bytes:
    high, low = divmod(len(body), 128)
    return bytes([header, low | 128, high] if high else [header, low]) + body
