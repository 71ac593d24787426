"""Contexts, tables, alarms and throttles as users write them."""

from datetime import UTC, datetime, timedelta

import pytest

import gridcep
from gridcep.formats.frames import conform
from gridcep.model.time import to_micros
from gridcep.runtime.embedded import Runtime
from gridcep.sql.compile import compile_plan, parse

EPOCH = datetime(2026, 1, 1, tzinfo=UTC)


def at(seconds):
    return EPOCH + timedelta(seconds=seconds)


def events(columns, *rows):
    """Each row starts with its time in seconds."""
    return [{"ts": at(time), **dict(zip(columns.split(), values, strict=True))} for time, *values in rows]


def plain(value):
    if isinstance(value, datetime):
        value -= EPOCH
    return value.total_seconds() if isinstance(value, timedelta) else value


def answer(sql, **inputs):
    return [tuple(map(plain, row.values())) for row in gridcep.query(sql, **inputs).to_pylist()]


def test_hysteresis():
    readings = [(0, "L1", 85), (0.02, "L2", 70), (0.04, "L1", 95), (0.06, "L2", 91), (0.08, "L2", 93)]
    sql = """SELECT state, duration, lowest FROM ALARM (v)
             RAISE WHEN ANY phase HAS level < 90 CLEAR WHEN EVERY phase HAS level > 92
             MEASURES min(level) AS lowest"""
    assert answer(sql, v=events("phase level", *readings)) == [("raised", None, 85), ("cleared", 0.08, 70)]


def test_dwell():
    track = events("metres", (0, 40), (12, 55), (20, 200), (22, 10), (40, 90), (55, 95))
    sql = """SELECT state, ts, metres FROM ALARM (track)
             RAISE WHEN metres < 50 FOR 10 SECONDS CLEAR WHEN metres > 70 FOR 10 SECONDS"""
    assert answer(sql, track=track) == [("raised", 10, 40), ("cleared", 50, 90)]


def test_a_hold_time_ends_without_an_event():
    sql = "SELECT k, raised_at FROM ALARM (s) PARTITION BY k RAISE WHEN v > 1 FOR 10 SECONDS"
    s = events("k v", (0, "a", 2), (1, "b", 2), (2, "b", 0))
    assert answer(sql, s=s) == []
    assert answer(sql, s=s, until=at(10)) == [("a", 10)]


def test_an_alarm_without_clear_ignores_null_and_leaves_shadowed_columns_reachable():
    sql = """SELECT state, s.state AS own, spread FROM ALARM (s) RAISE WHEN v > 1
             MEASURES max(v) - min(v) AS spread"""
    s = events("state v", (0, "w", 2), (1, "x", 5), (2, "y", None), (3, "z", 1))
    assert answer(sql, s=s) == [("raised", "w", 0), ("cleared", "z", 4)]


def test_throttle():
    s = events("k", (0, "a"), (1800, "a"), (1900, "b"), (4000, "a"))
    assert answer("SELECT ts FROM s THROTTLE 1 HOUR", s=s) == [(0,), (4000,)]
    assert answer("SELECT ts, k FROM s THROTTLE 1 HOUR PER k", s=s) == [(0, "a"), (1900, "b"), (4000, "a")]


METERS = """CREATE STREAM Gasp (ts TIMESTAMP, meter TEXT) TIME ts;
            CREATE TABLE Meters (ts TIMESTAMP, meter TEXT, transformer TEXT) KEY meter VALID FROM ts;"""
MOVES = events("meter transformer", (0, "m1", "T1"), (0, "m2", "T1"), (10, "m1", "T2"))


def test_lookup_as_of_event_time_with_the_table_delivered_last():
    plan = compile_plan(parse(f"{METERS} SELECT transformer FROM Gasp g JOIN Meters m ON m.meter = g.meter"))
    found = []
    runtime = Runtime(plan, lambda query, rows: found.extend(rows.column("transformer").to_pylist()))
    for name, rows in (("Gasp", events("meter", (5, "m1"), (15, "m1"))), ("Meters", MOVES)):
        runtime.push(name, conform(rows, plan.source(name), "UTC", pytest.fail, 0))
        runtime.advance(name, to_micros(at(20)))
        runtime.run()
    assert found == ["T1", "T2"]


def test_a_row_serves_from_its_own_time_and_a_left_join_keeps_the_rest():
    sql = f"{METERS} SELECT meter, transformer FROM Gasp LEFT JOIN Meters USING (meter)"
    gasps = events("meter", (-1, "m1"), (10, "m1"), (11, "m9"), (12, None))
    assert answer(sql, Gasp=gasps, Meters=MOVES) == [("m1", None), ("m1", "T2"), ("m9", None), (None, None)]


def test_a_table_of_groups_follows_the_table_that_it_sums_up():
    sql = f"""{METERS}
        CREATE TABLE Sizes AS SELECT transformer, count(*) AS size FROM Meters GROUP BY transformer;
        SELECT transformer, size FROM Gasp JOIN Meters USING (meter) JOIN Sizes USING (transformer)"""
    gasps = events("meter", (5, "m2"), (15, "m2"), (16, "m1"))
    assert answer(sql, Gasp=gasps, Meters=MOVES) == [("T1", 2), ("T1", 1), ("T2", 1)]


def test_lookup_by_other_columns_than_the_key():
    sql = """CREATE TABLE Orders (id BIGINT PRIMARY KEY, meter TEXT, starts TIMESTAMP, ends TIMESTAMP);
        SELECT c.ts, id FROM c LEFT JOIN Orders o ON o.meter = c.meter AND c.ts BETWEEN starts AND ends"""
    spans = [(1, 0, 10), (2, 5, 20)]
    orders = [{"id": n, "meter": "m1", "starts": at(start), "ends": at(end)} for n, start, end in spans]
    covers = events("meter", (3, "m1"), (7, "m1"), (8, "m2"), (30, "m1"))
    assert answer(sql, c=covers, Orders=orders) == [(3, 1), (7, 1), (7, 2), (8, None), (30, None)]


def test_outage_per_transformer(request):
    sql = (request.config.rootpath / "examples/transformer_outage/app.sql").read_text()
    assert answer(
        sql,
        LastGasp=events("meter", (0, "m1"), (1, "m1"), (3, "m2"), (4, "m3")),
        PowerRestored=events("meter", (10, "m3")),
        Meters=[{"meter": f"m{n}", "transformer": "T1"} for n in range(1, 6)],
        until=at(200),
    ) == [("T1", 48, ["m1", "m2"])]


SHIFT = "CREATE CONTEXT Shift PARTITION BY k OPENED BY s WHERE op = 'in' UNTIL s WHERE op = 'out'"
WORK = events(
    "k op v",
    *[(0, "a", "x", 1), (1, "a", "in", 2), (2, "b", "x", 4), (3, "a", "in", 8), (4, "a", "x", 16)],
    *[(5, "a", "out", 32), (5, "a", "in", 64), (7, "a", "x", 128)],
)


def test_during_offers_the_instance_and_its_opening_event():
    sql = f"{SHIFT}; SELECT v, Shift.v AS opener, context_start FROM s DURING Shift WHERE op = 'x'"
    assert answer(sql, s=WORK) == [(16, 2, 1), (128, 64, 5)]


def test_star_leaves_out_the_contexts_columns():
    assert gridcep.query(f"{SHIFT}; SELECT * FROM s DURING Shift", s=WORK).column_names == list(WORK[0])


def test_overlapping_instances_each_see_an_event():
    sql = f"{SHIFT} OVERLAPPING; SELECT v, o.v AS opener FROM s DURING Shift o WHERE op = 'x'"
    assert answer(sql, s=WORK) == [(16, 2), (16, 8), (128, 64)]


def test_aggregates_come_once_for_each_instance():
    sql = f"{SHIFT}; SELECT k, context_start, context_end, sum(v) FROM s DURING Shift WHERE op <> 'out'"
    assert answer(sql, s=WORK) == [("a", 1, 5, 26), ("a", 5, None, 192)]


def test_a_row_pattern_stays_inside_an_instance():
    sql = f"""{SHIFT}; SELECT k, context_start, total FROM s DURING Shift MATCH_RECOGNIZE (
              MEASURES sum(v) AS total PATTERN (A+) DEFINE A AS v > 0)"""
    assert answer(sql, s=WORK) == [("a", 1, 26), ("a", 5, 224)]


def test_a_row_pattern_offers_the_keys_of_a_calendar_context():
    sql = """CREATE CONTEXT c PARTITION BY k EVERY 4 SECONDS; SELECT k, context_end, n FROM s DURING c
             MATCH_RECOGNIZE (MEASURES count(*) AS n PATTERN (A+) DEFINE A AS v > 0)"""
    assert sorted(answer(sql, s=WORK)) == [("a", 4, 3), ("a", 8, 4), ("b", 4, 1)]


def test_an_absence_is_not_reported_after_its_instance_has_closed():
    sql = f"""{SHIFT}; SELECT a.v FROM SEQUENCE (s a WHERE op = 'in', NOT s b WHERE op = 'y')
              DURING Shift WITHIN 3 SECONDS"""
    assert answer(sql, s=WORK, until=at(100)) == [(2,), (64,)]


@pytest.mark.parametrize(("declared", "inside"), [(("Opens", "Closes"), []), (("Closes", "Opens"), [(2,)])])
def test_simultaneous_opening_and_closing_follow_the_order_of_declaration(declared, inside):
    sql = "".join(f"CREATE STREAM {name} (ts TIMESTAMP) TIME ts;" for name in declared)
    sql += "CREATE CONTEXT c OPENED BY Opens UNTIL Closes; SELECT ts FROM s DURING c"
    assert answer(sql, Opens=events("", (1,)), Closes=events("", (1,)), s=events("", (2,))) == inside


def test_a_calendar_context_follows_the_time_zone():
    sql = "CREATE CONTEXT d EVERY DAY; SELECT context_start, context_end, count(*) FROM s DURING d"
    s = events("v", (0, 1), (22 * 3600, 1), (23 * 3600, 1))
    found = answer(sql, s=s, timezone="Europe/Paris")
    assert found == [(-3600, 23 * 3600, 2), (23 * 3600, 47 * 3600, 1)]


def test_a_context_by_key_alone_partitions_what_follows():
    sql = "CREATE CONTEXT c PARTITION BY k; SELECT k, count(*) FROM s DURING c"
    assert sorted(answer(sql, s=WORK)) == [("a", 7), ("b", 1)]


DECLARED = """CREATE STREAM s (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts;
CREATE STREAM n (ts TIMESTAMP, k BIGINT) TIME ts; CREATE TABLE t (k TEXT, size BIGINT) KEY k;
"""


@pytest.mark.parametrize(
    ("sql", "spot", "message"),
    [
        ("CREATE CONTEXT c OPENED BY x FOR 1 HOUR; CREATE STREAM x AS SELECT * FROM s DURING c",
         "c", "c -> x -> c"),
        ("CREATE CONTEXT Night EVERY DAY; SELECT * FROM s DURING Nite", "Nite", 'mean "Night"'),
        ("SELECT * FROM s DURING t", "t", "needs a context"),
        ("CREATE CONTEXT c PARTITION BY v EVERY DAY; SELECT * FROM n DURING c", "c", 'no column "v"'),
        ("CREATE CONTEXT c PARTITION BY k OPENED BY s; SELECT * FROM n DURING c", "c", "TEXT .* BIGINT here"),
        ("CREATE CONTEXT c; SELECT * FROM s", "c", "needs PARTITION BY"),
        ("CREATE TABLE u (a TEXT) KEY b; SELECT * FROM s", "b", 'no column "b"'),
        ("CREATE TABLE u (a TEXT) KEY a VALID FROM a; SELECT * FROM s", "a", "needs a TIMESTAMP"),
        ("SELECT t.sise FROM s JOIN t USING (k)", "sise", 'mean "size"'),
        ("SELECT size FROM n JOIN t USING (k)", "k", "BIGINT.*TEXT"),
        ("SELECT size FROM s RIGHT JOIN t USING (k)", "RIGHT", "LEFT JOIN"),
        ("CREATE TABLE h (k TEXT, since TIMESTAMP) KEY k VALID FROM since; "
         "CREATE TABLE g AS SELECT k, count(*) c FROM h GROUP BY k; SELECT c FROM s JOIN g ON c = v",
         "JOIN", "its k"),
        ("SELECT * FROM ALARM (s) RAISE WHEN v", "v", "true or false"),
        ("SELECT * FROM ALARM (s) RAISE WHEN ANY k HAS v > 1 CLEAR WHEN EVERY v HAS v < 1",
         "v", "same column"),
        ("SELECT v FROM s THROTTLE 1 HOUR PER k", "k", 'no column "k"'),
    ],
)  # fmt: skip
def test_a_mistake_is_located(sql, spot, message):
    with pytest.raises(gridcep.Error, match=message) as caught:
        gridcep.Engine(DECLARED + sql)
    assert caught.value.line == 3
    assert sql[caught.value.column - 1 :].startswith(spot)


def test_a_missing_table_is_located():
    with pytest.raises(gridcep.Error, match="table t has no input") as caught:
        gridcep.query(DECLARED + "SELECT size FROM s JOIN t USING (k)", s=events("k v", (0, "a", 1)))
    assert caught.value.line == 2


def test_a_duplicate_key_is_located(tmp_path):
    (tmp_path / "t.csv").write_text("k,size\na,1\nb,2\na,3\n")
    with pytest.raises(gridcep.Error, match=r"t\.csv:4"):
        gridcep.query(
            DECLARED + "SELECT size FROM s JOIN t USING (k)",
            s=events("k v", (0, "a", 1)),
            t=tmp_path / "t.csv",
        )
