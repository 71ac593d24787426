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


def why(folder, *arguments, status=0):
    command = [sys.executable, "-m", "gridcep", "why", "--query", "Low", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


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
    assert (answer["fired"], answer["losses"]) == (1, [])
    assert answer["reach"]["complete"]


def test_a_protected_server_that_keeps_no_input_asks_for_its_token_and_names_the_flag(tmp_path, serve):  # noqa: F811
    prepare(tmp_path)
    (tmp_path / "token").write_text("open-sesame-0123456789")
    address, token = f"127.0.0.1:{free_port()}", ("--token-file", str(tmp_path / "token"))
    table = ("--table", f"Meters={tmp_path / 'meters.csv'}")
    serve("app.sql", "--state", "state", "--http", address, "--why-memory", "0", *table, *token).start()
    assert "needs its token" in why(tmp_path, "--http", address, status=2)
    assert "--why-memory 32" in why(tmp_path, "--http", address, *token, status=2)
