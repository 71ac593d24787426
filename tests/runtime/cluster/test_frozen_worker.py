"""A worker that does not answer holds up only the queries that need it, and a stall repeats no result."""

import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from gridcep.connectors.live.contract import Outage
from gridcep.runtime.live.watermarks import Timing
from tests.runtime.cluster.rig import SPECULATORS, DeployedRig, trades

SQL = f"{SPECULATORS} CREATE STREAM Copy AS SELECT ts, customer FROM Trade;"
ROWS = trades(300)


def started(stack, folder, where, sql=SQL, **settings):
    folder.mkdir()
    rig = DeployedRig(folder, sql, timing=Timing(idle=None), **settings)
    rig.where, rig.now = where, ROWS[-1]["ts"] * 10**6
    stack.callback(rig.crash)
    return rig.start()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_posts_status_other_queries_and_a_stop_do_not_wait_for_it(stack, tmp_path):
    rig, reference = (
        started(stack, tmp_path / "1", (), checkpoint_seconds=0),
        started(stack, tmp_path / "2", None),
    )
    for start in range(0, 300, 100):
        reference.send("Trade", *ROWS[start : start + 100])
    rig.send("Trade", *ROWS[:100])
    units = rig.status()["engine"]["units"]
    rig.pool.slow = rig.pool.late = {"worker-2"}
    for start in (100, 200):
        assert rig.send("Trade", *ROWS[start : start + 100]).accepted == 100
    for _ in range(30):
        rig.server.step()
    assert len(rig.results("Copy")) == 300
    assert len(rig.results("Speculation")) < len(reference.results("Speculation"))
    assert rig.status()["engine"]["units"].keys() == units.keys()

    rig.pool.silent = ["worker-2"]
    with pytest.raises(Outage, match="no answer from worker-2"):
        rig.remove("Copy")
    rig.stop()
    assert rig.start().outputs() == reference.outputs()


def test_checkpoints_wait_for_it_and_go_on_when_it_wakes(stack, tmp_path):
    rig = started(stack, tmp_path / "1", (), checkpoint_seconds=0)
    rig.pool.slow = rig.pool.late = {"worker-2"}
    rig.server.checkpointer.due, before = 0, rig.server.checkpointer.count
    rig.send("Trade", *ROWS[:100])
    for _ in range(30):
        rig.server.step()
    assert rig.server.engine.coordinator.is_checkpointing
    assert rig.server.checkpointer.count == before
    rig.pool.slow = rig.pool.late = set()
    while rig.server.checkpointer.count == before:
        rig.server.step()
        time.sleep(0.001)
    assert not rig.server.checkpointer.is_behind


@pytest.mark.parametrize("seed", range(2))
def test_a_crash_during_a_stall_repeats_no_result(stack, tmp_path, seed):
    tight = f"""{SQL} CREATE STREAM Flip AS SELECT a.ts FROM SEQUENCE (Trade a, Trade b WHERE side = 'sell')
        PARTITION BY customer WITHIN 1 DAY QOS memory <= 16 EVENTS;"""
    roomy = tight.replace("16 EVENTS", "5000 EVENTS")
    rig = started(stack, tmp_path / "1", (None, 4, seed), tight)
    reference = started(stack, tmp_path / "2", None, roomy)
    for start in range(0, 300, 30):
        for each in (rig, reference):
            each.send("Trade", *ROWS[start : start + 30])
    assert rig.server.health == "stalled"
    rig.crash()
    rig.where = None, 4, seed + 1
    rig.start()
    rig.do(rig.server.reload(lambda: replace(rig.settings.rules, text=roomy)))
    while rig.server.step():
        pass
    assert rig.outputs() == reference.outputs()
