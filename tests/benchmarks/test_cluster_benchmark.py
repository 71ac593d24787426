from types import SimpleNamespace

from benchmarks.cluster import SPECULATORS, Workload, modelled_efficiency, strata_runs
from benchmarks.virtual_pool import CallCosts
from gridcep.runtime.cluster.share import DRIVER
from tests.runtime.cluster.rig import trades, write_csv

NO_REAL_FLEET = SimpleNamespace(workers={})


def test_a_simulated_run_keeps_each_customer_on_one_node_and_pays_for_its_calls(tmp_path):
    workload = Workload(SPECULATORS, "Trade", write_csv(tmp_path / "trades.csv", trades(2_000)), 2_000)
    costs = CallCosts(caller=100, callee=0, caller_per_byte=0, callee_per_byte=0, latency=0)
    (_, own_files), (_, glob) = strata_runs(NO_REAL_FLEET, workload, 4, costs, repeats=1)
    assert own_files.answer.rows() == glob.answer.rows() == workload.embedded().rows() != {}
    placed = {name: unit["worker"] for name, unit in own_files.units.items() if ".situation" in name}
    strata, nodes = ("Speculation", "SpeculativeCustomer"), [f"worker-{number}" for number in (1, 2, 3, 4)]
    assert placed == {f"{stratum}.situation@{node}": node for stratum in strata for node in nodes}
    # The driver calls each of the four workers at least to start it, to let it read and for its status.
    assert own_files.seconds >= own_files.loads[DRIVER] * own_files.seconds > 12 * 100


def test_the_modelled_efficiency_falls_with_the_cost_of_calls():
    costs = CallCosts(caller=1, callee=1, caller_per_byte=0, callee_per_byte=0, latency=0)
    figures = modelled_efficiency(2_000, costs, repeats=1, nodes=5)
    assert 0 < figures["modelled_efficiency_5"] < 0.6
    assert figures["modelled"]["checkpoints"] > 0
