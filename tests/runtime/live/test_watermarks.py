import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridcep.model.time import BEGINNING, DAY, SECOND
from gridcep.runtime.live.watermarks import StreamTerms, Timing, WatermarkGenerator

NOW, MONTHS_LATER = 0, 200 * DAY


class Scene:
    """Streams that meet in one query, with an engine that always waits for something unless told not to."""

    def __init__(self, clock, streams="a", lateness=0, **timing):
        self.clock = clock
        self.generator = WatermarkGenerator(Timing(**timing))
        peers = {name: frozenset(streams) - {name} for name in streams}
        self.generator.follow({name: StreamTerms(lateness * SECOND, peers[name]) for name in streams})
        self.caught_up = dict.fromkeys(streams, True)
        self.deadline = BEGINNING
        self.step()

    def send(self, stream, *seconds):
        times = np.array([round(second * SECOND) for second in seconds])
        verdict = self.generator.judge(stream, ("in", ""), times, self.clock)
        self.step()
        return verdict

    def step(self):
        for stream, caught_up in self.caught_up.items():
            self.generator.observe(stream, "in", {"": caught_up}, self.clock)
        for stream, watermark in self.generator.watermarks(self.clock, self.deadline).items():
            self.generator.advance(stream, watermark)

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.clock += SECOND // 10
            self.step()

    def time(self, stream="a"):
        return self.generator.watermark(stream) / SECOND


def test_a_current_stream_runs_on_with_the_clock_after_the_idle_limit():
    scene = Scene(NOW)
    scene.send("a", 0)
    scene.wait(0.9)
    assert scene.time() == 0
    scene.wait(7.1)
    assert scene.time() == 7


def test_a_pause_in_old_data_makes_nothing_late():
    scene = Scene(MONTHS_LATER)
    scene.send("a", 100)
    for _ in range(3):
        scene.wait(9)
        assert 100 < scene.time() < 100.001
        verdict = scene.send("a", 100)
        assert not verdict.late.any() and verdict.times[0] >= scene.generator.watermark("a")
    assert not scene.send("a", 100.001).late.any()
    assert scene.send("a", 99.999).late.all()


def test_old_data_that_has_ended_runs_on_from_its_last_event():
    scene = Scene(MONTHS_LATER)
    scene.send("a", 100)
    scene.wait(60)
    assert scene.time() == 159


def test_time_stands_while_nothing_waits_for_it():
    scene = Scene(NOW)
    scene.deadline = 120 * SECOND
    scene.send("a", 0)
    scene.wait(100)
    assert not scene.send("a", 0.5).late.any()


def test_time_stands_while_away_and_then_goes_on_from_where_it_was():
    scene = Scene(NOW)
    scene.send("a", 0)
    scene.wait(11)
    scene.caught_up["a"] = False
    scene.wait(100)
    assert scene.time() == 10
    scene.caught_up["a"] = True
    scene.wait(6.1)
    assert scene.time() == 15


def test_downtime_is_not_quiet():
    scene = Scene(NOW)
    scene.send("a", 0)
    restarted = Scene(DAY)
    restarted.generator.restore(scene.generator.snapshot())
    restarted.wait(3.1)
    assert restarted.time() == 2


@pytest.mark.parametrize("clock", [NOW, MONTHS_LATER])
@pytest.mark.parametrize("lateness", [0, 5])
def test_two_events_on_two_streams_settle_within_the_idle_limit_or_the_lateness(clock, lateness):
    scene = Scene(clock, "ab", lateness)
    scene.send("a", 0)
    scene.wait(3)
    assert not scene.send("b", 30).late.any()
    scene.wait(max(1, lateness) - 0.1)
    assert scene.time("a") <= 30 - lateness
    scene.wait(0.1)
    assert min(scene.time("a"), scene.time("b")) > 30
    assert not scene.send("a", 30).late.any()


@pytest.mark.parametrize("bursts", ["a10 a10 b10 b10", "a20 b3 b17", "a5 b15 a15 b5"])
def test_old_files_may_be_published_one_after_the_other_in_bursts(bursts):
    scene = Scene(MONTHS_LATER, "ab")
    seconds = {stream: itertools.count(0, 100) for stream in "ab"}
    for stream, count in ((burst[0], int(burst[1:])) for burst in bursts.split()):
        for second in itertools.islice(seconds[stream], count):
            assert not scene.send(stream, second).late.any()
            scene.wait(0.1)
        scene.wait(3 if stream == "b" else 0)
    scene.wait(10)
    assert min(scene.time("a"), scene.time("b")) > 1900


@pytest.mark.parametrize(("clock", "patience"), [(NOW, 2), (MONTHS_LATER, 31)])
def test_a_stream_that_never_speaks_does_not_hold_a_busy_one_back_for_ever(clock, patience):
    scene = Scene(clock, "ab")
    for half_seconds in range(2 * patience + 1):
        scene.send("a", half_seconds / 2)
        scene.wait(0.5)
    assert patience - 1.5 <= scene.time("b") <= patience


def test_without_an_idle_limit_only_events_move_time():
    scene = Scene(NOW, "ab", idle=None)
    scene.send("a", 0)
    scene.wait(60)
    assert (scene.time("a"), scene.generator.watermark("b")) == (0, BEGINNING)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=20), st.integers(0, 5))
def test_lateness_does_not_depend_on_batches(seconds, lateness):
    expected = [second < max(seconds[: at + 1]) - lateness for at, second in enumerate(seconds)]
    whole, piecewise = Scene(NOW, lateness=lateness).send("a", *seconds), Scene(NOW, lateness=lateness)
    assert whole.late.tolist() == [piecewise.send("a", second).late[0] for second in seconds] == expected


def test_quiet_counts_only_until_the_source_last_made_sure_of_it():
    scene = Scene(NOW)
    scene.send("a", 0)
    scene.generator.observe("a", "in", {"": True}, 3 * SECOND, age=3 * SECOND)
    assert scene.generator.watermarks(3 * SECOND, BEGINNING) == {}
    scene.generator.observe("a", "in", {"": True}, 4 * SECOND, age=SECOND)
    assert scene.generator.watermarks(4 * SECOND, BEGINNING) == {"a": 2 * SECOND}


def test_a_history_that_reaches_the_present_may_be_followed_by_another_streams():
    scene = Scene(NOW, "ab")
    scene.send("a", -60, -30, 0)
    scene.wait(5)
    assert not scene.send("b", -50, -20).late.any()
