import numpy as np
import pyarrow as pa
import pytest

from gridcep.compute.hashing import hash_keys
from gridcep.model.errors import ProgramError
from gridcep.runtime.cluster.placers import StrataPlacer
from gridcep.runtime.cluster.slots import RayNode, check_labels, labelled_slots, labels_for, spread_slots
from gridcep.runtime.cluster.strata import size_strata, strata_of
from tests.runtime.cluster.rig import SPECULATORS, TRADE, plan_of

PLAN = plan_of(SPECULATORS)


def loads(first, second):
    return {stage: (first, second)[level - 1] for stage, level in strata_of(PLAN).items()}


@pytest.mark.parametrize(("first", "second", "sizes"), [(3, 1, {1: 3, 2: 1}), (1, 3, {1: 1, 2: 3})])
def test_strata_are_sized_by_their_loads(first, second, sizes):
    assert size_strata(PLAN, loads(first, second), workers=4) == sizes


def test_a_stage_without_a_key_gets_no_second_worker():
    assert size_strata(plan_of(f"{TRADE} SELECT count(*) AS n FROM Trade"), {}, workers=4) == {1: 1}


def test_an_overloaded_worker_gives_a_unit_to_the_idlest():
    placer = StrataPlacer(["in", "out"])
    workers = {name: (name,) for name in placer.nodes}
    layout = placer.place(PLAN, workers)
    busy = {unit.name: float(unit.name.endswith(".situation")) for unit in layout.deployment.units}
    relieved = placer.relieve(PLAN, workers, layout, busy)
    assert sorted(unit.node for unit in relieved.deployment.units if busy[unit.name]) == ["in", "out"]
    assert placer.relieve(PLAN, workers, relieved, busy) == relieved


@pytest.mark.parametrize(
    "values",
    [["b", "", None, "äb", "ba", "b"], [0.0, -0.0, None, 1.5, float("nan")], [3, None, -1], [True, None]],
)
def test_a_hash_depends_on_the_value_alone(values):
    whole = pa.array(values)
    alone = [hash_keys([whole.slice(row, 1)])[0] for row in range(len(values))]
    assert hash_keys([whole]).tolist() == alone
    assert all(
        a == b
        for x, a in zip(values, alone, strict=True)
        for y, b in zip(values, alone, strict=True)
        if x == y
    )


@pytest.mark.parametrize("keys", [[f"meter-{n}" for n in range(8_000)], list(range(0, 64_000, 8))])
def test_similar_keys_spread_evenly(keys):
    counts = np.bincount((hash_keys([pa.array(keys)]) >> np.uint64(61)).astype(int))
    assert 880 < counts.min() <= counts.max() < 1_120


def test_a_ray_node_may_stand_for_several_nodes():
    nodes = [RayNode("1", labels_for(["bus 7", "a"])), RayNode("2", {"zone": "a"})]
    (slot,) = labelled_slots(["a", "bus 7", "c"], nodes)
    assert (slot.ray_node, slot.nodes) == ("1", ("a", "bus 7"))


def test_one_label_on_two_ray_nodes_is_refused():
    with pytest.raises(ProgramError, match="Two Ray nodes have the label gridcep-node=a"):
        check_labels(["a"], ["a"], [RayNode(name, labels_for(["a"])) for name in "12"])


def test_workers_go_where_the_processors_are():
    slots = spread_slots(list("abcd"), [RayNode("small", {}, 1), RayNode("large", {}, 3)])
    assert sorted(slot.ray_node for slot in slots) == ["large"] * 3 + ["small"]
