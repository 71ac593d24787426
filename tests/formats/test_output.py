import csv
import gzip
import io
import json
import os
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gridcep.connectors.files.output import RejectWriter, atomic_file
from gridcep.formats.writers import csv_lines, digest_of, format_of, json_lines, open_writer
from gridcep.model.errors import DataError, Place
from gridcep.model.events import Reject
from gridcep.model.types import TIMESTAMP


def written(format, batch, timezone="UTC"):
    stream = io.BytesIO()
    writer = open_writer(format, stream, batch.schema, timezone)
    writer.write(batch)
    writer.close()
    return stream.getvalue()


@pytest.mark.parametrize("zone", ["UTC", "Europe/Paris", "America/St_Johns", "Australia/Lord_Howe"])
def test_times_are_printed_as_python_prints_them(zone):
    rng = random.Random(1)
    micros = [rng.randrange(-(10**8), 4 * 10**9) * 10**6 + rng.choice([0, 250_000, 1]) for _ in range(500)]
    column = pa.array(micros, TIMESTAMP)
    expected = [
        moment.astimezone(ZoneInfo(zone)).isoformat().replace("250000", "250")
        for moment in column.to_pylist()
    ]
    assert [line.decode() for line in csv_lines(pa.record_batch({"t": column}), zone)] == expected


def test_json_is_valid_for_every_type():
    batch = pa.record_batch(
        {
            'a"b': ["skip", 'q"\\\n\0é', None],
            "v": [0.0, 230.0, float("inf")],
            "gap": [None, timedelta(seconds=-0.5), timedelta(minutes=2)],
            "row": [None, {"at": [datetime(2024, 1, 1, tzinfo=UTC), None]}, None],
            "$seq": [0, 1, 2],
        }
    ).slice(1)
    expected = [
        {'a"b': 'q"\\\n\0é', "v": 230.0, "gap": -0.5, "row": {"at": ["2024-01-01T00:00:00+00:00", None]}},
        {'a"b': None, "v": None, "gap": 120, "row": None},
    ]
    assert list(map(json.loads, json_lines(batch))) == expected
    assert list(map(json.loads, written("jsonl", batch).splitlines())) == expected
    assert pq.read_table(io.BytesIO(written("parquet", batch)))["v"].to_pylist() == [230.0, float("inf")]


@pytest.mark.parametrize("lines", [json_lines, csv_lines])
def test_a_row_is_written_alike_alone_and_among_many(lines):
    doubles = [0.0, -0.0, 230.0, 0.1, 1e15, -1e-7, 123456789012.0, float("nan"), float("-inf"), None] * 5
    micros = [0, 1, 1000, 100_000, -1, 1729990800_000000, 120_000_000, 2**61, -(2**55), None] * 5
    batch = pa.record_batch({"v": doubles, "t": pa.array(micros, TIMESTAMP)})
    alone = [line for row in range(50) for line in lines(batch.slice(row, 1), "Europe/Paris")]
    assert alone == lines(batch, "Europe/Paris")


def test_csv_text_is_never_a_formula_but_numbers_stay_numbers():
    texts = ["=1+1", " @x", "-2+3", "\tx", "-5", 'a,"b"\nc', "", None]
    batch = pa.record_batch({"=name": texts, "n": [-1.0] * len(texts)})
    header, *rows = csv.reader(io.StringIO(written("csv", batch).decode()))
    assert header == ["'=name", "n"]
    assert rows == [[text, "-1.0"] for text in ["'=1+1", "' @x", "'-2+3", "'\tx", "-5", 'a,"b"\nc', "", ""]]


def test_the_table_aligns_and_escapes():
    batch = pa.record_batch({"text": ["\x1b[2J", None], "n": [1, 100]})
    assert written("table", batch).decode().splitlines() == [
        "text       n",
        "-------  ---",
        "\\x1b[2J    1",
        "NULL     100",
    ]


def test_no_rows_still_have_a_header():
    empty = pa.record_batch({"a": [1], "b": ["x"]}).slice(0, 0)
    assert [written(format, empty) for format in ("csv", "table", "jsonl")] == [
        b"a,b\n",
        b"a  b\n-  -\n",
        b"",
    ]
    assert pq.read_table(io.BytesIO(written("parquet", empty))).column_names == ["a", "b"]


def test_format_of():
    assert list(map(format_of, ["a.CSV", "a.ndjson.gz", "a.parquet", "a"])) == [
        "csv",
        "jsonl",
        "parquet",
        None,
    ]


def test_a_failure_leaves_the_earlier_file_and_success_follows_a_link(tmp_path):
    target, link = tmp_path / "out.csv", tmp_path / "link.csv"
    target.write_bytes(b"old")
    target.chmod(0o600)
    link.symlink_to(target)
    with pytest.raises(KeyError), atomic_file(link) as stream:
        stream.write(b"half")
        raise KeyError
    assert (target.read_bytes(), len(list(tmp_path.iterdir()))) == (b"old", 2)
    with atomic_file(link) as stream:
        stream.write(b"new")
    assert (target.read_bytes(), link.is_symlink(), target.stat().st_mode & 0o777) == (b"new", True, 0o600)


def test_pipes_gzip_and_missing_folders(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("pipe", "out.gz"):
        with atomic_file(tmp_path / name) as stream:
            stream.write(b"rows")
    assert os.read(reader, 10) == gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"rows"
    os.close(reader)
    with pytest.raises(DataError, match="Cannot write"), atomic_file(tmp_path / "absent" / "out.csv"):
        pass


def test_rejects_keep_place_cause_and_text():
    as_json, as_csv = io.BytesIO(), io.BytesIO()
    for writer in (RejectWriter(as_json), RejectWriter(as_csv, "csv")):
        writer.write(Reject("e", Place("a.csv", 3), "bad", '=1,"x"'))
    assert list(json.loads(as_json.getvalue()).values()) == ["e", "a.csv", 3, "bad", '=1,"x"']
    assert list(csv.reader(io.StringIO(as_csv.getvalue().decode())))[1] == [
        "e",
        "a.csv",
        "3",
        "bad",
        '\'=1,"x"',
    ]


def test_parquet_keeps_an_array_of_nulls_beside_a_time():
    batch = pa.record_batch({"t": pa.array([0], TIMESTAMP), "a": pa.array([[None, None]])})
    table = pq.read_table(io.BytesIO(written("parquet", batch, "Europe/Paris")))
    assert (table["a"].to_pylist(), table["t"].type.tz) == ([[None, None]], "Europe/Paris")


def test_a_digest_depends_on_the_values_alone():
    batch = pa.record_batch({"t": ["x", "a", None, ""], "v": [0.0, 1.5, None, 2.0]})
    same = pa.RecordBatch.from_pylist(batch.to_pylist()[1:])
    others = [
        same.set_column(0, "t", pa.array(t)) for t in (["a", "", None], ["", None, "a"], ["b", None, ""])
    ]
    assert digest_of(batch.slice(1)) == digest_of(same)
    assert len({digest_of(each) for each in (same, *others)}) == 4
