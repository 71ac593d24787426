import json
import subprocess
import sys

import pytest

FUNCTION = ("--function", "pu=grid:per_unit:DOUBLE")
EVENTS = '{"ts": "2026-01-01T10:00:00Z", "v": 115}\n{"ts": "2026-01-01T10:01:00Z", "v": 230}\n'


@pytest.fixture
def gridcep(tmp_path):
    (tmp_path / "grid.py").write_text(
        "def per_unit(volts):\n    return volts.to_numpy() / 230\n\nNOMINAL = 230\n"
    )
    (tmp_path / "app.sql").write_text(
        "CREATE STREAM e (ts TIMESTAMP, v DOUBLE);\nSELECT pu(v) AS pu FROM e WHERE v < :limit"
    )
    (tmp_path / "e.jsonl").write_text(EVENTS)

    def run(command, *flags):
        words = [sys.executable, "-P", "-m", "gridcep", command, "app.sql", *flags]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done

    return run


def test_run_takes_both(gridcep):
    assert gridcep("run", "-i", "e.jsonl", *FUNCTION, "--param", "limit=200").stdout == "pu\n0.5\n"


def test_serve_takes_both(gridcep, tmp_path):
    flags = ["--state", "state", "--input", "e=e.jsonl", *FUNCTION, "--param", "limit=200"]
    words = [sys.executable, "-P", "-m", "gridcep", "serve", "app.sql", *flags]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert json.loads(server.stdout.readline())["pu"] == 0.5
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("pu=grid:NOMINAL:DOUBLE", "is no function"),
        ("pu=absent:f:DOUBLE", "Cannot load absent:f"),
        ("pu", "takes NAME="),
    ],
)
def test_a_function_that_cannot_be_had_is_refused_at_the_start(gridcep, flag, said):
    done = gridcep("run", "-i", "e.jsonl", "--function", flag)
    assert done.returncode == 2 and said in done.stderr
