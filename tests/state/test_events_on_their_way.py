"""A checkpoint of a busy deployment holds events in its queues. They follow an edit as the state does."""

import pytest

from gridcep.formats.frames import conform
from gridcep.model.state import decode, encode
from gridcep.model.time import FOREVER, to_micros
from gridcep.runtime.cluster.live.engine import ClusterEngine
from gridcep.runtime.embedded import Runtime
from gridcep.state.transfer import has_events
from tests.events import at, plan_of
from tests.runtime.cluster.rig import Collected, site
from tests.state.rig import EVENTS, PLAIN, by_stream, salt_ids
from tests.state.test_drivers import all_edits

ROWS = by_stream(EVENTS) | {"Places": [{"place": f"p{n}", "zone": f"z{n % 2}"} for n in range(5)]}


def push_all(engine):
    for name, rows in ROWS.items():
        engine.push(name, conform(rows, engine.plan.source(name), "UTC", print))
        engine.advance(name, FOREVER if name == "Places" else to_micros(at(600)))


def narrow(sql):
    """Bounded units leave events waiting at their senders too."""
    return sql.replace("INTERVAL '2' SECOND;", "INTERVAL '2' SECOND QOS memory <= 60 EVENTS;")


@pytest.mark.parametrize("calls", [0, 20, 60])
def test_queued_events_are_carried_over(monkeypatch, calls):
    expected, results, edited = Collected(), Collected(), narrow(all_edits(PLAIN))
    steady = Runtime(plan_of(edited), expected.deliver)
    push_all(steady)
    steady.run()

    before = ClusterEngine(plan_of(narrow(PLAIN)), print, *site(seed=calls))
    with monkeypatch.context() as patch:
        # A worker then takes one step for each call, and the checkpoint finds it in mid-work.
        patch.setattr("gridcep.runtime.cluster.share._slice_of", lambda assignment: 1)
        before.run()
        push_all(before)
        before._feed()
        for _ in range(calls):
            before.coordinator.listen(0)
        saved = decode(encode(before.snapshot()))
    units = map(decode, saved["history"]["checkpoint"]["units"].values())
    assert any(has_events(in_channel[2]) for unit in units for in_channel in unit.get("lanes", ()))

    salt_ids(monkeypatch)
    after = ClusterEngine(plan_of(edited), results.deliver, *site(seed=calls))
    assert after.restore(saved).reset == ()
    after.run()
    assert results == expected
