"""Real services on loopback for tests and benchmarks: Mosquitto, the Kafka mock, and `gridcep serve`."""

import getpass
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest

GRIDCEP = [sys.executable, "-c", "from gridcep.cli.main import main; main()"]


def wait_until(condition, seconds=60, step=0.02):
    give_up_at = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < give_up_at, "waited in vain"
        time.sleep(step)
    return outcome


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def read_lines(path):
    """The whole JSON lines of a file that may be growing."""
    data = Path(path).read_bytes() if Path(path).exists() else b""
    return [json.loads(line) for line in data.split(b"\n")[:-1]]


def find_mosquitto():
    return shutil.which("mosquitto", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))


class Mosquitto:
    """Stock limits, unless `settings` says otherwise. It keeps its sessions over `stop` and `start`."""

    def __init__(self, folder, *settings):
        self.port = free_port()
        self.folder = Path(folder)
        self.process = None
        self._clients = []
        self._publisher = None
        self.configure(*settings)

    def configure(self, *settings):
        lines = [
            f"user {getpass.getuser()}",
            f"listener {self.port} 127.0.0.1",
            "allow_anonymous true",
            "persistence true",
            f"persistence_location {self.folder}/",
            *settings,
        ]
        (self.folder / "mosquitto.conf").write_text("\n".join(lines) + "\n")

    def url(self, topic):
        return f"mqtt://127.0.0.1:{self.port}/{topic}"

    def start(self):
        with (self.folder / "mosquitto.log").open("ab") as log:
            command = [find_mosquitto(), "-c", self.folder / "mosquitto.conf"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(self._listens)
        return self

    def stop(self):
        for client in self._clients:
            client.disconnect()
            client.loop_stop()
        self._clients, self._publisher = [], None
        if self.process is not None:
            self.process.terminate()
            self.process.wait()
            self.process = None

    def client(self, client_id=""):
        from paho.mqtt import client as paho

        client = paho.Client(paho.CallbackAPIVersion.VERSION2, client_id, clean_session=not client_id)
        client.max_inflight_messages = 0
        self._clients.append(client)
        return client

    def publisher(self):
        self._publisher = self._publisher or self._connect(self.client())
        return self._publisher

    def publish(self, topic, payloads, **options):
        """Returns once the broker has them all."""
        sent = [self.publisher().publish(topic, _as_bytes(each), qos=1, **options) for each in payloads]
        for message in sent:
            message.wait_for_publish(60)
            assert message.is_published()

    def collect(self, topic, client_id=""):
        """A list that fills with the messages of a topic. With a client id, also those sent meanwhile."""
        messages, subscribed = [], threading.Event()
        client = self.client(client_id)
        client.on_message = lambda _client, _data, message: messages.append(message)
        client.on_subscribe = lambda *_: subscribed.set()
        self._connect(client).subscribe(topic, qos=1)
        assert subscribed.wait(60)
        return messages

    def _connect(self, client):
        client.connect("127.0.0.1", self.port)
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.loop_start()
        return client

    def _listens(self):
        assert self.process.poll() is None, (self.folder / "mosquitto.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Kafka:
    """librdkafka's mock cluster, or the broker in GRIDCEP_TEST_KAFKA.

    A real broker must create topics on first use, with four partitions as the mock does.
    """

    PARTITIONS = 4

    def __init__(self, settings=None):
        import confluent_kafka

        real = os.environ.get("GRIDCEP_TEST_KAFKA")
        cluster = {"bootstrap.servers": real} if real else {"test.mock.num.brokers": 1}
        self.producer = confluent_kafka.Producer(
            {**cluster, "linger.ms": 1, "log_level": 0, **(settings or {})}
        )
        broker = next(iter(self.producer.list_topics(timeout=30).brokers.values()))
        self.address = real or f"{broker.host}:{broker.port}"

    def new_topic(self):
        topic = f"gridcep-test-{uuid.uuid4().hex[:8]}"
        wait_until(lambda: self.producer.list_topics(topic, 30).topics[topic].partitions)
        return topic

    def url(self, topic):
        return f"kafka://{self.address}/{topic}"

    def publish(self, topic, payloads, partition=0):
        """`partition` is a number, or a function of the payload."""
        for payload in payloads:
            chosen = partition(payload) if callable(partition) else partition
            self.producer.produce(topic, _as_bytes(payload), partition=chosen)
        assert self.producer.flush(60) == 0

    def read(self, topic, count):
        import confluent_kafka

        consumer = confluent_kafka.Consumer({"bootstrap.servers": self.address, "group.id": topic})
        start = confluent_kafka.OFFSET_BEGINNING
        consumer.assign([confluent_kafka.TopicPartition(topic, at, start) for at in range(self.PARTITIONS)])
        try:
            return consumer.consume(count, 60)
        finally:
            consumer.close()


class Serve:
    """A `gridcep serve` process, which can be killed and started again."""

    def __init__(self, folder, *arguments, env=None):
        self.folder = Path(folder)
        self.command = [*GRIDCEP, "serve", *map(str, arguments)]
        self.env = {**os.environ, **(env or {})}
        self.process = None

    @property
    def log(self):
        """The standard error of the latest start."""
        return self._log.read_text()

    @property
    def url(self):
        return re.search(r"ready at (\S+)", self.log)[1]

    def start(self, ready=True):
        self._log = self.folder / f"serve-{uuid.uuid4().hex[:8]}.log"
        with self._log.open("wb") as log, (self.folder / "stdout").open("ab") as output:
            self.process = subprocess.Popen(
                self.command, stdout=output, stderr=log, cwd=self.folder, env=self.env
            )
        if ready:
            self.wait_for("is ready")
        return self

    def wait_for(self, text):
        wait_until(lambda: text in self.log or self.process.poll() is not None, 120)
        assert text in self.log, self.log

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0, self.log

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()


def _as_bytes(payload):
    return payload if isinstance(payload, bytes) else json.dumps(payload).encode()


@pytest.fixture
def mosquitto(tmp_path_factory):
    pytest.importorskip("paho.mqtt", reason="missing service: paho-mqtt is not installed")
    if find_mosquitto() is None:
        pytest.skip("missing service: mosquitto is not installed")
    broker = Mosquitto(tmp_path_factory.mktemp("mosquitto"))
    try:
        yield broker.start()
    finally:
        broker.stop()


@pytest.fixture(scope="session")
def kafka():
    pytest.importorskip("confluent_kafka", reason="missing service: confluent-kafka is not installed")
    return Kafka()


@pytest.fixture
def serve(tmp_path):
    """Makes `Serve`s in the test's folder, and kills what is left of them."""
    made = []

    def make(*arguments, env=None):
        made.append(Serve(tmp_path, *arguments, env=env))
        return made[-1]

    yield make
    for server in made:
        server.kill()
