import json
import threading

import pytest

from gridcep.connectors.live.address import parse_address
from gridcep.connectors.live.contract import Result
from gridcep.connectors.live.schemes import open_sink, open_source
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import ProgramError
from gridcep.plan.basic import Source
from tests.connectors.live.reading import Reading
from tests.services import free_port

ALL_CAUGHT_UP = dict.fromkeys("0123", True)


@pytest.fixture
def consume():
    opened = []

    def consume(url, position=None):
        opened.append(open_source(parse_address(url), Source(name="S", columns=()), ReadOptions(), "reader"))
        return Reading(opened[-1], position)

    yield consume
    for source in opened:
        source.close()


@pytest.mark.parametrize("options", ["", "?group=shared"])
def test_reading_resumes_at_the_stored_offsets(kafka, consume, options):
    topic = kafka.new_topic()
    kafka.publish(topic, [{"n": n} for n in range(6)], lambda event: event["n"] % 2)
    reading = consume(kafka.url(topic) + options, {0: 2, 1: 1})
    assert sorted(event["n"] for event in reading.take(3)) == [3, 4, 5]
    assert reading.position == {0: 3, 1: 3}
    reading.until(lambda: reading.last.caught_up == ALL_CAUGHT_UP)


def test_an_offset_that_the_broker_no_longer_has_is_reported(kafka, consume, caplog):
    topic = kafka.new_topic()
    kafka.publish(topic, [{"n": 1}])
    reading = consume(kafka.url(topic), {0: 100})
    assert reading.take(1) == [{"n": 1}]
    reading.until(lambda: "no longer has a stored offset" in caplog.text)
    assert caplog.text.count("no longer has") == 1


def test_a_broker_that_stalls_is_not_taken_for_a_quiet_one(kafka, consume, monkeypatch):
    reading = consume(kafka.url(kafka.new_topic())).connect()
    reading.until(lambda: reading.last.caught_up == ALL_CAUGHT_UP)
    answers, ends = threading.Event(), reading.source._ends
    monkeypatch.setattr(reading.source, "_ask_for_ends", lambda: answers.wait(60) and ends)
    reading.until(lambda: reading.last.age > 700_000)
    answers.set()
    reading.until(lambda: reading.last.age < 700_000)


def test_a_partition_with_unread_messages_is_not_caught_up(kafka, consume):
    from confluent_kafka import TopicPartition

    topic = kafka.new_topic()
    reading = consume(kafka.url(topic)).connect()
    reading.until(lambda: reading.last.caught_up == ALL_CAUGHT_UP)
    reading.source._consumer.pause([TopicPartition(topic, 1)])
    kafka.publish(topic, [{"n": 1}], 1)
    reading.until(lambda: reading.last.caught_up == {**ALL_CAUGHT_UP, "1": False})
    reading.source._consumer.resume([TopicPartition(topic, 1)])
    assert reading.take(1) == [{"n": 1}]
    assert reading.poll().caught_up == ALL_CAUGHT_UP


def test_start_latest_passes_over_what_was_there_and_keeps_that_position(kafka, consume):
    topic = kafka.new_topic()
    kafka.publish(topic, [{"n": 1}], 3)
    reading = consume(kafka.url(topic) + "?start=latest").connect()
    assert reading.position == {0: 0, 1: 0, 2: 0, 3: 1}
    kafka.publish(topic, [{"n": 2}], 3)
    assert reading.take(1) == [{"n": 2}]


def test_a_sink_gives_each_result_its_id_and_key(kafka):
    topic = kafka.new_topic()
    sink = open_sink(parse_address(kafka.url(topic) + "?key_column=meter"), "Alert")
    sink.send([Result(f"id{n}", b'{"meter":"m1","n":%d}' % n) for n in range(3)])
    records = kafka.read(topic, 3)
    assert [json.loads(record.value()) for record in records] == [
        {"meter": "m1", "n": n, "_id": f"id{n}"} for n in range(3)
    ]
    assert (records[0].key(), dict(records[0].headers())["id"]) == (b"m1", b"id0")


def test_sasl_and_tls_reach_the_client_settings(kafka, tmp_path):
    from gridcep.connectors.live.kafka import client_settings

    (tmp_path / "secret").write_text("sesame\n")
    (tmp_path / "client.properties").write_text("# comment=1\nclient.rack = north\n")
    options = f"password_file={tmp_path}/secret&mechanism=SCRAM-SHA-512&config={tmp_path}/client.properties"
    settings = client_settings(parse_address(f"kafkas://ann@127.0.0.1:{free_port()}/t?{options}"))
    expected = {
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": "ann",
        "sasl.password": "sesame",
        "client.rack": "north",
    }
    assert settings.items() >= expected.items()
    with pytest.raises(ProgramError, match="needs one topic"):
        client_settings(parse_address(kafka.url("")))
