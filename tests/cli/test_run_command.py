import json
import subprocess
import sys

import pytest

TAMPER = """SELECT * FROM events MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts
  MEASURES A.ts AS opened, B.ts AS seen
  PATTERN (A X*? B) WITHIN INTERVAL '2' MINUTE
  DEFINE A AS kind = 'cover_open', B AS kind = 'bad_voltage');
"""
HEADER = "ts,meter,kind\n"
OPENED = "2026-01-01T10:00:00,m1,cover_open\n"
BAD = "2026-01-01T10:01:00,m1,bad_voltage\n"
MATCH = "meter,opened,seen\nm1,2026-01-01T10:00:00+00:00,2026-01-01T10:01:00+00:00\n"


@pytest.fixture
def run(tmp_path):
    def run(*flags, sql=TAMPER, events=HEADER + OPENED + BAD, stdin=None, source="events=events.csv"):
        (tmp_path / "app.sql").write_text(sql)
        (tmp_path / "events.csv").write_text(events)
        command = [sys.executable, "-m", "gridcep", "run", "app.sql", "--input", source, *flags]
        done = subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done

    return run


def test_results_go_to_standard_output_and_counts_to_standard_error(run):
    done = run()
    assert (done.returncode, done.stdout) == (0, MATCH)
    assert done.stderr.startswith("2 read, 0 rejected, 1 matched")


def test_unsorted_standard_input_gives_the_sorted_answer_in_the_time_zone(run):
    done = run(
        "--format", "jsonl", "--timezone", "Europe/Paris", source="events=-", stdin=HEADER + BAD + OPENED
    )
    assert json.loads(done.stdout)["seen"] == "2026-01-01T10:01:00+01:00"


def test_a_malformed_row_is_set_aside_counted_and_kept(run, tmp_path):
    done = run("--rejects", "rejects.jsonl", events=HEADER + OPENED + "one,field,too,many\n" + BAD)
    assert done.stdout == MATCH
    assert "events.csv:3" in done.stderr
    assert "3 read, 1 rejected" in done.stderr
    assert json.loads((tmp_path / "rejects.jsonl").read_text())["text"] == "one,field,too,many"


def test_a_failed_run_leaves_the_earlier_output_intact(run, tmp_path):
    assert run("--output", "result=out.csv").stdout == ""
    done = run("--strict", "--output", "result=out.csv", events=HEADER + OPENED + "one,field,too,many\n")
    assert done.returncode == 1
    assert done.stderr.startswith("events.csv:3")
    assert (tmp_path / "out.csv").read_text() == MATCH
    assert sorted(path.name for path in tmp_path.iterdir()) == ["app.sql", "events.csv", "out.csv"]


def test_a_run_without_matches_says_how_far_events_got(run):
    done = run(events=HEADER + OPENED)
    assert done.returncode == 0
    assert "Nothing matched" in done.stderr
    assert "match (A X*? B)" in done.stderr


def test_a_deadline_after_the_last_event_fires_only_with_until(run):
    sql = "SELECT meter FROM SILENCE OF events PARTITION BY meter FOR 5 MINUTES"
    assert run(sql=sql).stdout == "meter\n"
    assert run("--until", "2026-01-01T10:06:00", sql=sql).stdout == "meter\nm1\n"


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        (
            (),
            {"sql": "SELECT metre FROM events"},
            'app.sql:1:8: events has no column "metre". Did you mean "meter"?',
        ),
        ((), {"source": "event=events.csv"}, 'There is no stream "events". Did you mean "event"?'),
        (("--input", "other=events.csv"), {}, 'no input "other"'),
        (("--select", "Nope"), {}, 'no query "Nope"'),
        (("--timezone", "Europe/Pariss"), {}, 'Did you mean "Europe/Paris"?'),
        (("--until", "soon"), {}, "is not a time"),
        (("--output", "a.csv", "--rejects", "a.csv"), {}, "would both be written"),
    ],
)
def test_bad_usage_exits_with_2(run, flags, changes, message):
    done = run(*flags, **changes)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    "flags", [("--output", "./events.csv"), ("--rejects", "events.csv"), ("-o", "app.sql")]
)
def test_a_file_that_the_run_reads_is_not_written_over(run, tmp_path, flags):
    done = run(*flags)
    assert done.returncode == 2
    assert "cannot also write it" in done.stderr
    assert (tmp_path / "events.csv").read_text() == HEADER + OPENED + BAD


def test_csv_is_not_passed_off_as_a_spreadsheet(run, tmp_path):
    assert run("--output", "matches.xlsx").returncode == 2
    assert not (tmp_path / "matches.xlsx").exists()


def test_a_path_without_a_name_may_hold_an_equals_sign(run, tmp_path):
    (tmp_path / "lake" / "year=2026").mkdir(parents=True)
    (tmp_path / "lake" / "year=2026" / "part.csv").write_text(HEADER + OPENED + BAD)
    assert run(source="lake/year=2026/part.csv").stdout == MATCH


def test_a_failed_run_leaves_no_parquet_file_and_says_only_why(run, tmp_path):
    done = run("--strict", "--output", "out.parquet", events=HEADER + OPENED + "one,field,too,many\n")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert not (tmp_path / "out.parquet").exists()
