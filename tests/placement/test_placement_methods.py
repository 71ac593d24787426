import itertools
import json
import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.placement_problems import as_problem, generate
from gridcep.placement import milp
from gridcep.placement.conflicts import refusal
from gridcep.placement.costs import Costs
from gridcep.placement.options import Budget, Method, Objective
from gridcep.placement.relaxation import Relaxation
from gridcep.placement.report import report
from gridcep.placement.search import usable_nodes
from gridcep.placement.solve import solve
from tests.reference.placement import Checker

AMPLE = 200


def solved(description, method=Method.EXACT, budget=None, **changes):
    """The report, once the reference has checked it."""
    problem = replace(as_problem(description), **changes)
    result = report(problem, solve(problem, method, budget or Budget.of(AMPLE)))
    if result["cost"] is not None:
        checker = Checker(description)
        assert checker.keeps_limits(result["placement"])
        assert result["cost"] == pytest.approx(checker.cost(result["placement"], problem.objective))
    return result


def explanation(description):
    problem = as_problem(description)
    budget = Budget.of(AMPLE)
    return str(refusal(problem, solve(problem, Method.AUTO, budget), Method.AUTO, budget).message)


def awkward(seed):
    """Small, with loops, shared operators, two consumers and every kind of limit. No two routes tie."""
    chance = random.Random(seed)
    problem = generate(
        seed, chance.randint(3, 5), chance.randint(2, 4), dense=chance.random() < 0.6, fill=0.7
    )
    names = [node["name"] for node in problem["nodes"]]
    joined = {(link["a"], link["b"]) for link in problem["links"]}
    spare = [pair for pair in itertools.combinations(names, 2) if pair not in joined]
    problem["links"] += [
        {"a": a, "b": b} for a, b in chance.sample(spare, min(len(spare), chance.randint(0, 2)))
    ]
    for node in problem["nodes"]:
        node.update(memory=chance.choice([12, 20, 30, 45]), cpu=chance.choice([0.5, 1, 2, 3]))
    for link in problem["links"]:
        link["latency"] = chance.uniform(0.1, 4)
        if chance.random() < 0.3:
            link["bandwidth"] = chance.randint(5, 20)
    for operator in problem["operators"]:
        operator["load"] = chance.choice([0, 0, 0.4, 0.9])
    problem["pins"]["C2"] = chance.choice(names)
    problem["edges"].append([chance.choice(problem["operators"])["name"], "C2"])
    problem["edges"] = [[*edge, chance.randint(1, 9)] for edge in problem["edges"]]
    problem["latency_bounds"] = {end: chance.uniform(8, 28) for end in ("C1", "C2") if chance.random() < 0.4}
    return problem


def paper_example():
    resources = [(10, 0.5), (10, 0.5), (15, 0.5), (12, 0.5), (10, 0.5), (10, 0.5), (50, 1), (60, 3), (30, 2)]
    links = [(5, 6, 2), (3, 4, 2), (6, 8, 1), (4, 7, 2), (7, 8, 1), (8, 9, 0.5), (1, 7, 2), (2, 7, 2)]
    demands = [(8, 4), (12, 5), (10, 6), (20, 9)]
    return {
        "nodes": [{"name": f"n{i}", "memory": m, "cpu": c} for i, (m, c) in enumerate(resources, 1)],
        "links": [{"a": f"n{a}", "b": f"n{b}", "latency": latency} for a, b, latency in links],
        "operators": [{"name": f"o{i}", "memory": m, "time": t} for i, (m, t) in enumerate(demands, 1)],
        "pins": {"P1": "n5", "P2": "n3", "C1": "n9"},
        "edges": [["P1", "o1"], ["P2", "o2"], ["o1", "o3"], ["o2", "o3"], ["o3", "o4"], ["o4", "C1"]],
    }


def test_the_papers_worked_example_costs_31_5():
    problem = as_problem(paper_example())
    nodes = ("n6", "n4", "n8", "n8", "n5", "n3", "n9")
    placement = np.array([problem.network.index[node] for node in nodes])
    assert problem.admits(placement)
    assert problem.cost(placement) == 31.5


def test_the_papers_example_has_a_better_placement():
    result = solved(paper_example())
    assert result["status"] == "optimal"
    assert result["cost"] == pytest.approx(Checker(paper_example()).optimum()) == pytest.approx(16.5)


@pytest.mark.parametrize("seed", range(90))
def test_exact_agrees_with_enumeration(seed):
    objective = list(Objective)[seed % 3]
    optimum = Checker(awkward(seed)).optimum(objective)
    result = solved(awkward(seed), objective=objective)
    assert result["status"] == ("infeasible" if optimum is None else "optimal")
    assert result["cost"] == pytest.approx(optimum)


@pytest.mark.parametrize("seed", range(100, 160))
def test_the_program_alone_agrees_with_enumeration(seed):
    problem = replace(as_problem(awkward(seed)), objective=list(Objective)[seed % 3])
    optimum = Checker(awkward(seed)).optimum(problem.objective)
    allowed = usable_nodes(problem)
    if not allowed.any(axis=1).all():
        assert optimum is None
        return
    outcome = milp.solve_program(Costs.of(problem, allowed), allowed, Budget.of(AMPLE))
    assert outcome.bound == pytest.approx(np.inf if optimum is None else optimum, abs=1e-5)


@pytest.mark.parametrize("seed", range(25))
def test_no_placement_costs_less_than_the_relaxation_says(seed):
    problem, checker = as_problem(awkward(seed)), Checker(awkward(seed))
    placements = list(checker.valid_placements())
    if not placements:
        assert solved(awkward(seed), Method.AUTO)["status"] == "infeasible"
        return
    relaxation = Relaxation(Costs.of(problem, usable_nodes(problem)))
    for _ in range(30):
        relaxation.step(1.2 * checker.cost(placements[0]))
    bounds = relaxation.bounds_by_node()
    for placement in placements:
        nodes = [problem.network.index[node] for node in placement.values()]
        assert bounds[range(len(nodes)), nodes].max() <= checker.cost(placement) + 1e-9


@pytest.mark.parametrize("seed", range(200, 230))
def test_placing_again_moves_the_fewest_and_then_costs_least(seed):
    problem, checker, chance = as_problem(awkward(seed)), Checker(awkward(seed)), random.Random(seed)
    before = {name: chance.choice(list(checker.nodes)) for name in checker.operators}
    previous = {number: problem.network.index[node] for number, node in enumerate(before.values())}
    ranks = [(len(p.items() - before.items()), checker.cost(p)) for p in checker.valid_placements()]
    result = solved(awkward(seed), previous=previous)
    if ranks:
        assert (len(result["moved"]), result["cost"]) == pytest.approx(min(ranks))
    else:
        assert result["status"] == "infeasible"


@pytest.mark.parametrize("seed", range(20))
def test_greedy_gives_a_valid_placement_or_claims_nothing(seed):
    assert solved(awkward(seed), Method.GREEDY)["status"] in ("feasible", "unknown")


@pytest.mark.parametrize("name", ["01", "03", "05", "07", "09", "11", "28", "29"])
def test_the_given_15_node_problems(shared_data, name):
    description = json.loads((shared_data / "placement" / f"{name}.json").read_text())
    for method in (Method.EXACT, Method.AUTO):
        result = solved(description, method)
        assert result["status"] == ("infeasible" if description["optimal_cost"] is None else "optimal")
        assert result["cost"] == pytest.approx(description["optimal_cost"], abs=1e-6)
    assert solved(description, Method.GREEDY)["cost"] == pytest.approx(description["greedy_cost"], abs=1e-6)


def test_fixed_work_gives_the_same_placement_and_beats_the_greedy():
    description = generate(1, 50, 70, fill=0.15)
    first, second = (solved(description, Method.AUTO, Budget.fixed_work()) for _ in range(2))
    assert first == second
    assert first["bound"] <= first["cost"] < solved(description, Method.GREEDY)["cost"]


def test_a_search_without_time_claims_no_proof():
    result = solved(generate(2, 50, 40, dense=True), Method.AUTO, Budget.of(0))
    assert result["status"] == "feasible"
    assert result["bound"] < result["cost"]


def two_nodes(**changes):
    return {
        "nodes": [{"name": "meter", "memory": 10, "cpu": 0.5}, {"name": "control", "memory": 10, "cpu": 2}],
        "links": [{"a": "meter", "b": "control", "latency": 40, "bandwidth": 1000}],
        "operators": [{"name": "a", "memory": 8, "time": 4}, {"name": "b", "memory": 8, "time": 8}],
        "pins": {"P": "meter", "C": "control"},
        "edges": [["P", "a", 100], ["a", "b", 100], ["b", "C", 100]],
    } | changes


def test_a_latency_beyond_reach_names_the_path():
    lines = explanation(two_nodes(latency_bounds={"C": 20})).splitlines()
    assert lines == [
        "C needs latency <= 20 ms, but the fastest path from meter to control takes 46 ms.",
        "It would work with latency <= 52 ms for C.",
    ]


def test_limits_that_conflict_only_together_are_all_named():
    assert explanation(two_nodes(latency_bounds={"C": 50})).splitlines() == [
        "No placement keeps all of these: latency <= 50 ms for C and the nodes' memory.",
        "It would work with latency <= 52 ms for C.",
        "It would work with memory of 16 on control (now 10).",
    ]


def test_too_little_bandwidth_or_cpu_is_explained():
    edges = [["P", "a", 5000], ["a", "b", 1500], ["b", "C", 3000]]
    assert "1.5 kbit/s between meter and control (now 1 kbit/s)" in explanation(two_nodes(edges=edges))
    operators = [{"name": name, "memory": 1, "time": 1, "load": 1.25} for name in "ab"]
    assert "CPU coefficient of 2.5 on control (now 2)" in explanation(two_nodes(operators=operators))
