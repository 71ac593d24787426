import errno
import os
import threading

from gridcep.model.errors import RequirementError
from gridcep.runtime.live.server import embedded_engine
from gridcep.state.store import Checkpoints
from tests.services import wait_until

COUNT = """CREATE STREAM S (ts TIMESTAMP, v BIGINT) TIME ts;
CREATE STREAM Copy AS SELECT v FROM S;
CREATE STREAM Sums AS SELECT sum(v) AS total
FROM TABLE(TUMBLE(TABLE S, DESCRIPTOR(ts), 10 SECONDS)) GROUP BY window_start, window_end;"""


def step_until(rig, condition):
    wait_until(lambda: (rig.server.step(), condition())[1], step=0.001)


def ends_well(rig):
    rig.crash()
    rig.start().live("S", 3, v=4)
    rig.live("S", 11, v=0)
    rig.go_to(20)
    assert rig.results("Copy") == [(1,), (2,), (4,), (0,)] and rig.results("Sums")[0] == (7,)


def test_the_loop_goes_on_while_a_checkpoint_waits_for_the_disk(make_rig, monkeypatch):
    rig, disk, commit, syncing = make_rig(COUNT), threading.Event(), Checkpoints.commit, set()
    monkeypatch.setattr(Checkpoints, "commit", lambda *args: disk.wait(60) and commit(*args))
    rig.live("S", 1, v=1)
    checkpointer, before = rig.server.checkpointer, rig.server.checkpointer.count
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", lambda _: syncing.add(threading.current_thread()))
        checkpointer.begin()
        step_until(rig, lambda: syncing)
    assert threading.current_thread() not in syncing
    rig.live("S", 2, v=2)
    assert (rig.results("Copy"), checkpointer.count) == ([(1,), (2,)], before)
    disk.set()
    step_until(rig, lambda: checkpointer.count > before)
    ends_well(rig)


def test_a_checkpoint_without_room_stops_intake_until_there_is_some(make_rig, monkeypatch):
    rig, commit, healths = make_rig(COUNT), Checkpoints.commit, []

    def commit_at_the_third_try(*args):
        healths.append(rig.server.health)
        if len(healths) < 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        commit(*args)

    rig.live("S", 1, v=1)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "commit", commit_at_the_third_try)
        rig.server.checkpoint()
    assert (healths[-1], rig.server.health) == ("stalled", "ok")
    rig.live("S", 2, v=2)
    ends_well(rig)


def test_results_that_a_stalled_recovery_makes_only_later_are_not_written_twice(make_rig):
    stalled = []

    def stalling(plan, deliver):
        def run_unless_stalled(*until):
            if stalled:
                raise RequirementError("no room")
            run(*until)

        engine = embedded_engine(plan, deliver)
        run, engine.run = engine.run, run_unless_stalled
        return engine

    rig = make_rig(COUNT, engine=stalling)
    rig.live("S", 1, v=1)
    stalled.append(True)
    for _ in range(2):
        rig.crash()
        assert rig.start().server.health == "stalled"
    stalled.clear()
    rig.live("S", 2, v=2)
    rig.live("S", 2, v=1)
    assert rig.results("Copy") == [(1,), (2,), (1,)]
