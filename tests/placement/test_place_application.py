import json
import random
from collections import Counter
from xml.etree import ElementTree

import pyarrow as pa
import pytest

from gridcep.connectors.topology.network import parse_topology
from gridcep.model.errors import ProgramError, RequirementError
from gridcep.model.events import SEQ, TIME
from gridcep.model.time import FOREVER, SECOND
from gridcep.operators.build import build_operator
from gridcep.operators.ordering import Reorder
from gridcep.placement.application import place_application
from gridcep.placement.deployment import Deployment
from gridcep.placement.fitting import fitted
from gridcep.placement.network import Network
from gridcep.placement.picture import draw_deployment
from gridcep.runtime.demands import measure_demands
from gridcep.runtime.timeline import rounds
from gridcep.sql.compile import compile_plan, parse

STREAM = "CREATE STREAM Reading (ts TIMESTAMP, meter TEXT, zone TEXT, v DOUBLE) TIME ts;\n"
LOW = "CREATE STREAM Low AS SELECT ts, meter, zone FROM Reading WHERE v < 207 {qos};\n"
COUNTS = """CREATE STREAM Counts AS SELECT {key}, window_start, count(*) AS n
FROM TABLE(TUMBLE(TABLE Low, DESCRIPTOR(ts), INTERVAL '1' MINUTE))
GROUP BY {key}, window_start, window_end {qos};"""
NETWORK = """
profiles:
  meter: {memory: %s, cpu: 0.5}
nodes:
  control: {cpu: 3, memory: 5000}
  hub: {memory: 500}
  m1: meter
  m2: meter
  m3: meter
links:
  - {a: control, b: hub, latency: 10}
  - {a: hub, b: m1, latency: 20}
  - {a: hub, b: m2, latency: 30}
  - {a: hub, b: m3, latency: 36}
producers:
  reading: {role: meter, key: METER, rate: 300/s, assign: {x: m3}}
"""


def planned(text):
    return compile_plan(parse(STREAM + text), inferred={})


def counting(key="meter", qos=""):
    return planned(LOW.format(qos="") + COUNTS.format(key=key, qos=qos))


def network(memory=200, more=""):
    return parse_topology(NETWORK % memory + more)


def nodes_of(deployment, kind):
    return sorted(unit.node for unit in deployment.units if unit.stage.startswith(kind))


def readings(plan, count=600):
    chance = random.Random(1)
    rows = [
        {
            "ts": i // 2 * SECOND,
            "meter": chance.choice(["m1", "m2", "x", "y", "z", None]),
            "zone": chance.choice("ab"),
            "v": 200.0 if i % 4 == 0 else 230.0,
            TIME: i // 2 * SECOND,
            SEQ: i,
        }
        for i in range(count)
    ]
    return pa.RecordBatch.from_pylist(rows, schema=plan.sources[0].input_schema)


def results(plan, deployment, query):
    """Runs the units one after the other, each on all of its input."""
    stages = {stage.id: stage for stage in plan.stages}
    arrived = dict(deployment.routing("Reading").split(readings(plan)))
    outputs = {}
    for unit in deployment.units:
        stage = stages[unit.stage]
        batches = [
            batch for port in unit.inputs for name in port for batch in outputs[name] if batch.num_rows
        ]
        batches += [arrived[unit.name]] if unit.name in arrived else []
        if stage.needs_order and batches:
            reorder = Reorder(stage, [False])
            for batch in batches:
                reorder.add(0, batch)
            batches = [reorder.release([FOREVER])]
        operator = build_operator(stage)
        outputs[unit.name] = [
            result for batch in batches for result in operator.push(batch)
        ] + operator.finish()
    return Counter(
        str(row) for name in deployment.outputs[query] for b in outputs[name] for row in b.to_pylist()
    )


def test_key_local_operators_run_at_each_producer_and_others_do_not():
    assert nodes_of(place_application(counting("meter"), network()), "window") == ["m1", "m2", "m3"]
    by_zone = place_application(counting("zone"), network())
    assert nodes_of(by_zone, "window") == ["hub"]
    assert {"m1", "m2", "m3"} <= set(nodes_of(by_zone, "select"))


def test_a_column_that_only_bears_the_keys_name_is_not_the_key():
    swapped = "CREATE STREAM Low AS SELECT ts, zone AS meter FROM Reading WHERE v < 207;"
    deployment = place_application(planned(swapped + COUNTS.format(key="meter", qos="")), network())
    assert len(nodes_of(deployment, "window")) == 1


def test_copies_that_share_a_node_are_joined():
    deployment = place_application(counting(), network(memory=12))
    assert nodes_of(deployment, "window") == ["hub"]


@pytest.mark.parametrize("memory", [3, 12, 200])
@pytest.mark.parametrize("key", ["meter", "zone"])
def test_copies_change_no_result_and_limits_fit_the_nodes(key, memory):
    plan, topology = counting(key), network(memory)
    deployment = place_application(plan, topology)
    expected = results(plan, place_application(plan, parse_topology("nodes: [alone]")), "Counts")
    assert expected
    assert results(plan, deployment, "Counts") == expected
    for node in topology.nodes:
        assert sum(unit.memory_limit for unit in deployment.units_on(node.name)) <= node.memory
    assert all(unit.memory <= unit.memory_limit for unit in deployment.units)


def test_a_large_state_leaves_the_other_units_ample_queues_where_memory_is_spare():
    topology = parse_topology("nodes: {a: {memory: 1500000}}\ndemands: {Counts: {memory: 1000000}}")
    limits = [unit.memory_limit for unit in place_application(counting(), topology).units]
    assert min(limits) >= 1_000
    assert 1_490_000 < max(limits) < sum(limits) <= 1_500_000


def test_events_go_to_the_assigned_or_named_producer():
    routing = place_application(counting(), network()).routing("Reading")
    assert [routing.producers[routing.owner(value)] for value in ("m1", "m2", "x")] == ["m1", "m2", "m3"]


def test_expected_latency_is_that_of_the_slowest_path_to_each_consumer():
    stated = "consumers: {Low: [control, m1]}\ndemands: {Low: {time: 1 ms, selectivity: 0.1}}"
    deployment = place_application(planned(LOW.format(qos="")), network(more=stated))
    latencies = {end.node: end.latency_ms for end in deployment.consumers}
    assert latencies == pytest.approx({"control": 48, "m1": 58}, abs=0.3)


def test_a_latency_bound_beyond_reach_is_refused_at_its_clause():
    with pytest.raises(RequirementError, match="fastest path from m3 to control takes 46") as raised:
        place_application(planned(LOW.format(qos="QOS latency <= 20 ms")), network())
    assert raised.value.line == 2


def test_a_bandwidth_bound_names_the_nearest_that_works():
    stated = "demands: {Low: {selectivity: 0.1}, Reading: {event_size: 500}}"
    with pytest.raises(RequirementError, match=r"would work with bandwidth <= (.*) for Low") as raised:
        place_application(planned(LOW.format(qos="QOS bandwidth <= 1 kbps")), network(more=stated))
    advice = raised.value.message.split("<= ")[-1].split(" kbit/s")[0]
    assert place_application(planned(LOW.format(qos=f"QOS bandwidth <= {advice} kbps")), network(more=stated))


def test_a_memory_bound_caps_units_and_refuses_a_larger_state():
    plan = counting("zone", "QOS memory <= 50 EVENTS")
    (window,) = (unit for unit in place_application(plan, network()).units if unit.stage.startswith("window"))
    assert window.memory_limit == 50
    with pytest.raises(RequirementError, match="holds 70"):
        place_application(plan, network(more="demands: {Counts: {memory: 70}}"))


def test_losing_a_node_moves_only_its_units():
    plan = counting("zone")
    before = place_application(plan, network())
    for lost in ("hub", "m2"):
        after = place_application(plan, network(), previous=before, without_nodes=[lost])
        assert after.by_name.keys() == before.by_name.keys()
        moved = {unit.name for unit in after.units if unit.node != before.by_name[unit.name].node}
        assert moved == {unit.name for unit in before.units_on(lost)}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("consumers: {Cuonts: hub}", 'Did you mean "Counts"'),
        ("tables: {Roster: hub}", 'no table "Roster"'),
        ("demands: {Low.filtre: {time: 1}}", 'Did you mean "Low.filter"'),
    ],
)
def test_names_that_the_application_lacks_are_refused(more, words):
    with pytest.raises(ProgramError, match=words) as raised:
        place_application(counting(), network(more=more))
    assert raised.value.line == 17


def test_a_key_need_not_be_read_by_any_query():
    plan = planned("CREATE STREAM Low AS SELECT ts FROM Reading WHERE v < 207;")
    assert len(place_application(plan, network()).routing("Reading").split(readings(plan))) == 3


def test_a_deployment_is_saved_with_a_version_and_checked_on_loading():
    deployment = place_application(counting(), network())
    assert Deployment.from_json(deployment.to_json()) == deployment
    assert fitted(deployment, counting()) == deployment
    with pytest.raises(ProgramError, match="another application"):
        fitted(deployment, counting("zone"))
    saved = json.loads(deployment.to_json())
    with pytest.raises(ProgramError, match="format 3"):
        Deployment.from_json(json.dumps(saved | {"gridcep_placement": 3}))
    del saved["deployment"]["units"][0]
    with pytest.raises(ProgramError, match="no unit"):
        Deployment.from_json(json.dumps(saved))


def test_demands_are_measured_on_a_sample():
    plan = counting("zone")
    demands = measure_demands(plan, rounds({plan.sources[0]: iter([readings(plan)])}))
    (window,) = (stage for stage in plan.stages if stage.kind == "window")
    kept = [demand.selectivity for stage, demand in demands.items() if stage != window.id]
    assert min(kept) == 0.25
    assert demands[window.id].selectivity == pytest.approx(10 / 150)
    assert 1 <= demands[window.id].memory <= 4
    assert 0 < demands[window.id].busy_ms <= demands[window.id].time_ms


def test_hundreds_of_producers_on_the_feeder(shared_data):
    topology = parse_topology(f"""
grid: {shared_data}/topologies/ieee_european_lv.json
link_defaults: {{latency: 1}}
producers: {{Reading: {{role: [load, junction], key: meter}}}}
""")
    deployment = place_application(counting("zone"), topology)
    assert deployment.status == "optimal"
    assert len(nodes_of(deployment, "source")) == 905


def test_names_stay_text_in_a_picture():
    topology = parse_topology('nodes: ["<b>&\\x01"]')
    svg = draw_deployment(Network(topology), place_application(counting(), topology)).svg()
    assert "<b>& " in [element.text for element in ElementTree.fromstring(svg).iter()]
