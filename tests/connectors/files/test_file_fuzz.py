"""Damaged files must give rows, rejects or a DataError, and the same ones for any size of block."""

import gzip
import json
import os
import random

import pytest

from gridcep.model.errors import DataError
from tests.connectors.files.reading import read

ROUNDS = int(os.environ.get("GRIDCEP_FUZZ_ROUNDS", "60"))
SCRAPS = [
    *(b'"', b'""', b",", b";", b"\t", b"\n", b"\r", b"\r\n", b" ", b"\0", b"\xff", b"\xe9", b"\xef\xbb\xbf"),
    *(
        b"{",
        b"}",
        b"[",
        b"]",
        b"\\",
        b"null",
        b"NaN",
        b"-",
        b".",
        b"0",
        b"e9",
        b"9" * 25,
        b"\\ud800",
        b"#",
        b"?",
    ),
]


def sound_file(rng):
    rows = [
        {"ts": f"2024-10-27 0{n // 30}:{n % 30:02}:00", "id": f"m{n % 3}", "n": n, "v": n + 0.25}
        for n in range(rng.choice([1, 4, 120]))
    ]
    form = rng.choice([",", ",", ";", "\t", "lines", "array"])
    if form in ("lines", "array"):
        rows = [{**row, "at": {"xs": [row["n"]]}} for row in rows]
        return (
            "\n".join(map(json.dumps, rows))
            if form == "lines"
            else json.dumps(rows, indent=rng.choice([None, 1]))
        )
    quote = rng.choice(["", '"'])
    cells = [rows[0], *(row.values() for row in rows)]
    return "".join(form.join(f"{quote}{cell}{quote}" for cell in line) + "\n" for line in cells)


def damaged(content, rng):
    data = bytearray(content.encode())
    for _ in range(rng.choice([1, 2, 5, 20])):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 0, 1, 9])] = rng.choice([*SCRAPS, b""])
    return gzip.compress(data) if rng.random() < 0.05 else bytes(data)


def outcome(path, time):
    try:
        result = read(path, time, timezone="UTC")
    except DataError:
        return None
    return result.types, result.rows, sorted((each.place.line, each.cause) for each in result.rejects)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_damage_is_survived_alike_in_any_block_size(save, small_blocks, seed):
    rng = random.Random(seed)
    path, time = save(damaged(sound_file(rng), rng)), rng.choice(["ts", None])
    whole = outcome(path, time)
    small_blocks(rng.choice([300, 1000]))
    assert outcome(path, time) == whole


@pytest.mark.parametrize("seed", range(ROUNDS // 3))
def test_noise_is_survived(save, seed):
    rng = random.Random(seed)
    noise = b"".join(rng.choices([*SCRAPS, b"ts", b"12", b"1/2/2024"], k=rng.choice([1, 5, 300])))
    result = outcome(save(noise), None)
    assert result is None or len(result[1]) + len(result[2]) <= len(noise.splitlines()) + 1
