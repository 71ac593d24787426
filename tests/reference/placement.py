"""Placement the slow way, on a problem as its file gives it: a checker, and enumeration of all placements."""

import itertools
from collections import Counter
from functools import cache

import networkx as nx

TOLERANCE = 1e-7


class Checker:
    def __init__(self, problem):
        self.problem = problem
        self.nodes = {node["name"]: node for node in problem["nodes"]}
        self.operators = {operator["name"]: operator for operator in problem["operators"]}
        self.graph = nx.Graph()
        self.graph.add_nodes_from(self.nodes)
        self.graph.add_edges_from((link["a"], link["b"], link) for link in problem["links"])
        self.links = cache(self._links)

    def _links(self, a, b):
        path = nx.dijkstra_path(self.graph, a, b, weight="latency")
        return [self.graph.edges[pair] for pair in itertools.pairwise(path)]

    def distance(self, a, b):
        return sum(link["latency"] for link in self.links(a, b))

    def time(self, name, where):
        return self.operators[name]["time"] / self.nodes[where[name]]["cpu"] if name in self.operators else 0

    def latency(self, name, where):
        feeders = [edge[0] for edge in self.problem["edges"] if edge[1] == name]
        arrivals = [self.latency(one, where) + self.distance(where[one], where[name]) for one in feeders]
        return max(arrivals, default=0) + self.time(name, where)

    def traffic(self, where):
        loads = Counter()
        for tail, head, *amount in self.problem["edges"]:
            for link in self.links(where[tail], where[head]):
                loads[link["a"], link["b"]] += sum(amount)
        return loads

    def cost(self, placement, objective="cost"):
        where = placement | self.problem["pins"]
        if objective == "slowest-path":
            return max(self.latency(name, where) for name in where)
        if objective == "traffic":
            return sum(self.traffic(where).values())
        edges = sum(self.distance(where[edge[0]], where[edge[1]]) for edge in self.problem["edges"])
        return edges + sum(self.time(name, where) for name in self.operators)

    def keeps_limits(self, placement):
        assert placement.keys() == self.operators.keys()
        where = placement | self.problem["pins"]
        for name, node in self.nodes.items():
            here = [operator for operator in self.operators.values() if where[operator["name"]] == name]
            if sum(operator["memory"] for operator in here) > node["memory"] + TOLERANCE:
                return False
            if sum(operator.get("load", 0) for operator in here) > node["cpu"] + TOLERANCE:
                return False
        for pair, load in self.traffic(where).items():
            if load > self.graph.edges[pair].get("bandwidth", load) + TOLERANCE:
                return False
        bounds = self.problem.get("latency_bounds", {})
        return all(self.latency(name, where) <= limit + TOLERANCE for name, limit in bounds.items())

    def valid_placements(self):
        for nodes in itertools.product(self.nodes, repeat=len(self.operators)):
            if self.keeps_limits(placement := dict(zip(self.operators, nodes, strict=True))):
                yield placement

    def optimum(self, objective="cost"):
        return min((self.cost(placement, objective) for placement in self.valid_placements()), default=None)
