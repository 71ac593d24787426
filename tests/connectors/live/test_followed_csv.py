"""A followed file gives the events that `run` reads from it, however it grows."""

import sqlite3

import pytest

import gridcep
from gridcep.connectors.live.address import parse_address
from gridcep.connectors.live.schemes import open_source
from gridcep.formats.decoding import decode, texts
from gridcep.formats.frames import conform
from gridcep.formats.options import ReadOptions
from gridcep.model.events import visible
from gridcep.runtime.live.rules import Rules
from tests.connectors.live.reading import Reading

SQL = "CREATE STREAM S (ts TIMESTAMP, meter_id TEXT, v DOUBLE) TIME ts; SELECT * FROM S"
SOURCE = Rules("app.sql", SQL).compile().source("S")
ROWS = "".join(f"2026-01-01 00:00:{n:02}|m{n % 3}|{n}.5\n" for n in range(9))
FILES = {
    "bars": "ts|meter_id|v\n" + ROWS,
    "no header": ROWS,
    "title": "Logger 7\n\nts|Meter ID|v\r\n" + ROWS + "ts|Meter ID|v\n# a note\n" + ROWS[-27:],
    "german": "ts;meter_id;v\n" + "".join(f'13.01.2026 00:0{n};"M\xfc;{n}";1.00{n},5\n' for n in range(9)),
    "date and time": "date,time,meter_id,v\n13/01/2026,10:00,m1,1\n01/02/2026,10:00,NULL,?\n",
}


def follow(url):
    return Reading(open_source(parse_address(str(url)), SOURCE, ReadOptions(), "reader"))


def events(reading):
    decoded = [decode(messages, "ts") for messages in reading.messages]
    batches = [conform(each.rows, SOURCE, "UTC", pytest.fail) for each in decoded if each.rows]
    faults = [fault[1] for each in decoded for fault in each.faults]
    return [row for batch in batches for row in visible(batch).to_pylist()], faults


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("step", [7, 10_000])
@pytest.mark.parametrize("name", FILES)
def test_serve_reads_what_run_reads(tmp_path, name, step):
    path, data = tmp_path / "in.csv", FILES[name].encode("cp1252")
    reading = follow(path)
    for start in range(0, len(data), step):
        with path.open("ab") as file:
            file.write(data[start : start + step])
        reading.poll()
    expected = gridcep.query(SQL, S=path).to_pylist()
    assert len(expected) > 1
    assert events(reading) == (expected, [])


def test_a_stray_quote_spoils_only_its_line(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("ts|meter_id|v\n" + ROWS + '2026-01-02|"a|1\n2026-01-02|b"|2\n')
    reading = follow(path)
    reading.poll()
    rows, faults = events(reading)
    assert (len(rows), rows[-1]["meter_id"], faults) == (10, 'b"', ["a quote is not closed"])


def test_a_tables_rows_travel_as_columns_whatever_they_hold(tmp_path):
    database = sqlite3.connect(tmp_path / "grid.db", isolation_level=None)
    database.execute("CREATE TABLE t (TS, meter_id, v)")
    database.execute("INSERT INTO t VALUES ('2026-01-01', x'ff00', 1), (1767225600, 7, '2.5')")
    reading = follow(f"sqlite:{tmp_path}/grid.db?table=t")
    (messages,) = reading.poll().messages
    assert (messages.format, len(texts(messages))) == ("arrow", 2)
    assert [(row["meter_id"], row["v"]) for row in events(reading)[0]] == [("/wA=", 1), ("7", 2.5)]


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ("format=influx", "power,meter_id=m1 v=1.5 1767225600000000000"),
        ("format=csv&separator=:&columns=v,meter_id,ts", "1.5:m1:2026-01-01"),
    ],
)
def test_a_followed_file_may_state_its_format(tmp_path, options, line):
    (tmp_path / "in.log").write_text(f"{line}\n")
    reading = follow(f"file:{tmp_path}/in.log?{options}")
    reading.poll()
    (row,), faults = events(reading)
    assert (str(row["ts"]), row["meter_id"], row["v"], faults) == ("2026-01-01 00:00:00+00:00", "m1", 1.5, [])
