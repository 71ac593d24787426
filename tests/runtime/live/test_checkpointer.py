import errno
import os
import threading
from concurrent.futures import Future

import pytest

from gridcep.model.state import decode, encode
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


@pytest.mark.parametrize("fate", ["done", "failed", "overtaken", "crashed"])
def test_an_engine_may_complete_its_state_later(make_rig, fate):
    open_ones, commits = [], []

    def deferring(plan, deliver):
        def capture(*, wait):
            state, future = engine.snapshot(), Future()
            open_ones.append((future, decode(encode(state))["units"]))
            if wait:
                future.set_result(state["units"])
            return state | {"units": future}

        engine = embedded_engine(plan, deliver)
        engine.capture, engine.committed = capture, lambda: commits.append(len(open_ones))
        return engine

    rig = make_rig(COUNT, engine=deferring)
    rig.live("S", 1, v=1)
    rig.server.checkpointer.begin()
    rig.server.step()
    rig.live("S", 2, v=2)
    (future, units), number = open_ones[-1], len(open_ones)
    assert number not in commits
    if fate == "done":
        future.set_result(units)
        step_until(rig, lambda: number in commits)
    elif fate == "failed":
        future.set_exception(RuntimeError())
        rig.server.step()
        assert rig.server.has_unsaved_work and number not in commits
    elif fate == "overtaken":
        rig.server.checkpoint()
        assert future.cancelled() and commits[-1] == number + 1
    ends_well(rig)
