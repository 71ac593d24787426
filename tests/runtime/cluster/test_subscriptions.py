"""Live inputs on the producers' machines. A machine is a folder here, or a broker on a port of its own."""

import json
from dataclasses import replace
from functools import partial

import pytest

from gridcep.connectors.live.contract import Delivery, Outage
from gridcep.connectors.live.schemes import open_source
from gridcep.model.errors import DataError, Error, ProgramError
from gridcep.runtime.cluster.live import merged_source
from gridcep.runtime.cluster.live.soundings import means_this_machine, sound
from gridcep.runtime.cluster.live.subscriptions import Subscriber, gather_wishes
from gridcep.runtime.cluster.readers import control, remote
from gridcep.runtime.cluster.readers.server import ReadersMaker
from gridcep.runtime.live.watermarks import Timing
from tests.runtime.cluster.fake_hosts import FakeHosts
from tests.runtime.cluster.rig import site as cluster_site
from tests.runtime.live.rig import Rig, at, route
from tests.services import Mosquitto, find_mosquitto, free_port, kafka, wait_until  # noqa: F401

SQL = """CREATE STREAM Reading (ts TIMESTAMP, meter TEXT) TIME ts;
    CREATE STREAM Seen AS SELECT meter FROM Reading;
    CREATE STREAM Step AS SELECT * FROM Reading MATCH_RECOGNIZE (ORDER BY ts
        MEASURES A.meter AS meter PATTERN (A) DEFINE A AS true);"""
PRODUCERS = ["a", "b", "d"]
FILE, BROKER = "file:today.jsonl", "mqtt://localhost:1883/meters"


class Following:
    """Like a tap, it starts anew from the position wherever its home is."""

    def __init__(self, reach, wanted, home):
        self._reach, self._wanted, self._home = reach, wanted, home
        self._host = self._source = None

    @property
    def connected(self):
        return self._source is not None and self._source.connected

    def open(self, position):
        self._position = position
        self._move()

    def poll(self):
        self._move()
        return self._source.poll() if self._source else Delivery(caught_up={"": False})

    def acknowledge(self):
        if self._source:
            self._source.acknowledge()

    def close(self):
        if self._source:
            self._source.close()

    def _move(self):
        if (host := self._home()) != self._host:
            self.close()
            self._host, self._source, wanted = host, None, self._wanted
            if host is not None:
                address = self._reach.seen_from(host, wanted.address)
                self._source = open_source(address, wanted.source, wanted.spelling, wanted.client_id)
                self._source.open(self._position)


class Machines(FakeHosts):
    def __init__(self, folder, has_readers):
        super().__init__(lambda: self.rig.now)
        self.has_readers = has_readers
        self.folder, self.ports, self.rig = folder, {}, None
        # By the nodes that are alive.
        self.of = {node: node for node in ["c", *PRODUCERS]}
        self._nobody = free_port()

    def hosts(self):
        return {node: node for node in self.of}

    def nearest(self, stream):
        return next(node for node in [*PRODUCERS, "c"] if node in self.of)

    def machines(self, hosts):
        return {host: self.of[host] for host in hosts if host in self.of}

    def seen_from(self, host, address):
        if address.scheme == "file":
            return replace(address, path=str(self.folder / self.of[host] / address.path))
        return replace(address, hosts=f"127.0.0.1:{self.ports.get(self.of[host], self._nobody)}")

    def sound(self, hosts, address, token, leave):
        def on(host):
            try:
                return sound(self.seen_from(host, address), token, leave, ".")
            except Error as error:
                return error

        return [on(host) if host in self.of else Outage("lost") for host in hosts]

    def subscribe(self, wanted, home, wakeup, checked):
        return Following(self, wanted, home)

    def own_host(self):
        return "a"

    def prepare(self, reader, host):
        reader.open_source = lambda address, *rest: open_source(self.seen_from(host, address), *rest)

    def append(self, machine, *seconds, name="today.jsonl"):
        (self.folder / machine).mkdir(exist_ok=True)
        with (self.folder / machine / name).open("a") as stream:
            stream.writelines(json.dumps(event) + "\n" for event in events(machine, *seconds))

    def start(self, *inputs, spread=True):
        """With `--idle inf`, so that a machine which is waited for in vain stops all results."""
        if self.rig is not None:
            self.rig.crash()
        wishes = gather_wishes(
            [route(*each.split("=", 1)) for each in inputs], ["Reading"], lambda _: PRODUCERS
        )
        opener = (
            Subscriber(self, self.subscribe, lambda stream: PRODUCERS, wishes)
            if spread
            else self._on_first_producer
        )
        routes = [wish.route for wish in wishes]
        self.rig = Rig(self.folder, SQL, inputs=routes, opener=opener, timing=Timing(idle=None))
        if not self.has_readers:
            self.rig.start()
            return
        self.pool, placer = cluster_site(None, 2)
        maker, rig = ReadersMaker(self.pool, placer, self), self.rig
        rig.server = maker.server(rig.settings, maker, None, lambda: rig.now)
        self.join(rig.server)
        rig.server.__enter__()

    def step(self):
        for host in set(PRODUCERS) - self.of.keys():
            self.lose(host)
        self.rig.now += 3_000
        return self.rig.server.step()

    def shows(self, query, expected):
        def meters():
            self.step()
            return [meter for (meter,) in self.rig.results(query)]

        wait_until(lambda: len(meters()) >= len(expected.split()), seconds=20)
        for _ in range(20):
            got = meters()
        assert (got if query == "Step" else sorted(got)) == expected.split()

    def until(self, condition):
        wait_until(lambda: (self.step(), condition(self.rig.server))[1], seconds=20)

    def _on_first_producer(self, address, *rest):
        return open_source(self.seen_from("a", address), *rest)


def events(machine, *seconds):
    return [{"ts": at(second), "meter": f"{machine}{second}"} for second in seconds]


@pytest.fixture(params=["readers", "relayed"])
def site(request, tmp_path, monkeypatch):
    monkeypatch.setattr(control, "_EXCHANGE_SECONDS", 0)
    monkeypatch.setattr(control, "_FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(remote, "_HEARTBEAT", 0)
    monkeypatch.setattr(merged_source, "_SCOUT_SECONDS", 0.02)
    monkeypatch.setattr(merged_source, "_HOSTS_SECONDS", 0)
    machines = Machines(tmp_path, request.param == "readers")
    yield machines
    if machines.rig is not None:
        machines.rig.crash()


@pytest.fixture
def broker(site):
    if find_mosquitto() is None:
        pytest.skip("missing service: mosquitto is not installed")
    pytest.importorskip("paho", reason="missing service: paho-mqtt is not installed")
    started = []

    def start(*machines, settings=()):
        (folder := site.folder / f"broker-{len(started)}").mkdir()
        started.append(Mosquitto(folder, *settings).start())
        site.ports |= dict.fromkeys(machines, started[-1].port)
        return started[-1]

    yield start
    for each in started:
        each.stop()


def test_each_machine_s_file_is_followed_and_merged_in_time_across_a_crash(site):
    site.append("a", 1, 4)
    site.append("b", 2, 5)
    site.append("d", 3, 6)
    site.start(f"Reading={FILE}")
    site.shows("Step", "a1 b2 d3 a4")
    with (site.folder / "b/today.jsonl").open("a") as stream:
        stream.write("nonsense\n")
    for second, machine in enumerate(PRODUCERS, start=7):
        site.append(machine, second)
    site.start(f"Reading={FILE}")
    site.shows("Step", "a1 b2 d3 a4 b5 d6 a7")
    assert [row["origin"] for row in site.rig.set_aside] == ["today.jsonl[b]:3"]


def test_a_state_folder_from_one_subscription_keeps_its_position_and_machines_may_lack_the_file(site):
    site.append("a", 1, 2)
    site.start(f"Reading={FILE}", spread=False)
    site.shows("Step", "a1 a2")
    site.append("a", 3)
    site.start(f"Reading={FILE}")
    site.shows("Step", "a1 a2 a3")
    assert site.rig.server.health == "ok"
    site.append("d", 4)
    site.shows("Seen", "a1 a2 a3 d4")


def test_a_file_on_one_machine_or_a_shared_disk_is_followed_once_and_outlives_its_node(site):
    site.append("a")
    (site.folder / "b").symlink_to(site.folder / "a")
    site.of["d"] = "a"
    site.start(f"Reading={FILE}")
    site.append("a", 1, 2)
    site.shows("Step", "a1 a2")
    site.until(lambda server: all(m.is_chosen or m.twin_of for m in server.inputs[0].source._members))
    del site.of["a"], site.of["d"]
    site.append("a", 3)
    site.shows("Seen", "a1 a2 a3")


def test_a_lost_machine_s_own_file_is_waited_for_and_no_other_is_read_in_its_place(site):
    site.append("a", 1)
    site.append("b", 2)
    site.append("c", 3)
    site.start(f"Reading={FILE}")
    site.shows("Seen", "a1 b2")
    del site.of["a"]
    site.append("a", 4, 6)
    site.append("b", 5)
    site.shows("Seen", "a1 b2 b5")
    assert site.rig.server.health == "degraded"
    site.of["a"] = "a"
    site.shows("Step", "a1 b2 a4 b5")
    assert site.rig.set_aside == []


def test_the_only_subscription_goes_to_the_nearest_node_and_comes_back(site):
    site.append("a", 1)
    site.start(f"Reading={FILE}")
    site.shows("Seen", "a1")
    del site.of["a"]
    site.step()
    (site.folder / "b").symlink_to(site.folder / "a")
    site.append("a", 2)
    site.shows("Seen", "a1 a2")
    (site.folder / "b").unlink()
    site.of["a"] = "a"
    site.step()
    site.append("b", 3)
    site.shows("Seen", "a1 a2 b3")


def test_named_nodes_follow_their_own_urls(site):
    for machine in PRODUCERS:
        site.append(machine, 1)
    site.append("d", 2, name="other.jsonl")
    site.start(f"Reading@b={FILE}", "Reading@d=file:other.jsonl")
    site.shows("Seen", "b1 d2")


@pytest.mark.parametrize("options", ["", "?version=3.1.1"])
def test_each_broker_is_subscribed_once(site, broker, options):
    own, tunnelled = broker("a"), broker("b", "d")
    site.start(f"Reading={BROKER}{options}")
    site.until(lambda server: server.connected)
    own.publish("meters", events("a", 1, 3))
    tunnelled.publish("meters", events("b", 2, 4))
    site.shows("Step", "a1 b2 a3")
    site.rig.crash()
    own.publish("meters", events("a", 5))
    tunnelled.publish("meters", events("b", 6))
    site.start(f"Reading={BROKER}{options}")
    site.shows("Seen", "a1 a3 a5 b2 b4 b6")


def test_a_machine_without_a_broker_or_with_one_that_refuses_stops_nothing(site, broker, caplog):
    broker("b", settings=["allow_anonymous false"])
    only = broker("d")
    site.start(f"Reading={BROKER}")
    site.until(lambda server: server.health == "ok")
    only.publish("meters", events("d", 1, 2))
    site.shows("Step", "d1 d2")
    assert caplog.text.count("Not subscribed on b") == 1


def test_a_refusal_on_the_first_producer_ends_the_start(site, broker):
    broker("a", settings=["allow_anonymous false"])
    site.start(f"Reading={BROKER}")
    with pytest.raises(DataError, match="refused the login"):
        site.until(lambda server: False)


def test_a_lost_machine_whose_broker_never_spoke_is_not_waited_for(site, broker):
    busy, _ = broker("a"), broker("b")
    site.start(f"Reading={BROKER}")
    site.until(lambda server: server.connected)
    del site.of["b"]
    busy.publish("meters", events("a", 1, 2))
    site.shows("Step", "a1 a2")


def test_kafka_is_known_by_its_cluster(kafka):  # noqa: F811
    address = route("", kafka.url(kafka.new_topic())).address
    first, second = (sound(address, "", False, ".") for _ in range(2))
    assert second.is_source_of(first)
    assert not replace(second, identity=b"another\n").is_source_of(first)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("mqtt://127.0.0.2/t", True),
        ("mqtts://[::1]:8883/t", True),
        ("kafka://localhost:1,localhost:2/t", True),
        ("kafka://localhost:1,broker.test:2/t", False),
        ("mqtt://localhost.test/t", False),
        ("replay:x.csv", False),
    ],
)
def test_which_urls_mean_this_machine(url, expected):
    assert means_this_machine(route("", url).address) == expected


def test_one_url_for_one_node_twice_is_refused():
    wishes = partial(gather_wishes, known=["Reading"], origins=lambda stream: PRODUCERS)
    assert [wish.nodes for wish in wishes([route("Reading@a", FILE), route("reading@b", FILE)])] == [
        ["a", "b"]
    ]
    with pytest.raises(ProgramError, match="twice"):
        wishes([route("Reading@a", FILE)] * 2)
