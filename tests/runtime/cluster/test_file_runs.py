from contextlib import closing

import pytest

from gridcep.connectors.files import input as file_input
from gridcep.model.errors import RequirementError
from gridcep.runtime.cluster.files import readers
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.job import AllRejected
from tests.runtime.cluster.rig import (
    EXAMPLES,
    NAMES,
    SPECULATORS,
    TRADE,
    deployed,
    embedded,
    example,
    line_of_three,
    site,
    trades,
    write_csv,
)


@pytest.fixture
def trading(tmp_path, monkeypatch):
    """A file of many batches, with some bad rows."""
    monkeypatch.setattr(file_input, "BLOCK_BYTES", 8_192)
    monkeypatch.setattr(file_input, "_SMALL_BYTES", 0)
    monkeypatch.setattr(readers, "_ROWS_PER_READ", 1)
    rows = trades(3_000)
    for row in rows[100::400]:
        row["value"] = "much"
    return {"Trade": write_csv(tmp_path / "trades.csv", rows)}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("with_topology", [False, True])
def test_every_example_gives_the_embedded_results(name, with_topology):
    sql, paths = example(name)
    own = EXAMPLES / name / "topology.yaml"
    topology = own.read_text() if own.exists() else line_of_three(sql)
    results, _, status, _ = deployed(sql, paths, *site(topology if with_topology else None, workers=6))
    assert results == embedded(sql, paths) != {}
    assert all(unit["worker"] == unit["node"] for unit in status["units"].values())


def test_every_kind_of_keyed_stage_gives_the_same_results_in_replicas(trading, tmp_path):
    window = "SELECT customer, window_start, count(*) AS n, sum(value) AS total FROM TABLE({}) GROUP BY {}"
    bounds = "customer, window_start, window_end"
    queries = [
        window.format("HOP(TABLE Trade, DESCRIPTOR(ts), INTERVAL '10' MINUTE, INTERVAL '30' MINUTE)", bounds),
        window.format(
            "SESSION(TABLE Trade PARTITION BY customer, DESCRIPTOR(ts), INTERVAL '2' MINUTE)", bounds
        ),
        "SELECT value, side, count(*) AS n FROM Trade GROUP BY value, side",
        "SELECT n, count(*) AS customers FROM (SELECT count(*) AS n FROM Trade GROUP BY customer) GROUP BY n",
        """SELECT * FROM Trade MATCH_RECOGNIZE (PARTITION BY customer ORDER BY ts MEASURES match_number() AS m
            ALL ROWS PER MATCH PATTERN (A B+) DEFINE B AS value > PREV(value))""",
        "SELECT * FROM SILENCE OF Trade PARTITION BY customer FOR 5 MINUTES",
        "SELECT t.ts, g.tier FROM Trade t JOIN Grade g USING (customer)",
        "SELECT ts, customer FROM Trade THROTTLE 10 MINUTES PER customer",
        "SELECT customer, count(*) AS n FROM Trade GROUP BY customer ORDER BY n DESC, customer LIMIT 5",
        "SELECT a.ts FROM SEQUENCE (Q7 a, Q7 b) WITHIN 1 MINUTE CONSUME",
    ]
    sql = f"{TRADE} CREATE TABLE Grade (customer TEXT, tier BIGINT, PRIMARY KEY (customer));"
    sql += "".join(f"CREATE STREAM Q{number} AS {query};" for number, query in enumerate(queries))
    grades = write_csv(tmp_path / "grades.csv", [{"customer": f"c{n}", "tier": n % 3} for n in range(30)])
    paths = {**trading, "Grade": grades}
    results, _, status, _ = deployed(sql, paths, *site(workers=5))
    assert results == embedded(sql, paths)
    assert len({query for query, _ in results}) == len(queries)
    assert len({name.partition(".")[0] for name in status["units"] if "#" in name}) >= 9


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "topology", [None, line_of_three(SPECULATORS, key="customer")], ids=["strata", "net"]
)
def test_a_death_at_any_moment_loses_nothing_and_repeats_nothing(trading, topology, seed):
    fleet, placer = site(topology, seed=seed)
    fleet.doom[3 + 4 * seed] = ["a", "b"][seed % 2] if topology else f"worker-{1 + seed % 4}"
    results, rejects, _, run = deployed(
        SPECULATORS, trading, fleet, placer, checkpoint_seconds=0.01 * (seed % 3)
    )
    assert results == embedded(SPECULATORS, trading)
    assert [reject.place.line for reject in rejects] == list(range(102, 3_000, 400))
    assert (run.recoveries, run.rows) == (1, 2_992)


def test_a_lost_driver_goes_on_from_the_state_folder(trading, tmp_path):
    def die_after_a_checkpoint(run):
        if run.checkpoints > 1 and run.rows > 1_000:
            raise KeyboardInterrupt

    with closing(Ledger(tmp_path / "state")) as ledger, pytest.raises(KeyboardInterrupt):
        settings = {"ledger": ledger, "checkpoint_seconds": 0, "on_progress": die_after_a_checkpoint}
        deployed(SPECULATORS, trading, *site(), **settings)
    seen = []
    with closing(Ledger(tmp_path / "state")) as ledger:
        settings = {"ledger": ledger, "on_progress": lambda run: seen.append(run.rows)}
        results, rejects, _, _ = deployed(SPECULATORS, trading, *site(workers=2), **settings)
    assert results == embedded(SPECULATORS, trading)
    assert len(rejects) == 8
    assert seen[0] > 500


def test_a_file_out_of_order_is_read_again(trading, tmp_path):
    rows = trades(3_000)
    paths = {"Trade": write_csv(tmp_path / "late.csv", rows[100:] + rows[:100])}
    assert deployed(SPECULATORS, paths, *site(), checkpoint_seconds=0)[0] == embedded(SPECULATORS, paths)


@pytest.mark.parametrize("workers", [2, 4])
def test_a_memory_bound_holds_across_channels(trading, workers):
    sql = f"""{TRADE} CREATE STREAM Flip AS SELECT customer, b.ts
        FROM SEQUENCE (Trade a WHERE side = 'buy', Trade b WHERE side = 'sell')
        PARTITION BY customer WITHIN 30 SECONDS QOS memory <= 60 EVENTS;"""
    results, _, status, _ = deployed(sql, trading, *site(workers=workers), checkpoint_seconds=0.05)
    assert results == embedded(sql, trading) != {}
    assert 0 < max(unit["peak_memory"] for unit in status["units"].values() if unit["memory_limit"]) <= 60


def test_a_bound_that_cannot_be_kept_is_refused(trading):
    sql = f"""{TRADE} CREATE STREAM Never AS SELECT a.ts
        FROM SEQUENCE (Trade a, Trade b WHERE side = 'swap') PARTITION BY customer WITHIN 1 DAY
        QOS memory <= 50 EVENTS;"""
    with pytest.raises(RequirementError, match="Never needs more than its memory limit of 50"):
        deployed(sql, trading, *site())


@pytest.mark.slow
def test_losses_are_counted_and_mark_results_beyond_the_channel(trading):
    sql = f"""{TRADE} CREATE STREAM Flip AS SELECT customer, b.ts
        FROM SEQUENCE (Trade a WHERE side = 'buy', Trade b WHERE side = 'sell')
        PARTITION BY customer WITHIN 1 DAY QOS memory <= 10 EVENTS ON OVERLOAD SHED;"""
    results, _, status, _ = deployed(sql, trading, *site(workers=3))
    assert status["shed"] > 0
    assert any("'uncertain': True" in row for _, row in results)


def test_the_least_urgent_query_is_suspended_when_too_little_remains(trading):
    counting = "SELECT customer, count(*) AS n FROM Trade GROUP BY customer"
    sql = f"""{TRADE} CREATE STREAM Routine AS {counting}, side QOS priority = 8;
        CREATE STREAM Urgent AS {counting} QOS priority = 1;"""
    topology = """
        nodes: {a: {memory: 1500}, b: {memory: 1500}}
        links: [{a: a, b: b, latency: 1 ms}]
        producers: {Trade: a}
        consumers: {Routine: a, Urgent: a}
        demands: {Routine: {memory: 1000}, Urgent: {memory: 1000}}"""
    fleet, placer = site(topology)
    fleet.doom[12] = "b"
    results, _, status, _ = deployed(sql, trading, fleet, placer, checkpoint_seconds=0)
    assert status["suspended"] == ["Routine"]
    assert results == {key: n for key, n in embedded(sql, trading).items() if key[0] == "Urgent"} != {}


@pytest.mark.parametrize("skewed", [False, True])
def test_a_hot_key_is_reported(tmp_path, skewed):
    rows = trades(3_000)
    for row in rows if skewed else ():
        row["customer"] = "whale" if row["value"] > 1e6 else row["customer"]
    sql = f"{TRADE} SELECT customer, count(*) AS n FROM Trade GROUP BY customer"
    _, _, status, _ = deployed(sql, {"Trade": write_csv(tmp_path / "t.csv", rows)}, *site())
    found = [(hot["key"], hot["replicas"], 0.55 < hot["share"] < 0.8) for hot in status["hot_keys"]]
    assert found == [("customer = whale", 3, True)] * skewed


@pytest.mark.parametrize("checkpoint_seconds", [0, 5])
def test_a_file_whose_every_row_is_rejected_ends_the_run(tmp_path, checkpoint_seconds):
    write_csv(tmp_path / "a.csv", trades(50))
    bad = write_csv(tmp_path / "b.csv", [row | {"value": "much"} for row in trades(7)])
    paths = {"Trade": tmp_path / "*.csv"}
    with pytest.raises(AllRejected, match=r"b\.csv:2: Every row of this file was rejected, 7 in all"):
        deployed(SPECULATORS, paths, *site(), checkpoint_seconds=checkpoint_seconds)
    bad.write_text(bad.read_text().replace("much", "5", 1))
    assert len(deployed(SPECULATORS, paths, *site())[1]) == 6
