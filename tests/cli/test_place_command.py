import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.placement_problems import generate
from gridcep.placement.deployment import Deployment

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "meter_tamper"


def place(*arguments):
    command = [
        sys.executable,
        "-c",
        "from gridcep.cli.main import main; main()",
        "place",
        *map(str, arguments),
    ]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def problem(tmp_path):
    path = tmp_path / "problem.json"
    path.write_text(json.dumps(generate(3, 15, 7) | {"optimal_cost": 1}))
    return path


def test_a_problem_is_solved_saved_and_placed_again(problem, tmp_path):
    saved, picture = tmp_path / "saved.json", tmp_path / "placement.png"
    first = json.loads(place(problem, "--json", "--save", saved, "--picture", picture).stdout)
    assert (first["status"], first["bound"]) == ("optimal", first["cost"])
    assert list(first["placement"]) == [f"o{i}" for i in range(1, 8)]
    assert picture.read_bytes().startswith(b"\x89PNG")
    lost = first["placement"]["o1"]
    second = json.loads(place(problem, "--json", "--previous", saved, "--without", lost).stdout)
    assert lost not in second["placement"].values()
    assert "o1" in second["moved"]


@pytest.mark.parametrize(("method", "status"), [("auto", "infeasible"), ("greedy", "unknown")])
def test_no_solution_exits_with_3_and_still_prints_the_status(problem, method, status):
    description = json.loads(problem.read_text())
    description["operators"][0]["memory"] = 1000
    problem.write_text(json.dumps(description))
    done = place(problem, "--json", "--method", method)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (3, status)
    assert json.loads(done.stdout)["reason"] in done.stderr


def test_the_example_is_placed_on_measured_demands(tmp_path):
    saved = tmp_path / "saved.json"
    samples = [f"--input={name}={EXAMPLE / name}.csv" for name in ("CoverOpenAlert", "BadVoltage")]
    done = place(EXAMPLE / "app.sql", "--topology", EXAMPLE / "topology.yaml", "--save", saved, *samples)
    assert done.returncode == 0, done.stderr
    assert "Expected latency" in done.stdout
    assert 105 < Deployment.from_json(saved.read_text()).latency_ms["MeterSuspected"] < 2000


@pytest.mark.parametrize("arguments", [["app.sql"], ["absent.json"], ["p.json", "--time-limit", "nan"]])
def test_bad_usage_exits_with_2(arguments):
    done = place(*arguments)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
