"""A few seeds in every mode. `python -m tests.scenarios.fuzz` runs any number."""

import pytest

from tests.scenarios.modes import MODES, check


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("mode", MODES)
def test_a_scenario_gives_the_answer_of_run(mode, seed):
    check(mode, seed)
