"""A file of which no row can be read fails the run."""

import subprocess
import sys

import pytest

import gridcep

APP = """CREATE STREAM r (ts TIMESTAMP, v DOUBLE); CREATE TABLE t (v DOUBLE);
    SELECT r.v FROM r LEFT JOIN t ON t.v = r.v"""
GOOD = "ts,v\n2026-01-01T10:00:00,1\n"
BAD = "ts,v\n2026-01-01T10:00:00,one\n2026-01-01T10:01:00,two\n"
MESSAGE = 'Every row of this file was rejected, 2 in all. The first: v: "one" is not a DOUBLE'


@pytest.fixture
def folder(tmp_path):
    files = {"app.sql": APP, "good.csv": GOOD, "bad.csv": BAD, "empty.csv": "ts,v\n", "out.csv": "earlier"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def command(folder, name, *flags):
    inputs = ["app.sql", "--input", "r=bad.csv", "--table", "t=good.csv"]
    done = subprocess.run(
        [sys.executable, "-m", "gridcep", name, *inputs, *flags], cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert f"bad.csv:2: {MESSAGE}" in done.stderr


@pytest.mark.parametrize("words", ["run", "simulate --topology net.yaml"])
def test_the_earlier_output_stays_and_the_rejects_are_kept(folder, words):
    (folder / "net.yaml").write_text("nodes: [{name: a}]")
    command(folder, *words.split(), "--output", "out.csv", "--rejects", "rejects.jsonl")
    assert (folder / "out.csv").read_text() == "earlier"
    assert len((folder / "rejects.jsonl").read_text().splitlines()) == 2
    assert not list(folder.glob(".*"))


def test_why_says_so_too(folder):
    command(folder, "why", "--query", "result")


@pytest.mark.parametrize(
    ("stream", "table"), [(["good.csv", "bad.csv"], "good.csv"), (["good.csv"], "bad.csv")]
)
def test_one_file_of_several_is_enough(folder, stream, table):
    with pytest.raises(gridcep.Error, match=MESSAGE):
        gridcep.query(APP, r=[folder / name for name in stream], t=folder / table)


def test_a_file_without_rows_is_no_failure(folder):
    assert (
        gridcep.query(APP, r=[folder / "empty.csv", folder / "good.csv"], t=folder / "empty.csv").num_rows
        == 1
    )


def test_data_in_memory():
    with pytest.raises(gridcep.Error, match="Every row of r was rejected, 1 in all"):
        gridcep.query(APP, r=[{"ts": "soon", "v": 1}], t=[])
    with pytest.raises(gridcep.Error, match="Every row of t was rejected"):
        gridcep.Engine(APP, tables={"t": [{"v": "one"}]}, on_reject=lambda reject: None)
