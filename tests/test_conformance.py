"""Trino's tests of row pattern matching, through the public call."""

import json
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest

import gridcep

CASES_FILE = Path(__file__).resolve().parents[2] / "shared" / "data" / "conformance" / "trino.jsonl"
CASES = [json.loads(line) for line in CASES_FILE.read_text().splitlines()] if CASES_FILE.exists() else []


def table_of(case):
    names, rows = case["table"]["columns"], case["table"]["rows"]
    return pa.table({name: [row[at] for row in rows] for at, name in enumerate(names)})


def multiset(rows):
    def plain(value):
        return tuple(map(plain, value)) if isinstance(value, list | tuple) else value

    return Counter(map(plain, rows))


def test_every_case_is_tried(shared_data):
    assert len(CASES) == 123


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_gives_trinos_answer(case):
    if case.get("error"):
        with pytest.raises(gridcep.Error, match="SKIP"):
            gridcep.query(case["query"], t=table_of(case))
        return
    result = gridcep.query(case["query"], t=table_of(case))
    rows = zip(*(column.to_pylist() for column in result.columns), strict=True)
    assert multiset(rows) == multiset(case["expected"])
