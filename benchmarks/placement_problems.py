"""Seeded placement problems after the QoS paper's experiments: devices and operators of a few kinds."""

import json
import math
import random
from typing import Any

from gridcep.connectors.topology.documents import parse_document
from gridcep.connectors.topology.problem import read_problem
from gridcep.placement.problem import Problem

Json = dict[str, Any]

# Memory with CPU coefficient, and memory with time, from the paper's tables III and IV.
METERS = ((10, 0.5), (12, 0.5), (15, 0.5))
CONCENTRATORS = ((50, 1), (60, 3), (30, 2))
OPERATORS = ((8, 4), (12, 5), (10, 6), (20, 9))
LATENCIES = (0.5, 1, 1.5, 2, 3)


def generate(seed: int, nodes: int, operators: int, *, dense: bool = False, fill: float = 0.25) -> Json:
    """A tree of concentrators with meters as leaves. The operators need at most `fill` of all memory."""
    chance = random.Random(seed)
    inner = max(1, round(0.3 * nodes))
    network = {
        "nodes": [
            _node(f"n{i}", chance.choice(CONCENTRATORS if i < inner else METERS)) for i in range(nodes)
        ],
        "links": [
            {"a": f"n{chance.randrange(min(i, inner))}", "b": f"n{i}", "latency": chance.choice(LATENCIES)}
            for i in range(1, nodes)
        ],
    }
    meters = [f"n{i}" for i in range(inner, nodes)]
    return _with_memory(network | _application(chance, operators, meters, "n0", dense), fill)


def on_grid(seed: int, grid: Json, operators: int, *, fill: float = 0.1) -> Json:
    """On a bus graph: loads are meters, and the consumer is at the first substation."""
    chance = random.Random(seed)
    kinds = {"substation": CONCENTRATORS[1:2], "junction": CONCENTRATORS, "load": METERS}
    network = {
        "nodes": [_node(bus["name"], chance.choice(kinds[bus["role"]])) for bus in grid["nodes"]],
        "links": [{"a": x["a"], "b": x["b"], "latency": chance.choice(LATENCIES)} for x in grid["links"]],
    }
    loads = [bus["name"] for bus in grid["nodes"] if bus["role"] == "load"]
    head = next(bus["name"] for bus in grid["nodes"] if bus["role"] == "substation")
    return _with_memory(network | _application(chance, operators, loads, head, dense=False), fill)


def as_problem(description: Json) -> Problem:
    return read_problem(parse_document(json.dumps(description), "problem.json"))


def _node(name: str, kind: tuple[int, float]) -> Json:
    return {"name": name, "memory": kind[0], "cpu": kind[1]}


def _application(chance: random.Random, size: int, meters: list[str], head: str, dense: bool) -> Json:
    """Operators that merge towards one consumer; if `dense`, their results are also shared."""
    names = [f"o{i + 1}" for i in range(size)]
    producers = max(1, round(0.4 * size))
    edges = [[f"P{i + 1}", name] for i, name in enumerate(names[:producers])]
    loose = names[:producers]
    for position in range(producers, size):
        merges_left, operators_left = len(loose) - 1, size - position
        count = 2 if chance.random() * operators_left < merges_left else 1
        edges += [[loose.pop(chance.randrange(len(loose))), names[position]] for _ in range(count)]
        loose.append(names[position])
    edges += [[name, "C1"] for name in loose]
    for _ in range(size + size // 4 if dense and size > 1 else 0):
        if (edge := [names[i] for i in sorted(chance.sample(range(size), 2))]) not in edges:
            edges.append(edge)
    kinds = [chance.choice(OPERATORS) for _ in names]
    return {
        "operators": [{"name": n, "memory": m, "time": t} for n, (m, t) in zip(names, kinds, strict=True)],
        "pins": {f"P{i + 1}": chance.choice(meters) for i in range(producers)} | {"C1": head},
        "edges": edges,
    }


def _with_memory(problem: Json, fill: float) -> Json:
    needed, present = (sum(part["memory"] for part in problem[key]) for key in ("operators", "nodes"))
    for node in problem["nodes"]:
        node["memory"] = math.ceil(node["memory"] * max(1, needed / present / fill))
    return problem
