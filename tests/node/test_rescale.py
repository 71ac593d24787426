"""Replicas can be split and merged at any point, for any kind of rule, and `run`'s answer still comes."""

import random

import pytest

from gridcep.node.rescale import rescale
from tests.state.replicas import Replicas, recorded

SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 5, 7))]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_answer_is_the_same_however_often_the_replicas_change(seed, live):
    plan, messages, expected = recorded(seed)
    chance, rig = random.Random(seed), Replicas(plan, live)
    for number, (source, message) in enumerate(messages):
        rig.feed(source, message)
        if chance.random() < 6 / len(messages) or number == len(messages) // 2:
            rig.worker.work()
            assert rig.rescale(chance)
    rig.worker.work()
    assert {name: own for name, own in expected.items() if own} == rig.results
    for units in rig.units.values():
        assert all(unit.counts.received == unit.counts.processed >= 0 for unit in units)
        assert not any(unit.feeder.late.events or unit.faults.failure for unit in units)


def test_events_in_queues_are_divided_too_but_replicas_that_are_not_equally_far_are_refused():
    plan, messages, expected = recorded(1)
    chance, rig, with_queues, refused = random.Random(0), Replicas(plan, live=False), 0, 0
    for source, message in messages:
        rig.feed(source, message)
        if chance.random() < 10 / len(messages):
            for _ in range(chance.randrange(150)):
                rig.worker.step()
            with_queues += any(unit.queued for unit in rig.worker.units.values()) & (
                done := rig.rescale(chance)
            )
            if not done:
                refused += 1
                with pytest.raises(ValueError, match="must work off their input"):
                    for stage in rig.plan.stages:
                        division = rig.divisions[stage.id]
                        rescale(stage, rig.snapshot()[stage.id], division.in_channels, division, None)
    rig.worker.work()
    assert with_queues and refused
    assert {name: own for name, own in expected.items() if own} == rig.results
