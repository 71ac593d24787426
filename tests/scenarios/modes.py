"""Every way to run an application, in this process. A mode has a method for each thing that can befall it."""

import json
import random
import tempfile
import warnings
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import gridcep
from gridcep.cli.live_options import table_readers
from gridcep.connectors.topology.network import parse_topology
from gridcep.formats.options import ReadOptions
from gridcep.model.time import SECOND, to_micros
from gridcep.placement.application import place_application
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.cluster.live.server import ClusterServer, EngineMaker
from gridcep.runtime.cluster.readers.server import ReadersMaker
from gridcep.runtime.live.watermarks import Timing
from gridcep.simulation.simulator import Settings, Simulator
from gridcep.state.capture import Capture
from tests.fleet.fleets import END
from tests.runtime.cluster.fake_hosts import FakeHosts
from tests.runtime.cluster.rig import deployed, line_of_three, site
from tests.runtime.device.fleet import Fleet
from tests.runtime.device.timed import NODES, node_of, placement
from tests.runtime.gateway.mixed import GATEWAY, Mixed
from tests.runtime.live.rig import START, Rig, at, route
from tests.scenarios.scenario import TRAFFIC, UNTIL, Results, job, scenario
from tests.services import read_lines

# After the last event, every deadline has passed within this many seconds.
_LONGEST_WAIT = 45


class Mode:
    traffic = tuple(TRAFFIC)

    def __init__(self, scenario, folder, stack):
        self.scenario, self.folder, self.stack = scenario, folder, stack
        self.chance = random.Random(f"mode {scenario.seed}")
        self.results = Results()
        self.start()

    def start(self):
        """Of the first rules."""

    def finish(self):
        """Leaves all that has come in `results`."""

    def patch(self, name, value):
        self.stack.enter_context(patch(f"gridcep.{name}", value))

    def note(self, text):
        self.scenario.story.append(text)

    def write(self, name, events):
        (path := self.folder / f"{name}.in.jsonl").write_text("".join(json.dumps(e) + "\n" for e in events))
        return path


class InProgram(Mode):
    """`Engine` has no clock to go by, so it takes a stream that has been in order to stay so."""

    traffic = ("ties", "backlogs")

    def start(self, snapshot=None):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.engine = gridcep.Engine(
                self.scenario.sql, tables={"Tariff": self.scenario.tariffs}, snapshot=snapshot
            )
        for name in self.scenario.rules:
            self.engine.subscribe(name, lambda table, name=name: self.results.add(name, table.to_pylist()))

    def send(self, second, events):
        for stream, own in events.items():
            self.engine.push(stream, own)

    def kill(self):
        self.start(self.engine.snapshot())

    def change_rules(self, sql):
        self.kill()

    def finish(self):
        self.engine.advance(at(END))


class Simulated(Mode):
    """On a random network with a cut link, with the units anywhere and with tiny queues."""

    def finish(self):
        chance, scenario = self.chance, self.scenario
        topology = self._network()

        def adjust(limits):
            return replace(limits, queue=chance.choice([1, 2, 5, 100]), starvation_bound=chance.randint(0, 3))

        def drive(plan, rounds):
            deployment = place_application(plan, topology, method="greedy")
            units = [
                replace(u, node=chance.choice(topology.nodes).name) if u.inputs else u
                for u in deployment.units
            ]
            deployment, self.results = replace(deployment, units=tuple(units)), Results()
            Simulator(plan, topology, deployment, self.results.deliver, Settings(adjust=adjust)).run(
                rounds, UNTIL
            )

        job(scenario.sql, scenario.events(), scenario.tariffs).run(drive)

    def _network(self):
        chance = self.chance
        names = [f"n{number}" for number in range(chance.randint(2, 6))]
        links = [
            {"a": name, "b": chance.choice(names[:number]), "latency": chance.choice([0, 1, 80])}
            | chance.choice([{}, {"jitter": 30}, {"bandwidth": "200 kbit/s"}])
            for number, name in enumerate(names)
            if number
        ]
        document = {
            "nodes": [{"name": name, "cpu": chance.choice([0.1, 1])} for name in names],
            "links": links,
            "producers": {
                s: {"nodes": chance.sample(names, chance.randint(1, 2)), "key": "meter"} for s in "RC"
            },
            "consumers": {name: chance.choice(names) for name in self.scenario.rules},
            "faults": [{"cut": [links[0]["a"], links[0]["b"]], "at": "1 s", "for": chance.choice([1, 2000])}],
        }
        return parse_topology(json.dumps(document))


def _site(mode):
    """The arguments of `site`: strata on some workers, or a topology with one producer or two."""
    layout = mode.chance.choice(["strata", "strata", "strata", "one producer", "by key", "in turns"])
    workers = mode.chance.randint(2, 5)
    mode.note(f"{layout}, {workers} workers")
    topology = line_of_three(mode.scenario.sql, None if layout == "one producer" else "meter")
    topology = topology.replace(", key: meter", "") if layout == "in turns" else topology
    return None if layout == "strata" else topology, workers


class OverFiles(Mode):
    """The driver is killed after some replies, and a worker at some call."""

    def finish(self):
        chance, scenario, (topology, workers) = self.chance, self.scenario, _site(self)
        self.patch("connectors.files.input.BLOCK_BYTES", 512)
        self.patch("connectors.files.input._SMALL_BYTES", 0)
        self.patch("runtime.cluster.files.readers._ROWS_PER_READ", 1)
        paths = {
            n: self.write(n, own) for n, own in {**scenario.events(), "Tariff": scenario.tariffs}.items()
        }
        for replies in (chance.randint(1, 60), None)[chance.randint(0, 1) :]:
            pool, placer = site(topology, workers, chance.randrange(1_000))
            pool.doom[chance.randint(1, 80)] = chance.choice(sorted(pool.workers))
            self.note(f"the driver dies after {replies} replies, and by call {pool.doom}")
            with closing(Ledger(self.folder / "state")) as ledger, suppress(KeyboardInterrupt):
                settings = {"until": UNTIL, "ledger": ledger, "checkpoint_seconds": chance.choice([0, 1e6])}
                settings["on_progress"] = _dying_after(replies)
                self.results = deployed(scenario.sql, paths, pool, placer, Results, **settings)[0]
                return


def _dying_after(replies):
    seen = []

    def on_progress(run):
        seen.append(run)
        if len(seen) == replies:
            raise KeyboardInterrupt

    return on_progress


class Served(Mode):
    def start(self):
        tables = table_readers([f"Tariff={self.write('Tariff', self.scenario.tariffs)}"], ReadOptions())
        self.rig = Rig(self.folder, self.scenario.sql, tables=tables, evidence=self.chance.random() < 0.2)
        self.stack.callback(self.rig.crash)
        self.open()

    def open(self):
        self.rig.start()

    def send(self, second, events):
        self.rig.go_to(second)
        server = self.rig.server
        posts = [server.post(s, [json.dumps(e).encode() for e in own]) for s, own in events.items() if own]
        server.step()
        assert not any(post.result(0).counts.rejected for post in posts)

    def checkpoint(self):
        self.rig.server.checkpoint()

    def kill(self):
        self.rig.crash()
        self.open()

    def change_rules(self, sql):
        """By SIGHUP, or by a restart."""
        rig = self.rig
        rig.settings = replace(rig.settings, rules=replace(rig.settings.rules, text=sql))
        if self.chance.random() < 0.3:
            self.kill()
        else:
            self._wait_for(rig.server.reload(lambda: rig.settings.rules))

    def change_table(self, tariffs):
        self.write("Tariff", tariffs)
        self.change_rules(self.scenario.sql)

    def finish(self):
        rig = self.rig
        for _ in range(_LONGEST_WAIT // 3):
            rig.now += 3 * SECOND
            while rig.server.step():
                pass
        status = self._wait_for(rig.server.status())
        assert status["stalled"] is None and not rig.set_aside, (status["stalled"], rig.set_aside)
        for row in read_lines(self.folder / "out.jsonl"):
            self.results.add(row.pop("_stream"), [_without_evidence(row)])

    def _wait_for(self, future):
        while not future.done():
            self.rig.server.step()
        return future.result()


def _without_evidence(row):
    return {column: value for column, value in row.items() if not column.startswith("_")}


def _take_turns(mode):
    """Workers take one step at a time, and a driver with a bound on latency does not wait for them."""
    mode.patch("runtime.cluster.share._LONGEST_SLICE", 1)
    mode.patch("runtime.cluster.live.engine._LONGEST_WAIT_SECONDS", 0)


class Deployed(Served):
    def start(self):
        _take_turns(self)
        self.topology, self.workers = _site(self)
        super().start()

    def open(self):
        rig = self.rig
        self.pool, placer = site(self.topology, self.workers, self.chance.randrange(1_000))
        self.lost = None
        maker = EngineMaker(self.pool, placer)
        rig.server = ClusterServer(rig.settings, maker, None, lambda: rig.now)
        rig.server.maker = maker
        rig.server.__enter__()

    def lose_worker(self):
        """Or gets back the one that was lost."""
        self.lost = _lose_worker(self, self.pool, self.lost)

    def rescale(self):
        engine = self.rig.server.engine
        busy = {name: self.chance.choice([0.1, 1.0, 30.0]) for name in engine.status()["units"]}
        self.chance.choice([engine.resize, engine.relieve])(busy)


class Moving(Deployed):
    """Each restart is on other workers, on a topology or under `serve`. In between, a worker may freeze."""

    def start(self):
        # Even this little state is then copied ahead of the barriers, in parts.
        self.patch("runtime.cluster.coordinator.SLICE_ROWS", 2)
        self.patch("runtime.cluster.snapshots.Capture", partial(Capture, slice_rows=4))
        super().start()

    def send(self, second, events):
        if self.chance.random() < 0.3:
            self._thaw()
        super().send(second, events)

    def checkpoint(self):
        self.rig.server.checkpointer.due = 0

    def kill(self):
        self.rig.crash()
        if self.chance.random() < 0.3:
            self.note("serve")
            self.pool = None
            self.rig.start()
        else:
            self.topology, self.workers = _site(self)
            self.open()

    migrate = kill

    def cut_link(self):
        """Not after a loss, since a recovery waits for all workers."""
        if self.pool is not None and self.lost is None:
            self.pool.slow = self.pool.late = {self.chance.choice(sorted(self.pool.workers))}
            self.note(f"{self.pool.slow} freezes")
            if self.chance.random() < 0.5:
                self.rig.server.checkpoint()

    def lose_worker(self):
        if self._thaw():
            super().lose_worker()

    def rescale(self):
        if self._thaw():
            super().rescale()

    def change_rules(self, sql):
        self._thaw()
        super().change_rules(sql)

    def finish(self):
        self._thaw()
        super().finish()

    def _thaw(self):
        """False under `serve`."""
        if self.pool is not None:
            self.pool.slow = self.pool.late = set()
        return self.pool is not None


class ReadOnNodes(Deployed):
    """A reader follows a file for each stream, or for one while the other is posted to the driver."""

    def start(self):
        self.patch("runtime.cluster.readers.control._EXCHANGE_SECONDS", 0)
        self.patch("runtime.cluster.readers.remote._SNAPSHOT_EVERY", self.chance.choice([1, 1e12]))
        self.patch("runtime.cluster.readers.remote._HEARTBEAT", 0)
        self.patch("runtime.cluster.readers.control._FIRST_WAIT_SECONDS", 0)
        self.hosts = FakeHosts(lambda: self.rig.now)
        self.files = {stream: self.write(stream, []) for stream in self.chance.choice(["RC", "RC", "R", "C"])}
        super().start()

    def open(self):
        rig = self.rig
        self.pool, placer = site(self.topology, self.workers, self.chance.randrange(1_000))
        self.hosts.pool, self.lost = self.pool, None
        inputs = [route(stream, f"file:{path}") for stream, path in self.files.items()]
        maker = ReadersMaker(self.pool, placer, self.hosts)
        rig.server = server = maker.server(replace(rig.settings, inputs=inputs), maker, None, lambda: rig.now)
        self.hosts.join(server)
        server.__enter__()

    def send(self, second, events):
        self.rig.go_to(second)
        self._await_reader()
        for stream, path in self.files.items():
            with path.open("a") as file:
                file.writelines(json.dumps(event) + "\n" for event in events.get(stream, ()))
        super().send(second, {stream: own for stream, own in events.items() if stream not in self.files})

    def kill(self):
        """The driver, or its reader alone. Or the driver is stopped."""
        self.note(victim := self.chance.choice(["driver", "reader", "stop"]))
        if victim == "reader":
            self.hosts.lose("c")
            return
        if victim == "stop":
            self.rig.server.stop()
            self.rig.server.run()
        super().kill()

    def change_rules(self, sql):
        rig = self.rig
        rig.settings = replace(rig.settings, rules=replace(rig.settings.rules, text=sql))
        self._await_reader()
        self._wait_for(rig.server.reload(lambda: rig.settings.rules))

    def _await_reader(self):
        for _ in range(4):
            self.rig.server.step()


def _lose_worker(mode, pool, lost):
    if lost is None:
        pool.doom[pool.calls + mode.chance.randint(1, 20)] = lost = mode.chance.choice(sorted(pool.workers))
    elif lost not in pool.workers:
        pool.revive(lost)
        return None
    return lost


class Devices(Mode):
    """Each stream is read on two nodes, and a tenth of the packets may be lost."""

    rig = Fleet

    def start(self):
        chance, scenario = self.chance, self.scenario
        self.fleet = fleet = self.rig(self.folder)
        self.patch("runtime.device.exchange.time", fleet)
        self.patch("state.log.SEGMENT_BYTES", 4_000)
        self.stack.callback(fleet.close)
        # No order is known among simultaneous events of two nodes.
        self.node_of = (lambda meter: NODES[0]) if scenario.depends_on_ties else node_of
        self.second, fleet.chance, fleet.loss = 0.0, chance, chance.choice([0, 0.1])
        fleet.writes_all = True
        fleet.clock = lambda: to_micros(START) + round(self.second * SECOND)
        deployment = self.place()
        self.note(f"loss {fleet.loss}, {dict(sorted((u.name, u.node) for u in deployment.units))}")
        self.nodes = sorted({end.node for end in (*deployment.units, *deployment.consumers)})
        fleet.on_ray = chance.sample(self.nodes, chance.randint(1, len(self.nodes) - 1))
        tables = {"Tariff": self.write("Tariff", scenario.tariffs)}
        fleet.run(scenario.sql, deployment, tables, evidence=chance.random() < 0.2, timing=Timing())

    def place(self):
        """Rules with state run beside each producer, at the hub, or anywhere."""
        layout = self.chance.choice(["beside", "hub", "anywhere"])
        has_key = not self.scenario.depends_on_ties
        deployment = placement(self.scenario.sql, key=has_key, beside=has_key and layout == "beside")
        nodes = ["hub"] if layout != "anywhere" else [*NODES, "hub", "control"]
        units = [
            replace(u, node=self.chance.choice(nodes)) if u.node == "hub" else u for u in deployment.units
        ]
        return replace(deployment, units=tuple(units))

    def send(self, second, events):
        self._go_to(second)
        posts = []
        for stream, own in events.items():
            for node in NODES:
                if payloads := [json.dumps(e).encode() for e in own if self.node_of(e["meter"]) == node]:
                    posts.append(self._server(node).post(stream, payloads))
        self.fleet.round()
        assert not any(post.result(0).counts.rejected for post in posts)

    def checkpoint(self):
        self._server(self.chance.choice(self.nodes)).checkpoint()

    def kill(self):
        self._restart(self.chance.choice(sorted(self.fleet.servers)))

    def change_rules(self, sql):
        """Node by node, by SIGHUP or by a restart. Processes die while they agree on it."""
        fleet, chance = self.fleet, self.chance
        fleet.cut, fleet.rules = set(), replace(fleet.rules, text=sql)
        for process in chance.sample(sorted(fleet.servers), len(fleet.servers)):
            self._restart(process) if chance.random() < 0.2 else fleet.give(process)
        for _ in range(chance.randint(0, 2)):
            fleet.round(chance.randint(0, 4))
            self.kill()
        fleet.until(fleet.is_changed)

    def change_table(self, tariffs):
        self.write("Tariff", tariffs)
        self.change_rules(self.scenario.sql)

    def cut_link(self):
        """Or mends the one that is cut."""
        self.fleet.cut = set() if self.fleet.cut else {self.chance.choice(self.nodes)}

    def finish(self):
        fleet = self.fleet
        fleet.cut, fleet.loss = set(), 0
        fleet.settle()
        for _ in range(_LONGEST_WAIT // 3):
            self.second += 3
            fleet.seconds += 0.3
            fleet.settle()
        for process, server in fleet.servers.items():
            assert (process, server.health, server.exchange.rejected) == (process, "ok", 0), server.problems()
        for name, results in fleet.all_results().items():
            self.results.add(name, map(_without_evidence, results))

    def _restart(self, process):
        self.fleet.kill(process)
        self.fleet.start(process)

    def _server(self, node):
        return self.fleet.servers.get(node) or self.fleet.servers[GATEWAY]

    def _go_to(self, second):
        while self.second < second:
            self.second = min(second, self.second + 0.5)
            self.fleet.seconds += 0.4
            self.fleet.round()


class BesideCluster(Devices):
    rig = Mixed
    lost = None

    def start(self):
        _take_turns(self)
        self.patch("runtime.device.ray._LARGEST_WINDOW", self.chance.choice([16, 8_192]))
        self.patch("runtime.device.ray._SMALLEST_WINDOW", 16)
        super().start()
        self.note(f"on Ray: {self.fleet.on_ray}")

    def _restart(self, process):
        super()._restart(process)
        self.lost = None if process == GATEWAY else self.lost

    def lose_worker(self):
        if len(self.fleet.on_ray) > 1:
            self.lost = _lose_worker(self, self.fleet.ray, self.lost)


MODES = {
    "engine": InProgram,
    "serve": Served,
    "simulate": Simulated,
    "files": OverFiles,
    "cluster": Deployed,
    "moving": Moving,
    "readers": ReadOnNodes,
    "devices": Devices,
    "mixed": BesideCluster,
}


def check(mode, seed):
    """Any error fails, as a wrong result does."""
    played = scenario(seed, MODES[mode].traffic)
    try:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            # No scenario loses power.
            stack.enter_context(patch("os.fsync", lambda _: None))
            running = MODES[mode](played, Path(folder), stack)
            played.play(running)
            running.finish()
        wrong = played.differences(running.results)
        assert not wrong, wrong
    except Exception as error:
        error.add_note("\n".join([f"Scenario {seed} of {mode}:", *played.story]))
        raise
