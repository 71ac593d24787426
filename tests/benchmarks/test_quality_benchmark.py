from dataclasses import replace

import numpy as np

from benchmarks import quality, quality_runs
from benchmarks.quality_worlds import paper_world


def test_the_strategies_keep_their_order_on_a_stretch_of_the_route():
    world = paper_world()
    figures = quality.compare(replace(world, track=world.track[470:590], spots=world.spots[:1]), seeds=2)
    ours, oda, ode = (figures[name] for name in quality.STRATEGIES)
    assert ode["energy"] < figures["least_feasible_energy"] < ours["energy"] < oda["energy"]
    assert ours["off_policy"] < 0.05 < ode["off_policy"]


def test_a_perfect_sensor_makes_no_errors():
    world = paper_world()
    world = replace(world, sensors=(replace(world.sensors[-1], accuracy=0.0),))
    score = quality_runs.baseline(world, 1, np.zeros(len(world.track), int))
    assert (score.fp, score.fn, score.f_score) == (0, 0, 1) and score.detected > 500
