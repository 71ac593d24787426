import json

import pytest

from gridcep.connectors.topology.documents import parse_document
from gridcep.connectors.topology.network import load_topology, parse_topology
from gridcep.connectors.topology.problem import read_problem
from gridcep.model.errors import ProgramError
from gridcep.model.topology import Link, Node

TOPOLOGY = """\
profiles:
  meter: {memory: 200, cpu: 0.5}
nodes:
  control: {cpu: 3}
  no: meter
  007: {profile: meter, memory: 400}
links:
  - {a: control, b: no, latency: 1.5 s, bandwidth: 8 kB/s, jitter: 500 us}
  - {a: control, b: 007, latency: 60}
producers:
  Reading: {role: meter, key: meter, rate: 30/min, assign: {12: no}}
consumers:
  Low: [control, no]
faults:
  - {at: 5 s}
"""


def refusal(text, file="t.yaml"):
    with pytest.raises(ProgramError) as raised:
        parse_topology(text, file)
    return raised.value


def test_names_stay_text_and_quantities_get_their_units():
    topology = parse_topology(TOPOLOGY)
    assert topology.nodes == (
        Node("control", None, 3),
        Node("no", 200, 0.5, "meter"),
        Node("007", 400, 0.5, "meter"),
    )
    assert topology.links == (Link("control", "no", 1500, 64000, 0.5), Link("control", "007", 60))
    (producers,) = topology.producers
    assert (producers.nodes, producers.rate, producers.assign) == (("no", "007"), 0.5, {"12": "no"})
    assert topology.consumers[0].nodes == ("control", "no")
    assert topology.sections["faults"].items()[0].place.line == 15


@pytest.mark.parametrize(
    ("old", "new", "line", "column", "words"),
    [
        ("latency: 60", "latency: -60", 9, 35, '"latency" cannot be negative'),
        ("latency: 60", "latency: .nan", 9, 35, "should hold a number"),
        ("latency: 60", "latency: 1e999", 9, 35, "too large"),
        ("latency: 60", "latency: 60 miles", 9, 35, "not a unit"),
        (", latency: 60", "", 9, 5, '"latency" is missing'),
        ("cpu: 3", "cpu: 0", 4, 18, "above zero"),
        ("b: 007", "b: contrl", 9, 21, 'Did you mean "control"'),
        ("b: 007", "b: control", 9, 21, "to itself"),
        ("b: 007", "b: no", 9, 5, "already a link"),
        ("  - {a: control, b: 007, latency: 60}\n", "", 6, 3, "disconnected"),
        ("memory: 400", "memroy: 400", 6, 25, 'Did you mean "memory"'),
        ("  007:", "  no:", 6, 3, "given twice"),
        ("role: meter", "role: meters", 11, 19, 'Did you mean "meter"'),
        ("  no: meter", "\tno: meter", 5, 1, "not tabs"),
        ("[control, no]", "[]", 13, 3, "Say where"),
    ],
)
def test_errors_point_into_the_file(old, new, line, column, words):
    error = refusal(TOPOLOGY.replace(old, new))
    assert (error.line, error.column) == (line, column)
    assert words in error.message


def test_json_errors_point_into_the_file_too():
    error = refusal('{"nodes": [\n\t{"name": "\\ud83d\\ude00 [x]", "cpu": 0}]}', "t.json")
    assert (error.line, error.column) == (2, 38)
    assert refusal('{"nodes": [,]}', "t.json").column == 12


@pytest.mark.parametrize("file", ["t.yaml", "t.json"])
@pytest.mark.parametrize(
    "text", ["", "[" * 100_000, "[1]", "\x00", '{"nodes": []}', "&a [*a]", "a: 1\n---\nb: 2"]
)
def test_nonsense_is_refused(text, file):
    assert refusal(text, file).place.file == file


def test_anchors_and_merges_work():
    topology = parse_topology(
        "nodes:\n  a: &big {cpu: 2, memory: 9}\n  b: {<<: *big, cpu: 4}\nlinks: [{a: a, b: b, latency: 1}]"
    )
    assert topology.nodes[1] == Node("b", 9, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    path = tmp_path / "t.yaml"
    path.write_bytes("nodes:\r\n  - Zürich\r\n".encode(encoding))
    assert load_topology(path).nodes == (Node("Zürich"),)


@pytest.mark.parametrize(
    ("name", "buses"), [("case33bw", 33), ("cigre_lv", 44), ("mv_oberrhein", 179), ("ieee_european_lv", 907)]
)
def test_bus_graphs_get_profiles_by_role(shared_data, name, buses):
    grid = shared_data / "topologies" / f"{name}.json"
    topology = parse_topology(
        f"grid: {grid}\nlink_defaults: {{latency: 2}}\nprofiles: {{load: {{memory: 7}}}}"
    )
    assert len(topology.nodes) == buses
    assert {node.role for node in topology.nodes if node.memory == 7} == {"load"}


def test_a_pandapower_network(tmp_path):
    def frame(columns, rows):
        table = {"columns": columns, "index": list(rows), "data": list(rows.values())}
        return {"_class": "DataFrame", "_object": json.dumps(table), "orient": "split"}

    tables = {
        "bus": frame(["in_service"], {0: [True], 1: [True], 5: [True], 6: [True], 7: [False]}),
        "ext_grid": frame(["bus"], {0: [0]}),
        "trafo": frame(["hv_bus", "lv_bus"], {0: [0, 1]}),
        "line": frame(
            ["from_bus", "to_bus", "length_km", "in_service"], {0: [1, 5, 2, True], 1: [0, 6, 1, False]}
        ),
        "switch": frame(["bus", "element", "et"], {0: [5, 6, "b"], 1: [6, 0, "l"], 2: [6, 7, "b"]}),
        "load": frame(["bus"], {0: [6]}),
    }
    (tmp_path / "net.json").write_text(json.dumps({"_class": "pandapowerNet", "_object": tables}))
    (tmp_path / "t.yaml").write_text("grid: net.json\nlink_defaults: {latency: 1, latency_per_km: 3}")
    topology = load_topology(tmp_path / "t.yaml")
    roles = {node.name: node.role for node in topology.nodes}
    assert roles == {"b0": "substation", "b1": "substation", "b5": "junction", "b6": "load"}
    assert set(topology.links) == {Link("b0", "b1", 1), Link("b1", "b5", 7), Link("b5", "b6", 1)}


@pytest.mark.parametrize(
    ("edges", "words"),
    [("[[a, b], [b, a]]", "cycle"), ("[[a, c]]", 'no operator or pin "c"'), ("[[a]]", "An edge is")],
)
def test_a_problems_edges_are_checked(edges, words):
    text = "nodes: [n]\noperators: {a: {time: 1, memory: 1}, b: {time: 1, memory: 1}}\npins: {}\nedges: "
    with pytest.raises(ProgramError, match=words) as raised:
        read_problem(parse_document(text + edges, "p.yaml"))
    assert raised.value.line == 4
