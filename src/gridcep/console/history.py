"""Samples the server on a thread of its own. Browsers read the samples, and never wait on the engine."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event, Thread

import msgspec

from gridcep.console.nodes import SURVEY_SECONDS, merged
from gridcep.console.readings import Json, Reading
from gridcep.model.errors import Error
from gridcep.model.qos import Qos
from gridcep.model.time import MILLISECOND, SECOND
from gridcep.runtime.clock import wall_clock
from gridcep.runtime.device.server import RegionServer
from gridcep.runtime.live.server import Server

KEPT_SAMPLES = 900
CHARTED_STREAMS = 100
_INTERVAL_SECONDS = 1.0
# Of the processor's time. A program so large that a sample takes more is sampled less often.
_SHARE = 0.01
# Of the time of the server's loop, waiting included.
_SHARE_OF_LOOP = 0.03
_LONGEST_REST_SECONDS = 10
_SHOWN_VIOLATIONS = 50
# The other nodes of a placement are asked only while a browser is open.
_WATCHED_SECONDS = 5.0


@dataclass(frozen=True)
class Latest:
    """Replaced whole, so a reader on another thread needs no lock."""

    reading: Reading | None = None
    # Rises with each change of the rules.
    edition: int = 0
    # As JSON: how things stand, and the samples with their numbers, oldest first.
    summary: msgspec.Raw | None = None
    samples: tuple[tuple[int, msgspec.Raw], ...] = ()


class Sampler:
    def __init__(self, server: Server) -> None:
        self.latest = Latest()
        # When a browser last asked.
        self.watched_at = -_WATCHED_SECONDS
        self._server = server
        self._samples: deque[tuple[int, msgspec.Raw]] = deque(maxlen=KEPT_SAMPLES)
        # By stream, when it last had a result over its limit, and when it last lost events in each way.
        self._troubles: dict[str, Json] = {}
        self._stop = Event()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        # A daemon, since a loop that has stopped leaves its last question open.
        Thread(target=self._keep_sampling, name="history", daemon=True).start()
        try:
            yield
        finally:
            self._stop.set()

    def record(self, reading: Reading) -> None:
        before, at = self.latest.reading, reading.clock // MILLISECOND
        if before is not None and before.status.get("covers") != reading.status.get("covers"):
            # The counts of a node that has begun to answer are no rate.
            before = Reading(before.clock, before.plan, reading.status)
        changes = reading.since(before or reading)
        if before is not None:
            number = self._samples[-1][0] + 1 if self._samples else 1
            self._samples.append((number, _raw({"number": number, **_sample(before, reading, changes)})))
        edition = self.latest.edition + (before is None or before.plan is not reading.plan)
        self._troubles = {
            name: self._troubles.get(name, {})
            | {f"{key}_at": at for key in ("overdue", "shed", "late", "dropped") if key in now}
            for name, now in changes.items()
        }
        recent = {name: {"now": now, **self._troubles[name]} for name, now in changes.items()}
        self.latest = Latest(reading, edition, _raw(_summary(reading, recent)), tuple(self._samples))

    def _keep_sampling(self) -> None:
        pause = 0.0
        while not self._stop.wait(pause):
            if (
                isinstance(self._server, RegionServer)
                and time.monotonic() - self.watched_at < _WATCHED_SECONDS
            ):
                wait([self._server.survey()], SURVEY_SECONDS)
            try:
                reading, rest = self._server.ask(self._read).result()
            except Error:
                # An engine on a cluster cannot answer while it recovers. The page shows the sample's age.
                pause = _INTERVAL_SECONDS
                continue
            started = time.thread_time()
            self.record(reading)
            pause = max(_INTERVAL_SECONDS, rest + (time.thread_time() - started) / _SHARE)

    def _read(self) -> tuple[Reading, float]:
        """With the rest that it has earned the loop. On a cluster, reading is mostly waiting."""
        clock, started = wall_clock(), time.thread_time()
        reading = Reading(clock, self._server.pipeline.plan, merged(self._server.status_now()))
        held = min((wall_clock() - clock) / SECOND / _SHARE_OF_LOOP, _LONGEST_REST_SECONDS)
        return reading, max(held, (time.thread_time() - started) / _SHARE)


def _sample(before: Reading, reading: Reading, changes: dict[str, Json]) -> Json:
    plan, quality = reading.plan, reading.status["supervisor"] or {}
    inputs = [changes[source.name] for source in plan.sources if not source.is_table]
    totals = {
        **{key: sum(each.get(key, 0) for each in inputs) for key in ("events", "late", "rejected")},
        **{key: sum(each.get(key, 0) for each in changes.values()) for key in ("shed", "overdue")},
        "results": sum(changes[query.name].get("events", 0) for query in plan.queries),
        "busy": reading.busy_share(before),
        "power": quality.get("power_mw", 0),
    }
    totals["events"] += reading.received_rate(before)
    required = [query.name for query in plan.queries if query.qos != Qos()]
    charted = list(dict.fromkeys([*required, *changes]))[:CHARTED_STREAMS]
    return {"at": reading.clock // MILLISECOND, "totals": totals, "streams": {n: changes[n] for n in charted}}


def _summary(reading: Reading, recent: dict[str, Json]) -> Json:
    status, engine = reading.status, reading.status["engine"]
    quality = status["supervisor"]
    return {
        "at": reading.clock // MILLISECOND,
        **{key: status[key] for key in ("uptime_seconds", "stalled", "inputs", "outputs", "clocks")},
        "last_minute": status["last_minute"],
        "streams": {name: counts | recent[name] for name, counts in reading.streams.items()},
        "shed": engine["shed"],
        "violations": engine["violations"][-_SHOWN_VIOLATIONS:],
        "alarms": reading.alarms(),
        # Of the demo, and of a placement.
        **{key: status.get(key) for key in ("modelled", "covers", "elsewhere", "nodes", "rules")},
        "received": reading.received,
        # Of a cluster.
        **{key: engine.get(key) for key in ("workers", "recoveries", "incarnation")},
        **{key: engine.get(key, []) for key in ("lost_nodes", "suspended")},
        "policies": quality and quality["policies"],
    }


def _raw(content: Json) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(content))
