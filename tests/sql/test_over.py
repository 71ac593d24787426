"""OVER, QUALIFY and DISTINCT ON, against DuckDB."""

import os
import random

import numpy as np
import pyarrow as pa
import pytest

import gridcep
from gridcep.model.events import SEQ, TIME
from gridcep.operators import frames, over, row_store
from gridcep.operators.build import build_operator
from tests.harness import drive
from tests.operators.by_device import DeviceRig
from tests.sql import duck
from tests.sql.programs import at, plan, readings, refusal, rows

METERS = "CREATE STREAM m (ts TIMESTAMP, meter TEXT, v DOUBLE);"
SEEDS = int(os.environ.get("SEEDS", 25))
AGGREGATES = [
    *(
        "count(*)",
        "count(n)",
        "sum(v)",
        "sum(n)",
        "avg(v)",
        "avg(n)",
        "min(v)",
        "max(n)",
        "min(s)",
        "max(ts)",
    ),
    *(
        "stddev_samp(v)",
        "var_pop(v)",
        "median(v)",
        "bool_or(n > 0)",
        "count(DISTINCT n)",
        "count(DISTINCT s)",
    ),
    *("sum(v) FILTER (WHERE n > 0)", "max_by(coalesce(s, '-'), id)", "min_by(id, id + n * 100)"),
]
IN_ORDER = [
    *("first_value(v)", "last_value(s)", "nth_value(s, 2)", "first_value(s IGNORE NULLS)"),
    *("last_value(n IGNORE NULLS)", "nth_value(n, 3 IGNORE NULLS)"),
]
UNFRAMED = [
    *("lag(v)", "lead(s)", "lag(s, 2, 'none')", "lead(n, 3, id)", "lag(n IGNORE NULLS)", "lag(v, -1)"),
    *(
        "lead(s IGNORE NULLS)",
        "lag(n, 2 IGNORE NULLS)",
        "lead(n, 2 IGNORE NULLS)",
        "row_number()",
        "ntile(3)",
    ),
]
RANKS = ["rank()", "dense_rank()", "percent_rank()", "cume_dist()"]
KEYS = ["", "k", "k", "k", "k, g", "k, date_trunc('minute', ts)", "ts", "k, ts"]
ORDERS = [
    "ts",
    "ts",
    "ts",
    "ts, n DESC",
    "v",
    "v DESC NULLS FIRST",
    "n DESC",
    "n NULLS FIRST",
    "s, g",
    "ts DESC",
]


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(row_store, "_SLACK_ROWS", 0)
    monkeypatch.setattr(over, "_FEW_ROWS", 2)
    monkeypatch.setattr(over, "_ROWS_AT_ONCE", 16)
    monkeypatch.setattr(frames, "_GATHERED_AT_ONCE", 16)


def random_frame(chance, unit, distance):
    def edge(offset, side):
        if offset is None:
            return f"UNBOUNDED {side}"
        return (
            f"{distance(abs(offset))} {'FOLLOWING' if offset > 0 else 'PRECEDING'}"
            if offset
            else "CURRENT ROW"
        )

    start, end = sorted(chance.choices([-9, -3, -1, 0, 0, 1, 4], k=2))
    start, end = chance.choice([start, start, None]), chance.choice([end, end, end, None])
    return f"{unit} BETWEEN {edge(start, 'PRECEDING')} AND {edge(end, 'FOLLOWING')}"


def random_call(chance, keys, order):
    """Where the order of peers matters it is that of time, which DuckDB must be told by {ties}."""
    window = f"{'PARTITION BY ' * bool(keys)}{keys} ORDER BY {order}"
    kind = chance.randrange(6)
    if kind == 0:
        return f"{chance.choice(UNFRAMED)} OVER ({window}{{ties}})"
    if kind == 1:
        return f"{chance.choice(RANKS + AGGREGATES[:4])} OVER ({window})"
    if kind < 4 or "," in order:
        frame = random_frame(chance, "ROWS", str)
        return f"{chance.choice(AGGREGATES + 2 * IN_ORDER)} OVER ({window}{{ties}} {frame})"
    distance = {"t": lambda n: f"INTERVAL '{5 * n}' SECOND", "v": lambda n: n / 2, "n": str}[order[0]]
    return f"{chance.choice(AGGREGATES)} OVER ({window} {random_frame(chance, 'RANGE', distance)})"


def check(sql, chance, table, **options):
    return duck.check(sql.format(ties=""), chance, sql.format(ties=", pos"), e=table, **options)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_windows(seed):
    chance = random.Random(seed)
    windows = [(chance.choice(KEYS), chance.choice(ORDERS)) for _ in range(2)]
    calls = ", ".join(random_call(chance, *chance.choice(windows)) for _ in range(6))
    where = chance.choice(["", "", "WHERE n > 0"])
    check(f"SELECT id, {calls} FROM e {where}", chance, duck.events(chance, duck.some(chance), step=5))


MINUTES = "(SELECT *, date_trunc('minute', ts) AS minute FROM e)"


@pytest.mark.parametrize(
    ("sql", "streams"),
    [
        (
            "SELECT id, v - lag(v) OVER w AS d, d * 2 FROM e WINDOW w AS (PARTITION BY k ORDER BY ts{ties})",
            True,
        ),
        ("SELECT id, sum(v) OVER (w ORDER BY ts) FROM e WINDOW w AS (PARTITION BY k)", True),
        ("SELECT id FROM e QUALIFY row_number() OVER (PARTITION BY k, ts ORDER BY id DESC) = 1", True),
        ("SELECT id FROM e QUALIFY row_number() OVER (PARTITION BY k, n ORDER BY ts{ties}) = 1", True),
        (
            f"SELECT id, rank() OVER (PARTITION BY minute ORDER BY v DESC) AS r FROM {MINUTES} QUALIFY r < 3",
            True,
        ),
        (f"SELECT id, v / nullif(sum(v) OVER (PARTITION BY minute, k), 0) FROM {MINUTES}", True),
        ("SELECT * FROM (SELECT id, dense_rank() OVER (ORDER BY n) AS r FROM e) WHERE r <= 2", False),
        ("SELECT k, sum(n), sum(sum(n)) OVER (), rank() OVER (ORDER BY sum(n)) FROM e GROUP BY k", False),
        ("SELECT DISTINCT ON (k) k, id FROM e ORDER BY k, v DESC, id", False),
        ("SELECT DISTINCT ON (g) g, lag(id) OVER (ORDER BY id) AS p FROM e QUALIFY p > 2 ORDER BY p", False),
    ],
)
def test_queries(sql, streams):
    chance = random.Random(sql)
    assert check(sql, chance, duck.events(chance, 60, step=5), streams=streams)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_bit_depends_on_cuts_restores_or_the_order_of_devices(seed):
    chance = random.Random(seed)
    keys, order = (
        chance.choice(["k", "k, g", "k, date_trunc('minute', ts)"]),
        chance.choice(["ts", "ts", "v"]),
    )
    calls = ", ".join(random_call(chance, keys, order).format(ties="") for _ in range(4))
    sql = f"SELECT k, sum(v / 3) OVER (PARTITION BY {keys} ORDER BY {order} ROWS 3 PRECEDING), {calls} FROM e"
    *before, stage = plan(duck.declared("e") + sql).stages
    while stage.kind != "over":
        *before, stage = before
    table = duck.events(chance, step=5)
    hidden = {TIME: table["ts"].cast(pa.int64()), SEQ: np.arange(table.num_rows)}
    (batch,) = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | hidden).to_batches()
    for each in before[1:]:
        (batch,) = build_operator(each).push(batch)
    until = batch[TIME][-1].as_py() + 10**9

    def ordered(found):
        return repr(sorted(found, key=lambda row: row[SEQ]))

    whole = ordered(drive(lambda: build_operator(stage), batch, until=until))
    assert ordered(drive(lambda: build_operator(stage), batch, seed=seed, until=until)) == whole
    assert ordered(DeviceRig(stage, "k").run(batch.to_pylist(), chance, until)) == whole


def held_after(sql, count=600):
    engine = gridcep.Engine(METERS + sql)
    for start in range(0, count, 100):
        engine.push("m", readings(*((n, f"m{n % 3}", float(n * 7 % 101)) for n in range(start, start + 100))))
        engine.advance(at(start + 100))
    return len(engine.snapshot())


@pytest.mark.parametrize(
    "call",
    [
        "lag(meter, 2) OVER (PARTITION BY meter ORDER BY ts)",
        "sum(v) OVER (PARTITION BY meter ORDER BY ts)",
        "first_value(meter) OVER (ORDER BY ts)",
        "median(v) OVER (ORDER BY ts RANGE 10 SECONDS PRECEDING)",
        "count(*) OVER (PARTITION BY v + second(ts) * 1000 ORDER BY ts RANGE 5 SECONDS PRECEDING)",
        "row_number() OVER (PARTITION BY meter, ts ORDER BY v)",
        "row_number() OVER (PARTITION BY meter ORDER BY v DESC)",
    ],
)
@pytest.mark.filterwarnings("ignore:.*gives no result while its input is live")
def test_state_does_not_grow_with_the_input(call):
    sql = f"SELECT {call} AS x FROM m" + " QUALIFY x <= 2" * call.startswith("row")
    assert all(stage.state_bound for stage in plan(METERS + sql).stages)
    assert held_after(sql) < 1.2 * held_after(sql, 200)


def test_a_device_does_not_wait_for_another():
    engine = gridcep.Engine(
        METERS + "SELECT meter, v - lag(v) OVER (PARTITION BY meter ORDER BY ts) AS d FROM m"
    )
    found = []
    engine.subscribe("result", lambda table: found.extend(table["d"].to_pylist()))
    for event in [(9000, "a", 1.0), (0, "b", 10.0), (9001, "a", 3.0), (1, "b", 15.0)]:
        engine.push("m", readings(event))
    assert found == [None, None, 2.0, 5.0]


def test_an_undeclared_file_is_read_in_the_order_that_over_names():
    table = readings((2, "a", 5.0), (1, "a", 3.0))
    sql = "SELECT v - lag(v) OVER (PARTITION BY meter ORDER BY ts) FROM m"
    assert rows(sql, m=table) == [(None,), (2.0,)]
    assert "sorted" not in plan(sql, inferred={"m": table.schema}).stages[-2].describe()


def test_an_error_in_one_value_does_not_outlast_its_frame():
    table = readings(*((n, "a", v) for n, v in enumerate([1e300, float("nan"), 1.0, 2.0, 3.0])))
    assert rows("SELECT sum(v) OVER (ORDER BY ts ROWS 1 PRECEDING) FROM m", m=table)[3:] == [(3.0,), (5.0,)]


def test_over_the_results_of_windows_and_situations():
    table = readings((0, "a", 1.0), (61, "a", 4.0), (62, "a", 2.0))
    sums = "SELECT sum(v) - lag(sum(v)) OVER (PARTITION BY meter ORDER BY window_start) FROM TUMBLE(TABLE m, "
    sums += "DESCRIPTOR(ts), 1 MINUTE) GROUP BY meter, window_start"
    assert rows(sums, m=table) == [(None,), (5.0,)]
    assert not any(stage.answers_at_end for stage in plan(METERS + sums).stages)
    pairs = "SELECT sum(b.v) OVER (ORDER BY b.ts) FROM SEQUENCE (m a, m b) WITHIN 1 HOUR"
    assert rows(METERS + pairs, m=table) == [(4.0,), (6.0,)]


@pytest.mark.parametrize(
    ("sql", "said", "where"),
    [
        ("SELECT lag(v) FROM m", "needs a window", "lag(v)"),
        ("SELECT v FROM m WHERE rank() OVER () = 1", "QUALIFY", "rank() OVER ()"),
        ("SELECT sum(v) OVER w FROM m", 'no window "w"', "w"),
        ("SELECT abs(v) OVER () FROM m", "takes no OVER", "abs"),
        ("SELECT lag(v, v) OVER () FROM m", "constant", "v"),
        ("SELECT sum(v) IGNORE NULLS OVER () FROM m", "Only lag", "IGNORE NULLS"),
        ("SELECT sum(v) OVER (ORDER BY ts RANGE 5 PRECEDING) FROM m", "a duration", "5"),
        ("SELECT sum(v) OVER (ORDER BY ts, v RANGE 1 HOUR PRECEDING) FROM m", "exactly one", "1 HOUR"),
        ("SELECT sum(v) OVER (ORDER BY ts ROWS 1 FOLLOWING) FROM m", "starts after", "ROWS 1 FOLLOWING"),
        ("SELECT sum(v) OVER (ROWS UNBOUNDED FOLLOWING) FROM m", "cannot start", "UNBOUNDED FOLLOWING"),
        ("SELECT sum(lag(v) OVER ()) FROM m", "cannot stand here", "lag(v) OVER ()"),
    ],
)
def test_refusals(sql, said, where):
    message, text = refusal(METERS + sql)
    assert said in message and text == where


def test_the_new_words_are_still_names():
    sql = "SELECT abs(v) over, v AS window, v rows, v AS qualify FROM m window ORDER BY over"
    assert rows(sql, m=readings((0, "a", 1.0))) == [(1.0,) * 4]
