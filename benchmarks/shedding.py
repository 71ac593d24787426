"""The matches that shedding keeps at five times the capacity: `python -m benchmarks.shedding [--json]`.

The real operators run in the simulator, which charges a fixed time for each event that reaches the pattern.
Only a match that the run without losses has too, with the same first and last event, counts as kept.
"""

import argparse
import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import highspy
import numpy as np
import pyarrow as pa
import pyarrow.csv

import gridcep
from gridcep.compute.hashing import hash_keys
from gridcep.connectors.topology.network import parse_topology
from gridcep.model.time import MILLISECOND, SECOND, parse_moment
from gridcep.model.types import TIMESTAMP
from gridcep.placement.application import place_application
from gridcep.runtime.job import Job
from gridcep.runtime.memory_input import MemoryInput
from gridcep.simulation.simulator import Settings, Simulator
from gridcep.sql.compile import parse

HOUSEHOLDS = Path(__file__).resolve().parents[2] / "shared" / "data" / "real" / "lcl_2013"
START = parse_moment("2026-01-01")
OVERLOAD = 5
# The shares of keys that the tuned baseline tries.
SHARES = (0.18, 0.21, 0.24, 0.27)
# The bound looks at time in steps of this length.
TICK = 100 * MILLISECOND

STREAM = "CREATE STREAM E (ts TIMESTAMP, meter BIGINT, v DOUBLE) TIME ts; CREATE STREAM Q AS "
PATTERN = """SELECT * FROM E MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts
MEASURES FIRST(ts) AS began, LAST(ts) AS ended, {} AS size PATTERN {})"""
RESTORED = """SELECT meter, g.ts AS began, r.ts AS ended, 2 AS size
FROM SEQUENCE (E g WHERE g.v = 0, E r WHERE r.v > 0) PARTITION BY meter WITHIN 10 SECONDS"""
PAIRED = """SELECT meter, g.ts AS began, r.ts AS ended, 2 AS size
FROM SEQUENCE (E g WHERE g.v < 0, E r WHERE r.v = -g.v) PARTITION BY meter WITHIN 3 SECONDS"""
SWING = PATTERN.format(2, "(A X*? B) WITHIN 3 SECONDS DEFINE B AS B.v > A.v + 12")
SURGE = """SELECT meter, a.ts AS began, b.ts AS ended, 2 AS size
FROM SEQUENCE (E a, E b WHERE b.v > a.v + 0.5) PARTITION BY meter WITHIN 400 MILLISECONDS CONSUME"""
CLIMB = PATTERN.format("count(*)", "(S UP{3}) WITHIN 1 SECOND DEFINE UP AS v > PREV(v)")


@dataclass(frozen=True)
class Workload:
    sql: str
    events: pa.Table
    event_ms: float
    memory: int


def _table(seconds, meters, values):
    moments = pa.array(START + (seconds * SECOND).astype(np.int64)).cast(TIMESTAMP)
    return pa.table({"ts": moments, "meter": meters, "v": values.astype(float)}).sort_by("ts")


def storm(seconds=20, event_ms=1.0):
    """Meters lose power, and are restored after 2 to 6 s. It is calm for 3 s before and after."""
    chance, capacity = np.random.default_rng(0), 1000 / event_ms
    calm = chance.uniform(0, seconds + 6, int(0.1 * capacity * (seconds + 6)))
    lost = np.append(calm, chance.uniform(3, 3 + seconds, int((OVERLOAD / 2 - 0.1) * capacity * seconds)))
    moments = np.append(lost, lost + chance.uniform(2, 6, len(lost)))
    events = _table(moments, np.tile(np.arange(len(lost)), 2), np.repeat([0, 230], len(lost)))
    return Workload(RESTORED, events, event_ms, int(4 * capacity))


def swings(seconds=20, meters=1000):
    """Meters that are all alike report a noisy voltage twice a second. The rule looks for a rise of 12 V."""
    chance, count = np.random.default_rng(0), 2 * seconds * meters
    numbers = np.arange(count)
    events = _table(numbers / (2 * meters), numbers % meters, chance.normal(230, 4, count))
    return Workload(SWING, events, OVERLOAD * 1000 / (2 * meters), meters)


def tickets(seconds=20, rate=2000):
    """Fifty hubs open tickets and close them after a second or so. No value tells what will match."""
    chance, count = np.random.default_rng(0), seconds * rate // 2
    opened, numbers = chance.uniform(0, seconds, count), np.arange(1, count + 1)
    moments = np.append(opened, opened + chance.uniform(0.5, 1.5, count))
    events = _table(moments, np.tile(numbers % 50, 2), np.append(-numbers, numbers))
    return Workload(PAIRED, events, OVERLOAD * 1000 / rate, rate)


def households(sql):
    """Half-hourly readings of London homes. Each week of a home plays a meter, ten readings a second."""
    weeks = []
    for path in sorted(HOUSEHOLDS.glob("*.csv")):
        values = pyarrow.csv.read_csv(path).column(2).to_numpy()
        weeks += list(values[: len(values) // 336 * 336].reshape(-1, 336))
    numbers = np.arange(336 * len(weeks))
    events = _table(numbers / (10 * len(weeks)), numbers % len(weeks), np.array(weeks).T.ravel())
    return Workload(sql, events, OVERLOAD * 100 / len(weeks), 4 * len(weeks))


def _matches(results):
    columns = [
        results.column(name).cast(pa.int64()).to_pylist() for name in ("meter", "began", "ended", "size")
    ]
    return list(zip(*columns, strict=True))


def all_matches(workload):
    return Counter(_matches(gridcep.query(STREAM + workload.sql, E=workload.events)))


def _rank_of_key(batch):
    return hash_keys([batch.column("meter").cast(pa.int64())]) / 2.0**64


def simulate(workload, usefulness=None):
    """Gives each result, and whether it is marked uncertain. `usefulness` replaces all that is learnt."""
    results = []

    def deliver(_, batch):
        results.extend(zip(_matches(batch), batch.column("uncertain").to_pylist(), strict=True))

    def drive(plan, arrivals):
        topology = parse_topology(
            "{nodes: [hub], producers: {E: hub}, consumers: {Q: hub}, "
            f"demands: {{Q: {{time: {workload.event_ms}}}}}}}"
        )
        placement = place_application(plan, topology)
        simulator = Simulator(plan, topology, placement, deliver, Settings(exact=True))
        for unit in simulator.devices.wiring.units.values():
            if usefulness is not None and unit.stage.needs_order:
                unit.operator.usefulness, unit.operator.lossy = usefulness, False
        simulator.run(arrivals)

    sql = f"{STREAM}{workload.sql} QOS memory <= {workload.memory} EVENTS ON OVERLOAD SHED"
    Job(parse(sql), {"E": MemoryInput(workload.events)}).run(drive)
    return results


def fixed_share(workload, share):
    """Lets in only this share of the keys."""
    events = workload.events.combine_chunks()
    chosen = events.filter(_rank_of_key(events.to_batches()[0]) < share)
    return simulate(replace(workload, events=chosen), _rank_of_key)


def hindsight(workload, truth):
    """The share of the matches that the best choice could keep, by a linear program that knows them all.

    It pays only for a match's own events, and neither the queue nor the open matches may exceed the memory.
    """
    groups = Counter(
        ((began - START) // TICK, (ended - START) // TICK, size) for _, began, ended, size in truth.elements()
    )
    model = highspy.Highs()
    model.silent()
    ticks = range(max(ended for _, ended, _ in groups) + 1)
    arriving, opening = [[] for _ in ticks], [[] for _ in ticks]
    for (began, ended, size), count in groups.items():
        kept = model.addVariable(ub=count, obj=-1)
        for tick in np.linspace(began, ended, size).round().astype(int):
            arriving[tick].append(kept)
        opening[began].append(kept)
        opening[ended].append(-1 * kept)
    queue = held = 0
    for tick in ticks:
        before, held_before = queue, held
        queue, held = model.addVariable(ub=workload.memory), model.addVariable(ub=workload.memory)
        model.addConstr(sum(arriving[tick], before - queue) <= TICK / MILLISECOND / workload.event_ms)
        model.addConstr(sum(opening[tick], held_before - held) <= 0)
    model.run()
    return -model.getObjectiveValue() / truth.total()


def summary(results, truth):
    found = Counter(match for match, _ in results)
    return {
        "recall": (found & truth).total() / truth.total(),
        "false": (found - truth).total(),
        "uncertain": sum(is_uncertain for _, is_uncertain in results) / max(1, len(results)),
        "false_and_certain": sum(match not in truth and not is_uncertain for match, is_uncertain in results),
    }


def compare(workload):
    truth = all_matches(workload)
    learnt, by_key = (summary(simulate(workload, each), truth) for each in (None, _rank_of_key))
    shares = (summary(fixed_share(workload, share), truth) for share in SHARES)
    return {
        "events": workload.events.num_rows,
        "matches": truth.total(),
        "learnt": learnt,
        "by_key": by_key,
        "best_share": max(shares, key=lambda figures: figures["recall"]),
        "hindsight": hindsight(workload, truth),
        "gain": learnt["recall"] / by_key["recall"],
    }


def workloads():
    made = {"storm": storm, "swings": swings, "tickets": tickets}
    if HOUSEHOLDS.is_dir():
        made |= {"surges": lambda: households(SURGE), "climbs": lambda: households(CLIMB)}
    return made


def show(figures):
    print(f"The share of the matches that is kept at {OVERLOAD} times the capacity\n")
    names = ("matches", "learnt", "by key", "best share", "hindsight", "gain", "false", "uncertain")
    print(f"{'':<8}" + "".join(f"{name:>12}" for name in names))
    for name, row in figures.items():
        recalls = [*(row[each]["recall"] for each in ("learnt", "by_key", "best_share")), row["hindsight"]]
        own = f"{row['gain']:>12.2f}{row['learnt']['false']:>12,}{row['learnt']['uncertain']:>12.1%}"
        print(f"{name:<8}{row['matches']:>12,}{''.join(f'{recall:>12.1%}' for recall in recalls)}{own}")
    print("\nby key: a full queue drops the keys with the lowest hash")
    print("best share: only a fixed share of the keys is let in, the best of several")
    print("gain: learnt over by key. The last two columns are of the learnt run's results")
    if not HOUSEHOLDS.is_dir():
        print(f"The workloads on real readings need {HOUSEHOLDS}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", choices=list(workloads()))
    arguments = parser.parse_args()
    figures = {name: compare(make()) for name, make in workloads().items() if arguments.only in (None, name)}
    print(json.dumps(figures, indent=2)) if arguments.json else show(figures)


if __name__ == "__main__":
    main()
