"""Applications and their inputs, and runs of them embedded and on a fleet."""

import random
from collections import Counter
from pathlib import Path

from gridcep.connectors.files.input import FileInput
from gridcep.connectors.topology.network import parse_topology
from gridcep.formats.frames import conform
from gridcep.formats.options import ReadOptions
from gridcep.model.events import times, visible
from gridcep.runtime.cluster.coordinator import Coordinator
from gridcep.runtime.cluster.files.readers import Files
from gridcep.runtime.cluster.files.remote_input import RemoteInput
from gridcep.runtime.cluster.files.run import Arrangements, FileRun
from gridcep.runtime.cluster.live.server import ClusterServer, EngineMaker
from gridcep.runtime.cluster.placers import StrataPlacer, TopologyPlacer
from gridcep.runtime.embedded import Runtime
from gridcep.runtime.job import Job, run_embedded
from gridcep.sql.compile import compile_plan, parse
from tests.runtime.cluster.fake_pool import FakePool
from tests.runtime.live.rig import Rig
from tests.services import read_lines

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
NAMES = sorted(app.parent.name for app in EXAMPLES.glob("*/app.sql") if (app.parent / "expected").is_dir())
TRADE = "CREATE STREAM Trade (ts TIMESTAMP, customer TEXT, security TEXT, side TEXT, value DOUBLE) TIME ts;"
SPECULATORS = (EXAMPLES / "speculators" / "app.sql").read_text()


def example(name):
    folder = EXAMPLES / name
    return (folder / "app.sql").read_text(), {path.stem: path for path in folder.glob("*.csv")}


def trades(count, seed=1, customers=40):
    chance = random.Random(seed)
    return [
        {
            "ts": 1_767_225_600 + 7 * (number // 2),
            "customer": f"c{chance.randrange(customers)}",
            "security": f"s{chance.randrange(3)}",
            "side": chance.choice(["buy", "sell"]),
            "value": chance.choice([5e5, 2e6, 3e6]),
        }
        for number in range(count)
    ]


def write_csv(path, rows):
    lines = [rows[0], *(row.values() for row in rows)]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def line_of_three(sql, key=None):
    """Events arise at a, or at a and b, and are wanted at c. Only b is fast."""
    where = "a" if key is None else f"{{nodes: [a, b], key: {key}}}"
    producers = "".join(f"  {need.name}: {where}\n" for need in parse(sql).inputs() if not need.is_table)
    return (
        "nodes: {c: {cpu: 0.05}, a: {cpu: 0.05}, b: {cpu: 10}}\n"
        "links: [{a: a, b: b, latency: 1 ms}, {a: b, b: c, latency: 1 ms}]\n"
        f"producers:\n{producers}"
    )


def site(topology=None, workers=4, seed=0):
    if topology is None:
        placer = StrataPlacer([f"worker-{number + 1}" for number in range(workers)])
    else:
        placer = TopologyPlacer(parse_topology(topology))
    return FakePool({name: (name,) for name in placer.nodes}, seed), placer


class DeployedRig(Rig):
    """A live deployment on workers in this process. `where` has the arguments of `site`, or None to serve."""

    where = ()

    def start(self, sql=None, **settings):
        if self.where is None:
            return super().start(sql, **settings)
        self.pool, placer = site(*self.where)
        maker = EngineMaker(self.pool, placer)
        self.server = ClusterServer(self.settings, maker, None, lambda: self.now)
        self.server.maker = maker
        self.server.__enter__()
        return self

    def outputs(self):
        rows = read_lines(self.folder / "out.jsonl")
        return Counter((row.pop("_stream"), repr(row)) for row in rows)


class Collected(Counter):
    def deliver(self, query, batch):
        self.update((query.name, repr(row)) for row in visible(batch).to_pylist())


def embedded(sql, paths):
    def drive(plan, rounds):
        results = Collected()
        run_embedded(plan, rounds, results.deliver)
        return results

    return Job(parse(sql), {name: FileInput(name, [path]) for name, path in paths.items()}).run(drive)


def deployed(sql, paths, fleet, placer, collector=Collected, **arrangements):
    """The results, the rejects, the last status and the run."""
    inputs = {
        name: RemoteInput(Files(name, [str(path)], ReadOptions()), fleet, placer, arrangements.get("ledger"))
        for name, path in paths.items()
    }
    coordinator = Coordinator(fleet, timed=False)

    def drive(plan, sample):
        results, rejects = collector(), []
        arranged = Arrangements(
            results.deliver, rejects.append, [q.name for q in plan.queries], **arrangements
        )
        run = FileRun(plan, inputs, coordinator, placer, arranged)
        return results, rejects, run.run(), run

    return Job(parse(sql), inputs).run(drive)


def plan_of(sql):
    return compile_plan(parse(sql), inferred={})


def events_of(plan, stream, rows, first_seq=0):
    return conform(rows, plan.source(stream), "UTC", print, first_seq)


def play(engine, steps, first=0):
    """Steps of trades, all of one length."""
    for number, rows in enumerate(steps, start=first):
        batch = events_of(engine.plan, "Trade", rows, number * len(rows))
        engine.push("Trade", batch)
        engine.advance("Trade", int(times(batch)[-1]) + 1)
        engine.run()


def live_reference(sql, steps):
    results = Collected()
    play(Runtime(plan_of(sql), results.deliver), steps)
    return results
