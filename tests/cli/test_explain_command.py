import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

APP = """
CREATE STREAM Reading (ts TIMESTAMP, site TEXT, volts DOUBLE) TIME ts;
CREATE STREAM Complaint (ts TIMESTAMP, site TEXT) TIME ts;
CREATE STREAM "<Low>" AS SELECT * FROM Reading WHERE volts < 207 QOS latency <= 20 ms AND priority = 1;
CREATE CONTEXT AfterLow PARTITION BY site OPENED BY "<Low>" FOR 1 HOUR;
CREATE STREAM Explained AS SELECT * FROM Complaint DURING AfterLow;
CREATE STREAM Endless AS SELECT * FROM Explained
  MATCH_RECOGNIZE (PARTITION BY site MEASURES count(*) AS n PATTERN (A+ B) DEFINE B AS site = 'x');
"""


def explain(folder, sql, *flags):
    (folder / "app.sql").write_text(sql)
    command = [Path(sys.executable).with_name("gridcep"), "explain", "app.sql", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_strata_count_the_events_that_open_a_context(tmp_path):
    explanation = json.loads(explain(tmp_path, APP, "--json").stdout)
    assert explanation["strata"] == {"Reading": 0, "Complaint": 0, "<Low>": 1, "Explained": 2, "Endless": 3}
    streams = {stream["name"]: stream for stream in explanation["streams"]}
    assert streams["<Low>"]["qos"] == {"latency_ms": 20, "priority": 1}
    assert sorted(streams["Explained"]["reads"]) == ["<Low>", "Complaint"]
    assert [warning["stream"] for warning in explanation["warnings"]] == ["Endless"]


def test_the_report_names_bounds_and_the_picture_keeps_names_as_text(tmp_path):
    run = explain(tmp_path, APP, "--picture", "plan.svg")
    assert "state: the instances opened in the last 1 h" in run.stdout
    assert "QoS: latency <= 20 ms, priority = 1" in run.stdout
    assert run.stderr.startswith("app.sql:8:")
    assert "Add WITHIN" in run.stderr
    texts = {element.text for element in ElementTree.parse(tmp_path / "plan.svg").iter()}
    assert {"<Low>", "Stratum 3", "  unbounded state"} <= texts


def test_a_bare_select_needs_a_file_to_infer_its_input_from(tmp_path):
    sql = "SELECT volts FROM events WHERE volts < 207"
    refused = explain(tmp_path, sql)
    assert (refused.returncode, "--input events=PATH" in refused.stderr) == (2, True)
    (tmp_path / "events.csv").write_text("ts,volts\n2026-01-01T00:00:00Z,200\n")
    run = explain(tmp_path, sql, "--json", "--input", "events=events.csv")
    assert json.loads(run.stdout)["strata"] == {"events": 0, "result": 1}


def test_a_pattern_that_is_too_large_to_run_is_refused(tmp_path):
    run = explain(tmp_path, APP.replace("A+ B", "((A{1000}){1000}) B"))
    assert run.returncode == 2
    assert "more than 20,000 parts" in run.stderr
