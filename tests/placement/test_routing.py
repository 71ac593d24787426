import random

import pyarrow as pa
import pytest

from gridcep.placement.deployment import Routing


@pytest.mark.parametrize("seed", range(4))
def test_a_column_of_keys_has_the_owners_of_its_single_values(seed):
    chance, nodes = random.Random(seed), tuple(f"n{number}" for number in range(2 + 3 * seed))
    keys = [None, "", "Zähler", *nodes, *(str(chance.randrange(10**6)) for _ in range(3_000))]
    routing = Routing("S", nodes, nodes, "key", {key: chance.choice(nodes) for key in keys[-1_000:]})
    for column in (pa.array(keys)[seed:], pa.array([None, *map(int, keys[-2_000:])])):
        expected = [routing.owner(value) for value in column.cast(pa.string()).to_pylist()]
        assert routing.owners(pa.record_batch({"key": column})).tolist() == expected
