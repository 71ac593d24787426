import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from gridcep.model.events import PORT, SEQ, TIME
from gridcep.model.time import BEGINNING
from gridcep.operators.ordering import Reorder
from gridcep.plan.basic import Source, Union

STAGE = Union(inputs=tuple(Source(name=name, columns=()) for name in "ab"))


def batch_of(rows):
    return pa.record_batch({TIME: [time for time, _ in rows], SEQ: [seq for _, seq in rows]})


def triples(batch):
    return (
        []
        if batch is None
        else list(zip(*(batch[name].to_pylist() for name in (TIME, PORT, SEQ)), strict=True))
    )


@given(
    st.lists(st.tuples(st.integers(0, 1), st.lists(st.integers(0, 3), max_size=4), st.integers(0, 2))),
    st.booleans(),
)
def test_events_leave_by_time_then_port_then_position(steps, ties_in_order):
    reorder = Reorder(STAGE, [ties_in_order] * 2)
    watermarks, given_events, released = [0, 0], [], []
    for port, delays, progress in steps:
        sign = 1 if ties_in_order else -1
        rows = [(watermarks[port] + delay, sign * (len(given_events) + i)) for i, delay in enumerate(delays)]
        given_events += [(time, port, seq) for time, seq in rows]
        if rows:
            reorder.add(port, batch_of(rows))
        watermarks[port] += progress
        released += triples(reorder.release(watermarks))
        assert {event for event in given_events if event[0] < min(watermarks)} <= set(released)
    assert released + triples(reorder.flush(watermarks)) == sorted(given_events)
    assert reorder.rows == 0


def test_an_event_at_the_watermark_waits_only_for_inputs_declared_before_its_own():
    reorder = Reorder(STAGE, [True, True])
    reorder.add(0, batch_of([(5, 0)]))
    reorder.add(1, batch_of([(5, 0)]))
    assert reorder.release([5, BEGINNING]) is None
    assert triples(reorder.release([5, 5])) == [(5, 0, 0)]
    assert reorder.deadline() == 6
    assert triples(reorder.release([6, 5])) == [(5, 1, 0)]
