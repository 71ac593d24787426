import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridcep.formats.frames import conform
from gridcep.formats.plain import PlainRows
from gridcep.runtime.live.rules import Rules

SQL = """CREATE STREAM S (ts TIMESTAMP, k TEXT, n BIGINT, x DOUBLE, b BOOLEAN) TIME ts;
SELECT * FROM S"""
SOURCE = Rules("app.sql", SQL).compile().source("S")
PLAIN = {"ts": "2026-03-29T02:30:00.5+01:00", "k": "a", "n": 1, "x": 2, "b": True}
TIMES = ["2026-03-29T02:30:00", "2026-03-01", "2026-03-01 10:00Z", "0001-01-01T00:00:00Z", "1.3.2026"]
VALUES = [*TIMES, None, True, "", "n/a", "7", 7, 7.5, 2**53 + 1, 2**63, -(2**63), 1e308, [1], {}]

rows = st.builds(
    lambda changes, left_out: {name: value for name, value in (PLAIN | changes).items() if name != left_out},
    st.dictionaries(st.sampled_from([*PLAIN, "K", "$time", "other"]), st.sampled_from(VALUES), max_size=1),
    st.sampled_from([*[None] * 20, *PLAIN]),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(rows, min_size=1, max_size=2), st.sampled_from(["UTC", "Europe/Berlin"]))
def test_the_short_cut_gives_what_conform_gives_or_nothing(rows, timezone):
    plain = PlainRows(SOURCE, timezone)
    for batch in (plain.conform(rows, 5), plain.read([json.dumps(row).encode() for row in rows], 5)):
        assert batch is None or batch.equals(conform(rows, SOURCE, timezone, pytest.fail, 5))


@pytest.mark.parametrize("time", [PLAIN["ts"], TIMES[0]])
def test_ordinary_messages_take_the_short_cut(time):
    batch = PlainRows(SOURCE, "UTC").conform([{**PLAIN, "ts": time, "k": None, "other": []}], 0)
    assert batch.num_rows == 1
    assert PlainRows(SOURCE, "UTC").read([json.dumps({**PLAIN, "ts": time}).encode()], 0).num_rows == 1


def test_the_scanner_gives_what_decoding_gives_or_nothing():
    chance, plain, scanned = random.Random(1), PlainRows(SOURCE, "UTC"), 0
    pieces = [*b'{}[]",:\\ \n\0-+.0123456789eEtrufalsn\xc3\xa9\xff']
    for _ in range(4_000):
        row = PLAIN | {chance.choice("knxb"): chance.choice([*VALUES, -0.0, 1e-7, "\xe9"])}
        pairs = chance.sample(list(row.items()), chance.choice([4, 5, 5]))
        text = bytearray(json.dumps(dict(pairs), ensure_ascii=False).encode())
        for _ in range(chance.randrange(3)):
            at = chance.randrange(len(text))
            text[at : at + chance.randrange(2)] = chance.choices(pieces, k=chance.randrange(2))
        payloads = [json.dumps(PLAIN).encode(), bytes(text)][:: chance.choice([1, -1])]
        if (batch := plain._scan(payloads, 5)) is not None:
            scanned += 1
            assert batch.equals(conform(list(map(json.loads, payloads)), SOURCE, "UTC", pytest.fail, 5))
    assert scanned > 400
