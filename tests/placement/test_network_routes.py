import random

import networkx as nx
import numpy as np
import pytest

from gridcep.model.topology import Link, Node, Topology
from gridcep.placement.network import Network


@pytest.mark.parametrize("seed", range(30))
def test_routes_are_shortest_even_with_loops_of_no_latency(seed):
    chance = random.Random(seed)
    names = [f"n{i}" for i in range(chance.randint(2, 14))]
    graph = nx.Graph((name, chance.choice(names[:i])) for i, name in enumerate(names) if i)
    graph.add_edges_from(chance.sample(names, 2) for _ in range(chance.randint(0, 12)))
    for edge in graph.edges.values():
        edge["weight"] = chance.choice([0, 0, 0.1, 0.2, 0.3, 5])
    chance.shuffle(names)
    links = tuple(Link(*edge) for edge in graph.edges(data="weight"))
    network = Network(Topology(tuple(map(Node, names)), links))
    for a, lengths in nx.all_pairs_dijkstra_path_length(graph):
        for b, length in lengths.items():
            route, pair = network.route(a, b), (network.index[a], network.index[b])
            assert network.distance[pair] == pytest.approx(length) == network.latency[route].sum()
            assert network.hops[pair] == len(route)
            assert network.crossings(*np.array(pair)[:, None])[1].tolist() == route
