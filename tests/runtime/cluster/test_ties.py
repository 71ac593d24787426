"""Results that share TIME and SEQ, and what replicas may do to their order."""

import pytest

from gridcep.connectors.files.input import FileInput
from gridcep.plan.ties import divisible_stages
from gridcep.runtime.job import Job, run_embedded
from gridcep.sql.compile import parse
from tests.runtime.cluster.rig import (
    NAMES,
    TRADE,
    deployed,
    embedded,
    example,
    live_reference,
    plan_of,
    play,
    site,
    trades,
    write_csv,
)
from tests.runtime.cluster.test_cluster_engine import engine_for

# One sale completes a match for each of several buyers.
BUYERS = f"""{TRADE}
CREATE STREAM Buyer AS SELECT a.customer, b.ts
FROM SEQUENCE (Trade a WHERE side = 'buy', Trade b WHERE side = 'sell')
PARTITION BY security WITHIN 5 MINUTES;
CREATE STREAM Notice AS SELECT customer, ts FROM Buyer THROTTLE 10 SECONDS PER customer;"""
EITHER = f"""{TRADE} {TRADE.replace("Trade", "Quote")}
CREATE STREAM Notice AS SELECT customer
FROM ALL OF (Trade a, Quote b) PARTITION BY customer WITHIN 1 MINUTE;"""
COUNT = (
    "count(*) AS n FROM TABLE(TUMBLE(TABLE Notice, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY window_end"
)


def undivided(sql):
    plan = plan_of(sql)
    return [
        stage.kind for stage in plan.stages if stage.split_keys and stage.id not in divisible_stages(plan)
    ]


def test_a_rule_behind_replicas_sees_simultaneous_results_in_the_order_of_one_process():
    sql = f"{BUYERS} CREATE STREAM First AS SELECT customer FROM Notice THROTTLE 1 SECOND;"
    engine, _, results = engine_for(sql, workers=7)
    play(engine, [trades(200)])
    assert results == live_reference(sql, [trades(200)])


@pytest.mark.parametrize(("then", "copies"), [("", 1), ("PER customer", 2)])
def test_a_pattern_runs_beside_each_producer_only_if_no_rule_sees_its_ties_change(tmp_path, then, copies):
    sql = f"{EITHER} CREATE STREAM First AS SELECT customer FROM Notice THROTTLE 1 SECOND {then};"
    paths = {
        name: write_csv(tmp_path / f"{name}.csv", trades(600, seed, customers=8))
        for seed, name in enumerate(["Trade", "Quote"])
    }
    topology = """
        nodes: {c: {}, a: {}, b: {}}
        links: [{a: a, b: c, latency: 1 ms}, {a: b, b: c, latency: 1 ms}]
        producers: {Trade: {nodes: [a, b], key: customer}, Quote: {nodes: [a, b], key: customer}}
        consumers: {First: c}"""
    results, _, status, _ = deployed(sql, paths, *site(topology))
    assert results == embedded(sql, paths)
    assert sum(name.startswith("Notice.situation") for name in status["units"]) == copies


def test_simultaneous_results_of_two_streams_are_written_in_the_order_of_run(tmp_path):
    class InOrder(list):
        def deliver(self, query, batch):
            self.extend(batch.column("customer").to_pylist())

    paths = {
        name: write_csv(tmp_path / f"{name}.csv", trades(300, seed, customers=8)[10 * (1 - seed) :])
        for seed, name in enumerate(["Quote", "Trade"])
    }
    expected = InOrder()
    Job(parse(EITHER), {name: FileInput(name, [path]) for name, path in paths.items()}).run(
        lambda plan, rounds: run_embedded(plan, rounds, expected.deliver)
    )
    assert deployed(EITHER, paths, *site(workers=2), InOrder)[0] == expected


@pytest.mark.parametrize(
    ("sql", "kinds"),
    [
        (BUYERS, []),
        (f"{BUYERS} SELECT customer FROM Notice THROTTLE 1 HOUR", ["throttle"]),
        (f"{BUYERS} SELECT customer FROM Notice THROTTLE 1 HOUR PER customer", []),
        (f"{BUYERS} SELECT {COUNT}", []),
        (f"{BUYERS} SELECT array_agg(customer) AS who, {COUNT}", ["throttle"]),
        (EITHER, []),
        (f"{EITHER} SELECT customer FROM Notice THROTTLE 1 HOUR", ["situation"]),
    ],
)
def test_a_stage_stays_whole_only_if_its_ties_cross_keys_and_their_order_counts(sql, kinds):
    assert undivided(sql) == kinds


@pytest.mark.parametrize("name", NAMES)
def test_every_keyed_stage_of_the_examples_can_be_divided(name):
    assert undivided(example(name)[0]) == []


def test_windows_that_began_with_one_event_close_in_an_order_that_no_batch_size_changes():
    sql = f"""{BUYERS} CREATE STREAM Counted AS SELECT customer, {COUNT}, customer;
        CREATE STREAM First AS SELECT customer FROM Counted THROTTLE 1 SECOND;"""
    rows = trades(300)
    assert live_reference(sql, [rows[at : at + 20] for at in range(0, 300, 20)]) == live_reference(
        sql, [rows]
    )
