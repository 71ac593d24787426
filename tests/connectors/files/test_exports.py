"""Small files in the layouts of real exports. Each folder has a query, its flags and the right answer."""

import csv
import io
import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from gridcep.cli import inspect, run
from gridcep.model.errors import Error

EXPORTS = Path(__file__).parent / "exports"
# Files that leave a question open: what is said about it, and the flags that the advice leads to.
ADVICE = {
    "central-european-text": ("--encoding cp1250", "--encoding cp1250"),
    "date-only-in-title": ("no date.*--date", "--date 2026-02-13"),
    "excel-serial-dates": ("spreadsheet.*--time-format excel", "--time-format excel"),
    "yyyymmddhh-as-epoch": ("--time-format %Y%m%d%H", "--time-format %Y%m%d%H"),
}
FOLDERS = sorted(folder.name for folder in EXPORTS.iterdir())


def invoke(module, arguments):
    """Its standard output, and all that it says beside that."""
    application = typer.Typer()
    application.command()(module.command)
    result = CliRunner().invoke(application, shlex.split(arguments))
    if not isinstance(result.exception, Error | None):
        raise result.exception
    return result.stdout, result.stderr + str(result.exception or "")


def by_value(text):
    rows = csv.reader(io.StringIO(text))
    return [[float(cell) if re.fullmatch(r"-?[\d.]+", cell) else cell for cell in row] for row in rows]


@pytest.mark.parametrize("name", FOLDERS)
def test_the_answer_is_right_or_the_advice_leads_to_it(name, monkeypatch):
    monkeypatch.chdir(EXPORTS / name)
    arguments = f"app.sql --format csv {Path('args').read_text()}"
    answer, said = invoke(run, arguments)
    if name in ADVICE:
        assert re.search(ADVICE[name][0], said)
        answer, said = invoke(run, f"{arguments} {ADVICE[name][1]}")
    assert by_value(answer) == by_value(Path("expected.csv").read_text(encoding="utf-8")), said


@pytest.mark.parametrize("name", FOLDERS)
def test_the_declaration_that_inspect_prints_reads_the_same_rows(name, monkeypatch, tmp_path):
    monkeypatch.chdir(EXPORTS / name)
    flags = ADVICE.get(name, ("", ""))[1]
    (path,) = Path().glob("in.*")
    shown, said = invoke(inspect, f"{path} {flags}")
    assert not said
    (tmp_path / "app.sql").write_text(shown.splitlines()[-1] + "SELECT * FROM events")
    read, rejected = re.search(r"(\d+) read, (\d+) set aside", shown).groups()
    _, said = invoke(run, f"{tmp_path}/app.sql --input {path} {flags}")
    assert f"{read} read, {rejected} rejected" in said
