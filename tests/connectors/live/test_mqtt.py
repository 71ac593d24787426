import json
import shutil
import subprocess

import pytest

from gridcep.connectors.live.address import parse_address
from gridcep.connectors.live.contract import Outage, Result
from gridcep.connectors.live.schemes import open_sink, open_source
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import DataError, ProgramError
from gridcep.plan.basic import Source
from tests.connectors.live.reading import Reading
from tests.services import wait_until


def subscribe(url, position=None):
    return Reading(
        open_source(parse_address(url), Source(name="S", columns=()), ReadOptions(), "reader"), position
    )


def crash(reading):
    reading.source._link.client.socket().close()


@pytest.mark.parametrize("options", ["", "?version=3.1.1"])
def test_durable_but_unacknowledged_messages_count_once_and_identical_ones_twice(mosquitto, options):
    first = subscribe(mosquitto.url("t" + options)).connect()
    mosquitto.publish("t", [{"n": 1}] * 3)
    assert first.take(3, acknowledge=False) == [{"n": 1}] * 3
    durable = dict(first.position)
    mosquitto.publish("t", [{"n": 1}] * 2)
    first.take(5, acknowledge=False)
    crash(first)
    mosquitto.publish("t", [{"n": 1}, {"n": 2}])

    second = subscribe(mosquitto.url("t" + options), durable)
    assert second.take(4) == [{"n": 1}] * 3 + [{"n": 2}]
    assert second.redelivered == 3


@pytest.mark.parametrize("qos", [0, 1])
def test_messages_with_and_without_properties_are_read_alike(mosquitto, qos):
    reading = subscribe(mosquitto.url("t/+")).connect()
    publish = ["mosquitto_pub", "-h", "127.0.0.1", "-p", str(mosquitto.port), "-V", "5", "-q", str(qos)]
    if shutil.which(publish[0]) is None:
        pytest.skip("missing service: mosquitto_pub")
    for n, properties in enumerate([[], ["-D", "publish", "user-property", "a", "b"], []]):
        subprocess.run(
            [*publish, "-t", "t/" + "x" * 300 * n, "-m", json.dumps({"n": n}), *properties], check=True
        )
        assert reading.take(n + 1)[-1] == {"n": n}


def test_a_burst_past_the_stock_queue_limit_arrives_whole(mosquitto):
    reading = subscribe(mosquitto.url("t")).connect()
    mosquitto.publish("t", [{"n": n} for n in range(2500)])
    assert reading.take(2500, acknowledge=False) == [{"n": n} for n in range(2500)]


def test_topic_levels_become_columns(mosquitto):
    reading = subscribe(mosquitto.url("grid/{feeder}/+/{meter}/#")).connect()
    mosquitto.publish("grid/f1/x/m 7/voltage/l1", [{}])
    reading.take(1)
    assert reading.messages[0].columns == [{"feeder": "f1", "meter": "m 7"}]


@pytest.mark.parametrize("options", ["", "?version=3.1.1"])
def test_a_retained_message_does_not_come_again_after_an_outage(mosquitto, options):
    mosquitto.publish("t", [{"n": 1}], retain=True)
    reading = subscribe(mosquitto.url("t" + options)).connect()
    reading.take(1)
    mosquitto.stop()
    reading.until(lambda: not reading.source.connected)
    assert reading.poll().caught_up == {"": False}
    mosquitto.start()
    reading.connect()
    mosquitto.publish("t", [{"n": 2}])
    assert reading.take(2) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("topic", ["", "a/#/b", "a/b+", "a/{x}y"])
def test_a_bad_topic_is_refused(mosquitto, topic):
    with pytest.raises(ProgramError, match="needs a topic"):
        subscribe(mosquitto.url(topic))


def test_tls_and_a_password(mosquitto, monkeypatch):
    if not (shutil.which("openssl") and shutil.which("mosquitto_passwd")):
        pytest.skip("missing service: openssl or mosquitto_passwd is not installed")
    folder = mosquitto.folder
    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    for command in (
        f"{certify} -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem",
        "mosquitto_passwd -b -c passwords ann sesame",
    ):
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    mosquitto.stop()
    files = {"cafile": "cert.pem", "certfile": "cert.pem", "keyfile": "key.pem", "password_file": "passwords"}
    mosquitto.configure("allow_anonymous false", *(f"{key} {folder / name}" for key, name in files.items()))
    mosquitto.start()
    untrusting = f"mqtts://ann@127.0.0.1:{mosquitto.port}/t?password_env=SECRET"
    url = f"{untrusting}&ca={folder}/cert.pem"

    monkeypatch.setenv("SECRET", "sesame")
    reading = subscribe(url).connect()
    open_sink(parse_address(url), "S").send([Result(f"id{n}", b'{"n":%d}' % n) for n in range(50)])
    assert reading.take(50) == [{"n": n, "_id": f"id{n}"} for n in range(50)]
    with pytest.raises(DataError, match="certificate is not trusted"):
        subscribe(untrusting).connect()

    monkeypatch.setenv("SECRET", "mistaken")
    with pytest.raises(DataError, match="refused the login") as refusal:
        subscribe(url).connect()
    assert "mistaken" not in str(refusal.value)
    with pytest.raises(Outage, match="refused the connection"):
        open_sink(parse_address(url), "S").send([Result("id", b"{}")])


def test_a_sink_fills_its_topic_from_the_result_but_data_cannot_add_levels(mosquitto):
    received = mosquitto.collect("alerts/#")
    sink = open_sink(parse_address(mosquitto.url("alerts/{Place}?format=cloudevents")), "Alert")
    sink.send([Result("1", b'{"place":"p1"}'), Result("2", b'{"place":"a/#\\u0000"}')])
    wait_until(lambda: len(received) == 2)
    assert [message.topic for message in received] == ["alerts/p1", "alerts/a___"]
    event = {"specversion": "1.0", "id": "1", "source": "gridcep", "type": "Alert", "data": {"place": "p1"}}
    assert json.loads(received[0].payload) == event
