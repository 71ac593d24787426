import json
import subprocess
import sys

import pytest

APP = """
CREATE STREAM Reading (ts TIMESTAMP, meter TEXT, voltage DOUBLE) TIME ts;
CREATE STREAM "Low<b>" AS SELECT meter, voltage FROM Reading WHERE voltage < 230 QOS latency <= 100 ms;
CREATE STREAM Page AS SELECT query, measured FROM Violations;
"""
NETWORK = """
nodes: {meter: {memory: 50}, control: {memory: 5000}}
links: [{a: meter, b: control, latency: 20 ms, jitter: 4 ms, bandwidth: 64 kbit/s}]
producers: {Reading: meter}
consumers: {"Low<b>": control, Page: control}
generate: {for: 10 s, streams: {Reading: {rate: 20/s}}}
"""


@pytest.fixture
def simulate(tmp_path):
    def simulate(faults="", *flags):
        (tmp_path / "app.sql").write_text(APP)
        (tmp_path / "net.yaml").write_text(NETWORK + faults)
        command = [sys.executable, "-m", "gridcep", "simulate", "app.sql", "--topology", "net.yaml"]
        done = subprocess.run(
            [*command, "--report", "r.json", *flags], cwd=tmp_path, capture_output=True, text=True
        )
        assert "Traceback" not in done.stderr
        done.report = json.loads((tmp_path / "r.json").read_text()) if done.returncode == 0 else None
        return done

    return simulate


def test_latency_follows_the_link_and_the_seed_fixes_the_report(simulate, tmp_path):
    report = simulate().report
    latency = report["streams"]["Low<b>"]["latency_ms"]
    assert 20 < latency["p50"] <= latency["p99"] <= latency["max"] < 50
    assert (report["shed"], report["violations"]) == (0, [])
    assert 0 < report["nodes"]["meter"]["peak_memory"] <= report["nodes"]["meter"]["memory"]
    page = (tmp_path / "r.html").read_text()
    assert "Low&lt;b&gt;" in page
    assert "Low<b>" not in page
    assert simulate().report == report
    assert simulate("", "--seed", "1").report != report


@pytest.mark.parametrize(
    ("fault", "least_ms"),
    [
        ("{cut: [meter, control], at: 2 s, for: 3 s}", 2000),
        ("{slow: [control, meter], at: 2 s, for: 3 s, factor: 10}", 200),
        ("{burst: Reading, at: 2 s, for: 1 s, factor: 100}", 1000),
    ],
)
def test_a_fault_breaks_the_bound_and_rules_see_it(simulate, fault, least_ms):
    done = simulate(f"faults: [{fault}]")
    assert done.report["streams"]["Low<b>"]["latency_ms"]["max"] > least_ms
    assert done.report["shed"] == 0
    assert done.report["nodes"]["meter"]["peak_memory"] <= 50
    assert "✗ broken" in done.stderr
    assert len(done.stdout.splitlines()) - 1 == len(done.report["violations"]) > 0


def test_a_fault_on_an_unknown_node_points_into_the_file(simulate):
    done = simulate("faults: [{cut: [meter, contrl], for: 1 s}]")
    assert done.returncode == 2
    assert done.stderr.startswith('net.yaml:7:24: There is no node "contrl". Did you mean "control"?')


def gridcep(folder, command, **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "gridcep", *command.split()], cwd=folder, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    return done


PAIR_OF_NODES = "nodes: {c: {}, m: {memory: 8}}\nlinks: [{a: c, b: m, latency: 40}]\nproducers: {events: m}\n"
CSV = "ts,v\n2026-01-01T00:00:01Z,1\n2026-01-01T00:00:02Z,2\n"
SIMULATE = "simulate app.sql --topology net.yaml --report r.json --format csv"


@pytest.mark.parametrize(
    ("select", "rows", "latency_ms"),
    [("SELECT v FROM events WHERE v > 1", "2", 40.05), ("SELECT v FROM events ORDER BY -v", "2 1", 0)],
)
def test_a_bare_select_is_timed_by_its_first_timestamp(tmp_path, select, rows, latency_ms):
    done = gridcep(tmp_path, SIMULATE + " -i events=e.csv", app_sql=select, net_yaml=PAIR_OF_NODES, e_csv=CSV)
    assert done.stdout.split() == ["v", *rows.split()]
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["streams"]["result"]["latency_ms"]["max"] == latency_ms


def test_demands_come_from_the_input_unless_a_saved_placement_is_given(tmp_path):
    app = """CREATE STREAM events (ts TIMESTAMP, v BIGINT) TIME ts;
             SELECT a.v FROM SEQUENCE (events a, events b) WITHIN 1 MINUTE"""
    # The guess of 100 events of state does not fit on the meter, but what the input needs does.
    files = {"app_sql": app, "net_yaml": PAIR_OF_NODES.replace("8", "60"), "e_csv": CSV}
    gridcep(tmp_path, "place app.sql --topology net.yaml --save p.json", **files)
    for flags, node in (("", "m"), (" --placement p.json", "c")):
        assert gridcep(tmp_path, SIMULATE + " -i events=e.csv" + flags).stdout.split() == ["v", "1"]
        assert json.loads((tmp_path / "r.json").read_text())["units"]["result.situation"]["node"] == node
    other = PAIR_OF_NODES.replace("c:", "d:").replace("a: c", "a: d")
    done = gridcep(tmp_path, SIMULATE + " -i events=e.csv --placement p.json", net_yaml=other)
    assert (done.returncode, 'The topology has no node "c"' in done.stderr) == (2, True)


def test_a_short_storm_in_a_long_quiet_time_is_generated_at_once(tmp_path):
    app = "CREATE STREAM events (ts TIMESTAMP, v BIGINT) TIME ts; SELECT v FROM events"
    traffic = "generate: {for: 100 d, streams: {events: [{rate: 1/d}, {rate: 100000/s, for: 1 ms}]}}"
    assert (
        150
        < len(gridcep(tmp_path, SIMULATE, app_sql=app, net_yaml=PAIR_OF_NODES + traffic).stdout.split())
        < 250
    )


@pytest.mark.parametrize(
    "command",
    [
        "simulate app.sql --topology net.json -i e.csv --report net.json",
        "simulate app.sql --topology net.json -i e.csv --report net.html",
        "simulate app.sql --topology net.json -i e.csv --placement p.json --report p.json",
        "place app.sql --topology net.json -i e.csv --save net.json",
        "place app.sql --topology net.json -i e.csv --save e.csv",
        "place p.json --save p.json",
    ],
)
def test_a_file_that_is_read_is_not_written_over(tmp_path, command):
    files = {"app_sql": "SELECT v FROM events", "net_json": '{"nodes": ["c"]}', "e_csv": CSV, "p_json": "{}"}
    done = gridcep(tmp_path, command, **files)
    assert (done.returncode, "cannot also write it" in done.stderr) == (2, True)
    assert {name: (tmp_path / name.replace("_", ".")).read_text() for name in files} == files
