"""Every example runs through the command line, and gives the output that lies beside it.

An example is a folder with app.sql, NAME.csv for each stream and table, expected/STREAM.csv for each
stream to check, and perhaps flags.txt with more flags for `gridcep run`.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gridcep.sql.compile import parse

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
GRIDCEP = Path(sys.executable).with_name("gridcep")


def lines(path):
    header, *rows = path.read_text().splitlines()
    return header, sorted(rows)


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*/app.sql")), ids=lambda app: app.parent.name)
def test_an_example_gives_its_expected_output(example, tmp_path):
    folder = example.parent
    expected = sorted(folder.glob("expected/*.csv"))
    assert expected, "an example needs expected/STREAM.csv"
    arguments = [GRIDCEP, "run", "app.sql", "--strict"]
    for need in parse(example.read_text()).inputs():
        if (folder / f"{need.name}.csv").exists():
            arguments += ["--table" if need.is_table else "--input", f"{need.name}={need.name}.csv"]
    for path in expected:
        arguments += ["--output", f"{path.stem}={tmp_path / path.name}"]
    if (folder / "flags.txt").exists():
        arguments += shlex.split((folder / "flags.txt").read_text())

    run = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    for path in expected:
        assert lines(tmp_path / path.name) == lines(path), path.stem
