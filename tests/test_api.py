import io
import re
import runpy
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gridcep
from tests.events import at

ROWS = [{"ts": at(2), "k": "a", "v": 2}, {"ts": at(1), "k": "a", "v": 1}, {"ts": at(61), "k": "b", "v": 4}]
SUMS = """SELECT k, window_start, sum(v) AS total
FROM TABLE(TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY k, window_start, window_end"""
DECLARED = "CREATE STREAM e (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts LATENESS 2 SECONDS;"
EXPECTED = [{"k": "a", "window_start": at(0), "total": 3}, {"k": "b", "window_start": at(60), "total": 4}]


def collecting(engine, stream="result"):
    rows = []
    engine.subscribe(stream, lambda table: rows.extend(table.to_pylist()))
    return rows


def test_the_public_names():
    assert gridcep.__all__ == ["Engine", "Error", "query"]


@pytest.mark.parametrize("make", [list, iter, pa.Table.from_pylist, pd.DataFrame, pl.DataFrame])
def test_query_takes_any_frame_in_any_order(make):
    assert gridcep.query(SUMS, e=make(ROWS)).to_pylist() == EXPECTED


def test_query_takes_paths_and_shows_times_in_the_zone(tmp_path):
    (tmp_path / "app.sql").write_text(SUMS)
    pd.DataFrame(ROWS).to_csv(tmp_path / "e.csv", index=False)
    table = gridcep.query(tmp_path / "app.sql", e=tmp_path / "e.csv", timezone="Asia/Tokyo")
    assert table.to_pylist() == EXPECTED
    assert table.schema.field("window_start").type.tz == "Asia/Tokyo"


def test_query_warns_of_malformed_rows_or_stops_at_them():
    rows = [*ROWS, {"ts": at(3), "k": "a", "v": "many"}]
    with pytest.warns(UserWarning, match="1 of 4 rows were set aside"):
        assert gridcep.query(DECLARED + SUMS, e=rows).to_pylist() == EXPECTED
    with pytest.raises(gridcep.Error, match="many"):
        gridcep.query(DECLARED + SUMS, e=rows, strict=True)


def test_an_error_has_its_place_as_fields():
    with pytest.raises(gridcep.Error) as raised:
        gridcep.query("SELECT k,\n  w FROM e", e=ROWS)
    assert (raised.value.line, raised.value.column) == (2, 3)


def test_engine_accounts_for_every_event():
    set_aside = []
    engine = gridcep.Engine(DECLARED + SUMS, on_reject=set_aside.append)
    rows = collecting(engine)
    for row in [*ROWS, {"k": "a"}]:
        engine.push("e", row)
    assert rows == []
    engine.advance(at(60))
    assert rows == EXPECTED[:1]
    engine.push("e", {"ts": at(5), "k": "a", "v": 9})
    engine.finish()
    assert rows == EXPECTED
    assert engine.status()["sources"]["e"] == {"read": 5, "accepted": 3, "rejected": 1, "late": 1}
    assert [reject["cause"].startswith("late") for reject in set_aside] == [False, True]


def test_a_snapshot_serves_edited_rules_and_gives_new_ones_the_tables():
    table = "CREATE TABLE names (k TEXT, name TEXT) KEY k;"
    first = f"""{DECLARED} {table} CREATE STREAM Sums AS {SUMS};
                CREATE STREAM Old AS SELECT v, name FROM e JOIN names ON e.k = names.k;"""
    engine = gridcep.Engine(first, tables={"names": [{"k": "b", "name": "Bea"}]})
    engine.push("e", ROWS[:2])
    added = "CREATE STREAM New AS SELECT name FROM e JOIN names ON e.k = names.k WHERE v > 0;"
    engine = gridcep.Engine(first + added, snapshot=engine.snapshot())
    sums, old, new = (collecting(engine, name) for name in ("Sums", "Old", "New"))
    engine.push("e", ROWS[2])
    engine.finish()
    assert (sums, old, new) == (EXPECTED, [{"v": 4, "name": "Bea"}], [{"name": "Bea"}])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved[:-3], "damaged"),
        (lambda saved: b"something else", "not a gridcep engine snapshot"),
        (lambda saved: saved.replace(b"snapshot 2", b"snapshot 99", 1), "from a later gridcep"),
    ],
)
def test_a_bad_snapshot_is_refused(spoil, message):
    saved = gridcep.Engine(DECLARED + SUMS).snapshot()
    with pytest.raises(gridcep.Error, match=message):
        gridcep.Engine(DECLARED + SUMS, snapshot=spoil(saved))


def test_a_failing_callback_leaves_the_engine_usable():
    engine = gridcep.Engine(DECLARED + "SELECT v FROM e")
    seen = []
    engine.subscribe("result", lambda table: seen.append(4 // table["v"][0].as_py()))
    with pytest.raises(ZeroDivisionError):
        engine.push("e", {"ts": at(1), "v": 0})
    engine.push("e", {"ts": at(2), "v": 2})
    assert seen == [2]


@pytest.mark.parametrize(
    "example",
    re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/python.md").read_text(), re.S),
)
def test_the_manuals_examples_hold(example, tmp_path):
    assert "assert " in example
    (tmp_path / "example.py").write_text(example)
    runpy.run_path(str(tmp_path / "example.py"))


def test_a_union_and_mixed_priorities_come_out_in_order_of_time():
    sql = """CREATE STREAM e (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts PRIORITY 9 - v;
             SELECT v FROM e WHERE v > 1 UNION ALL SELECT -v FROM e"""
    assert gridcep.query(sql, e=ROWS)["v"].to_pylist() == [-1, 2, -2, 4, -4]


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [({"timezone": None}, "by its name"), ({"epoch_unit": "ms"}, "options="), ({"e": io.StringIO()}, "path")],
)
def test_a_mistaken_argument_gets_advice(keywords, advice):
    with pytest.raises(gridcep.Error, match=advice):
        gridcep.query("SELECT * FROM e", **{"e": [{"v": 1}], **keywords})


@pytest.mark.parametrize("options", [{"separator": 5}, {"encoding": 5}, {"columns": 5}, {"columns": [1]}])
def test_an_option_of_the_wrong_type_is_an_error_of_ours(options):
    with pytest.raises(gridcep.Error, match=next(iter(options))):
        gridcep.query("SELECT * FROM e", e=ROWS, options=options)


def test_a_requirement_that_is_not_text_is_an_error_of_ours():
    with pytest.raises(gridcep.Error, match="latency <= 50 ms"):
        gridcep.Engine(DECLARED + SUMS, qos={"result": 50})


def test_an_array_of_nulls_survives_a_time_zone():
    table = gridcep.query("SELECT max(ts) AS t, array_agg(NULL) AS a FROM e", e=ROWS, timezone="Europe/Paris")
    assert table.to_pylist() == [{"t": at(61), "a": [None] * 3}]
    assert table["t"].type.tz == "Europe/Paris"


def test_a_date_literal_reaches_the_last_day():
    rows = gridcep.query(
        "SELECT date(ts) < DATE '9999-12-31' AS valid FROM m", m=[{"ts": "2026-01-01 10:00"}]
    )
    assert rows.to_pylist() == [{"valid": True}]
