import sys

import pytest

from gridcep.connectors.live.address import parse_address
from gridcep.connectors.live.schemes import open_sink
from gridcep.formats.decoding import decode
from gridcep.formats.messages import LARGEST_MESSAGE, Messages
from gridcep.model.errors import ProgramError


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("mqtt://ann:sesame@localhost:1883/a/+/#?ca=x", "mqtt://localhost:1883/a/+/#"),
        ("mqtt://ann:ses@me@[::1]/a%20b", "mqtt://[::1]/a b"),
        ("kafka://a:1,b:2/topic?password=sesame", "kafka://a:1,b:2/topic"),
        ("https://localhost/hooks/sesame?key=sesame#token_env=T", "https://localhost"),
        ("sqlite:///var/grid.db?table=t", "sqlite:/var/grid.db"),
        ("out/what?.jsonl", "out/what?.jsonl"),
    ],
)
def test_an_address_shows_no_secret(text, shown):
    assert str(parse_address(text)) == shown


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mqtt://ann:ses/ame@localhost/t", "has the form"),
        ("mqtt://localhost:99999/t", "port below"),
        ("mqqt://ann:sesame@localhost/t", 'Did you mean "mqtt"'),
        ("http://localhost/x#token=sesame", "token_env=VARIABLE"),
        ("http://localhost/x#token_env=sesame", "is not set"),
        ("http://localhost/x#fromat=json", 'Did you mean "format"'),
        ("python:no_such_module:x", "Cannot load"),
    ],
)
def test_a_bad_address_is_refused_without_its_secret(text, message):
    with pytest.raises(ProgramError, match=message) as refusal:
        open_sink(parse_address(text), "S")
    assert "ses" not in str(refusal.value)


def test_a_missing_extra_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    monkeypatch.delitem(sys.modules, "gridcep.connectors.live.kafka", raising=False)
    with pytest.raises(ProgramError, match=r"pip install .*\[kafka\]"):
        open_sink(parse_address("kafka://localhost/t"), "S")


def test_a_bad_message_spoils_no_other():
    bad = [b"{", b"", b"7", b'{"a":"\xff"}', b"[" * 100_000, b'{"a":1e999}', b" " * (LARGEST_MESSAGE + 1)]
    decoded = decode(Messages([b'{"a":1}', *bad, b'\xef\xbb\xbf[{"a":2},3,{"a":4}]']), None)
    assert decoded.rows == [{"a": 1}, {"a": 2}, {"a": 4}]
    assert decoded.owners == [0, 8, 8]
    assert [fault[0] for fault in decoded.faults] == [1, 2, 3, 4, 5, 6, 7, 8]


def test_a_cloud_event_lends_its_time_and_attributes_to_its_data():
    envelope = b'{"specversion":"1.0","id":"7","source":"m1","time":"2026-01-01T00:00:00Z","data":%b}'
    decoded = decode(Messages([envelope % b'{"v":1}', envelope % b'{"TS":5}', envelope % b'"text"']), "ts")
    assert decoded.rows[0].items() >= {"v": 1, "ts": "2026-01-01T00:00:00Z", "source": "m1"}.items()
    assert decoded.rows[1]["TS"] == 5 and "ts" not in decoded.rows[1]
    assert decoded.ids == {0: "m1 7", 1: "m1 7"}
    assert len(decoded.faults) == 1
