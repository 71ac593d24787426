"""The compiled readers and writers against slow ones."""

import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa

from gridcep.formats import digits
from gridcep.formats.chunks import PLAIN_WHOLE
from gridcep.formats.delimited import BlockParser
from gridcep.formats.dialect import Dialect
from gridcep.formats.lines import block_of
from gridcep.formats.printing import plain_text
from gridcep.formats.profile import Profile
from gridcep.formats.values.arrays import WALL_TIME
from gridcep.formats.values.conversion import without_marks
from gridcep.model.state import batch_to_bytes
from gridcep.model.types import BIGINT, DOUBLE, TEXT, TIMESTAMP

TYPES = {"t": TEXT, "x": DOUBLE, "n": PLAIN_WHOLE, "local": WALL_TIME, "zoned": TIMESTAMP}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def moment(chance):
    return datetime(1, 1, 2) + timedelta(
        days=chance.randrange(3_652_000), microseconds=chance.randrange(10**11)
    )


def damaged(chance, text, letters):
    for _ in range(chance.choice([0, 0, 1, 2])):
        at = chance.randrange(len(text) + 1)
        text = text[:at] + chance.choice(["", *letters]) + text[at + chance.randrange(2) :]
    return text


def line(chance):
    precision = chance.choice(["minutes", "seconds", "milliseconds", "microseconds"])
    number = chance.uniform(-1, 1) * 10 ** chance.randrange(-8, 20)
    fields = [
        chance.choice(["m1", "", "null", " a ", "\xa0b", "\xe9", "a long text of many letters"]),
        chance.choice([repr(number), f"{number:.{chance.randrange(9)}f}", "", "-0"]),
        chance.choice([str(int(number)), "0", ""]),
        moment(chance).isoformat(chance.choice("T "), precision),
        moment(chance).isoformat("T", precision) + chance.choice(["Z", "+01:00", "-09:30"]),
        "skipped",
    ]
    return ",".join(f'"{field}"' if chance.random() < 0.1 else field for field in fields)


def test_the_scanner_reads_what_arrow_reads_or_nothing(rounds=800):
    chance, scanned = random.Random(2), 0
    parser = BlockParser(Dialect(",", (*TYPES, "rest")), "test")
    for _ in range(rounds):
        text = damaged(
            chance, chance.choice(["\n", "\r\n"]).join([line(chance), line(chance)]), '0139,"\n\r .e-+:Z'
        )
        block = block_of(text.encode() + b"\n", 1, None)
        if (ours := parser._scan(block, TYPES)) is not None:
            scanned += 1
            theirs = parser._parse(block.data, TYPES)
            assert ours == theirs | {"n": theirs["n"].cast(BIGINT)}, text
            assert ours.pop("n").cast(TEXT) == theirs.pop("n")
            assert batch_to_bytes(pa.record_batch(ours)) == batch_to_bytes(pa.record_batch(theirs))
    assert scanned > rounds // 4


def test_shapes_count_what_the_patterns_count():
    chance, counted = random.Random(3), 0
    values = [
        "0",
        "12",
        "-7",
        "0.123",
        "1.234",
        "1234.567",
        "M12",
        "ab_3",
        "on",
        "true",
        "n.a.",
        "None",
        "a b",
    ]
    for _ in range(600):
        text = pa.array([damaged(chance, chance.choice(values), "019.-_ aef") for _ in range(2)])
        quick, slow = Profile(), Profile()
        if quick._add_plain(text, np.arange(2)):
            counted += 1
            assert without_marks(text) == text
            slow._add_each(text, np.arange(2))
            assert quick.kinds == slow.kinds, text
    assert counted > 100


def test_times_are_written_as_python_writes_them():
    chance = random.Random(4)
    walls = [moment(chance) for _ in range(2_000)] + [datetime(y, 3, 1) for y in range(1, 9999, 3)]
    walls = [wall - timedelta(microseconds=chance.choice([0, 1, wall.microsecond])) for wall in walls]
    minutes = [chance.randrange(-900, 900) for _ in walls]
    micros = np.array([(wall.replace(tzinfo=UTC) - EPOCH) // timedelta(microseconds=1) for wall in walls])
    offsets, letters = digits.iso_times(micros, np.array(minutes) * 60_000_000)
    for at, (wall, ahead) in enumerate(zip(walls, minutes, strict=True)):
        expected = wall.replace(tzinfo=timezone(timedelta(minutes=ahead))).isoformat()
        expected = expected[:-6].removesuffix("000") + expected[-6:]
        assert letters[offsets[at] : offsets[at + 1]].tobytes().decode() == expected


def test_numbers_are_written_alike_beside_any_other():
    chance = random.Random(5)
    for _ in range(1_000):
        value = round(chance.uniform(-1, 1) * 10 ** chance.randrange(-5, 12), chance.randrange(7))
        alone, beside = (plain_text(pa.array([value, other]), "UTC")[0].as_py() for other in (None, 1 / 3))
        assert alone == beside
        assert float(alone) == value
