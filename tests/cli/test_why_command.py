import json
import subprocess
import sys
from urllib.request import Request, urlopen

from tests.services import free_port, serve  # noqa: F401

APP = """
CREATE TABLE Meters (meter TEXT, site TEXT) KEY meter;
CREATE STREAM R (ts TIMESTAMP, meter TEXT, v DOUBLE) TIME ts;
CREATE STREAM Low AS SELECT r.ts, r.meter, m.site FROM R r JOIN Meters m ON m.meter = r.meter WHERE v < 207;
"""


def why(folder, *arguments):
    command = [sys.executable, "-m", "gridcep", "why", "--query", "Low", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def prepare(folder):
    (folder / "app.sql").write_text(APP)
    (folder / "meters.csv").write_text("meter,site\nm1,north\n")


def test_files_show_a_missing_row_and_a_reject(tmp_path):
    prepare(tmp_path)
    (tmp_path / "r.csv").write_text("ts,meter,v\n2026-01-01T00:00:00Z,m2,200\n2026-01-01T00:00:01Z,m2,low\n")
    text = why(tmp_path, "app.sql", "--input", "R=r.csv", "--table", "Meters=meters.csv", "--key", "m2")
    assert "Meters had no row for meter = 'm2'" in text
    assert "rejected R, r.csv:3" in text


def test_a_server_replays_its_recent_input(tmp_path, serve):  # noqa: F811
    prepare(tmp_path)
    address = f"127.0.0.1:{free_port()}"
    serve(
        "app.sql", "--state", "state", "--http", address, "--table", f"Meters={tmp_path / 'meters.csv'}"
    ).start()
    for second, volts in ((10, 231), (20, 231), (0, 200)):
        body = json.dumps({"ts": f"2026-01-01T00:00:{second:02}Z", "meter": "m1", "v": volts}).encode()
        urlopen(
            Request(f"http://{address}/streams/R/events", body, {"Content-Type": "application/json"})
        ).close()
    answer = json.loads(why(tmp_path, "--http", address, "--key", "m1", "--json"))
    assert "v < 207 was false (v = 231)" in answer["summary"]
    assert [loss["kind"] for loss in answer["losses"]] == ["late"]
    assert answer["reach"]["complete"]
