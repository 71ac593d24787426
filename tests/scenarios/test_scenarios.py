"""A few seeds in every mode. `python -m tests.scenarios.fuzz` runs any number."""

import pytest

from tests.scenarios.modes import MODES, check


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (3, 4))])
@pytest.mark.parametrize("mode", MODES)
def test_a_scenario_gives_the_answer_of_run(mode, seed):
    check(mode, seed)


ONCE_WRONG = {
    "a backlog that two producers took in turns": 24,
    "a watermark that overtook the first clocks": 36,
    "a fast clock while a table was loading": 75,
    "ties on two lanes of a bounded unit": 120,
    "clocks of one producer that seemed to date the events of another": 172,
    "a watermark that overtook a jump of the fleet's time": 232,
    "a result that a replay gave later than the first run": 393,
}


@pytest.mark.parametrize("case", ONCE_WRONG)
def test_a_scenario_that_once_differed_on_a_cluster(case):
    check("cluster", ONCE_WRONG[case])
