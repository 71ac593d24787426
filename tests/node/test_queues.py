import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from gridcep.model.events import PRIORITY, SEQ, TIME
from gridcep.node.limits import Limits
from gridcep.node.messages import Watermark
from gridcep.node.overflow import shed_least_useful
from gridcep.node.queues import EventQueue


def events(first, priorities):
    numbers = list(range(first, first + len(priorities)))
    return pa.record_batch({PRIORITY: priorities, TIME: numbers, SEQ: numbers})


def drain(queue, most=100):
    taken = []
    while queue.rows:
        taken += queue.take(most).batch[SEQ].to_pylist()
    return taken


def test_urgent_events_leave_first_and_ties_in_order_of_detection():
    queue = EventQueue(Limits())
    queue.put(events(0, [5, 1, 5, 3]), 0)
    queue.put(events(4, [1, 3]), 0)
    assert drain(queue) == [1, 4, 3, 5, 0, 2]


def test_a_watermark_does_not_overtake_the_events_before_it():
    queue = EventQueue(Limits())
    queue.put(events(0, [5]), 0)
    queue.put_mark(Watermark(1))
    queue.put(events(1, [1]), 0)
    assert queue.take(9).batch[SEQ].to_pylist() == [1]
    assert list(queue.take_marks()) == []
    assert queue.early_marks() == [Watermark(0)]
    queue.take(9)
    assert list(queue.take_marks()) == [Watermark(1)]


def test_shedding_takes_the_least_urgent_and_among_them_the_least_useful():
    queue = EventQueue(Limits())
    queue.put(events(0, [1, 5, 5, 5, 5]), 0)
    (lost,) = shed_least_useful([queue], 2, lambda _, batch: batch, lambda _: np.array([0.0, 0.9, 0.1, 0.5]))
    assert lost[TIME].to_pylist() == [1, 3]
    assert drain(queue) == [0, 2, 4]


@given(
    st.integers(0, 5),
    st.lists(st.one_of(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 4)), max_size=80),
)
def test_no_event_is_overtaken_by_more_notifications_than_its_time_to_live(starvation_bound, steps):
    queue = EventQueue(Limits(starvation_bound=starvation_bound))
    arrival_of, overtaken = {}, {}
    for arrival, step in enumerate(steps):
        if isinstance(step, list):
            for number in range(len(arrival_of), len(arrival_of) + len(step)):
                arrival_of[number], overtaken[number] = arrival, 0
            queue.put(events(len(arrival_of) - len(step), step), 0)
        elif queue.rows:
            notified = queue.take(step).batch[SEQ].to_pylist()
            for number in notified:
                del overtaken[number]
            newest = max(arrival_of[number] for number in notified)
            for number in overtaken:
                overtaken[number] += arrival_of[number] < newest
                assert overtaken[number] <= starvation_bound
    assert sorted(drain(queue)) == sorted(overtaken)


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=30), max_size=6), st.integers(0, 5))
def test_at_most_twice_the_lead_overtake_an_event_and_the_floor_is_the_earliest_left(batches, lead):
    queue, total, taken = EventQueue(Limits(lead=lead)), 0, []
    for priorities in batches:
        queue.put(events(total, priorities), 0)
        queue.put_mark(Watermark(0))
        total += len(priorities)
        taken += queue.take(2).batch[SEQ].to_pylist()
        queue.early_marks()
    queue.put_mark(Watermark(total))
    while queue.rows:
        assert queue.early_marks() == [Watermark(min(set(range(total)) - set(taken)))]
        taken += queue.take(3).batch[SEQ].to_pylist()
    assert sorted(taken) == list(range(total))
    assert all(sum(other > seq for other in taken[:at]) <= 2 * lead for at, seq in enumerate(taken))
