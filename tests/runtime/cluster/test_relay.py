import pyarrow as pa

from gridcep.model.events import SEQ, TIME
from gridcep.model.state import decode, encode
from gridcep.node.messages import Watermark
from gridcep.runtime.cluster.live.relay import Exit
from tests.runtime.cluster.rig import plan_of

STREAM = "CREATE STREAM A (ts TIMESTAMP, n BIGINT) TIME ts;"


def exit_of(columns, sent):
    return Exit(
        plan_of(f"{STREAM} CREATE STREAM B AS SELECT {columns} FROM A;").query("B").stage, sent.append
    )


def events(*numbers):
    """All have one position."""
    return pa.record_batch({"n": numbers, TIME: [5] * len(numbers), SEQ: [0] * len(numbers)})


def test_an_event_like_one_before_the_checkpoint_is_no_repeat():
    way_out = exit_of("n", sent := [])
    way_out.take(events(1))
    way_out.checkpointed(())
    way_out.take(events(2, 3))
    way_out.rewind()
    way_out.take(events(3))
    way_out.checkpointed(())
    way_out.rewind()
    way_out.take(events(3, 1, 2))
    way_out.flush()
    assert sent == [events(1), events(2, 3), events(3, 1)]


def test_what_a_snapshot_finds_on_its_way_is_handed_on_by_the_next_driver():
    first, second = exit_of("n", []), exit_of("n", sent := [])
    for message in (events(1), Watermark(9)):
        first.take(message)
    second.restore(decode(encode(first.snapshot())))
    second.rewind()
    for message in (Watermark(5), events(1)):
        second.take(message)
    second.flush()
    assert sent == [events(1), Watermark(9)]


def test_an_event_that_bears_the_clock_is_known_again_though_the_clock_has_moved():
    way_out = exit_of("notification_time() AS n", sent := [])
    way_out.take(events(100))
    way_out.rewind()
    way_out.take(events(200))
    way_out.flush()
    assert sent == [events(100)]
