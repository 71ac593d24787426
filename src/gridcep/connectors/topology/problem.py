"""Reads a placement problem: a network with bare operators, pins and edges, as in the QoS paper."""

from dataclasses import replace
from graphlib import CycleError
from pathlib import Path

from gridcep.connectors.topology.documents import read_document
from gridcep.connectors.topology.network import named_entries, read_network
from gridcep.model.document import BITS_PER_SECOND, EVENTS, MILLISECONDS, Entry
from gridcep.model.errors import ProgramError
from gridcep.placement.network import Network
from gridcep.placement.problem import Bound, Capacity, Edge, Problem, Task


def load_problem(path: Path) -> Problem:
    return read_problem(read_document(path))


def read_problem(root: Entry) -> Problem:
    """Other keys at the top, such as a known optimum, are ignored."""
    if "operators" not in root.mapping():
        raise root.error('A problem needs "operators". For an application: place APP.sql --topology FILE.')
    for key in ("pins", "edges"):
        if key not in root.mapping():
            raise root.error(f'"{key}" is missing here.')
    sections = root.mapping()
    network = Network(read_network(root))
    tasks = {
        name: _operator(name, entry) for name, _, entry in named_entries(sections["operators"], "an operator")
    }
    entries = sections["edges"].items()
    # The greedy takes producers in order, and the keys of a JSON object have none: the edges give it.
    senders = [part.text() for entry in entries for part in entry.items()[:1]]
    pins = sections["pins"].mapping()
    for name in dict.fromkeys([*filter(pins.__contains__, senders), *pins]):
        pin = network.index[pins[name].one_of(network.index, "node")]
        tasks[name] = replace(tasks.get(name, Task(name, is_operator=False)), pin=pin)
    if not tasks:
        raise sections["operators"].error("There is nothing to place.")
    numbers = {name: number for number, name in enumerate(tasks)}
    edges = tuple(_edge(entry, numbers) for entry in entries)
    bounds = _latency_bounds(sections["latency_bounds"], numbers) if "latency_bounds" in sections else ()
    problem = Problem(network, Capacity.of(network), tuple(tasks.values()), edges, bounds)
    _refuse_cycles(problem, entries)
    return problem


def _operator(name: str, entry: Entry) -> Task:
    keys = entry.fields(("name", "memory", "time", "load"), required=("memory", "time"))
    load = keys["load"].amount() if "load" in keys else 0.0
    return Task(name, keys["time"].amount(MILLISECONDS), keys["memory"].amount(EVENTS), load)


def _edge(entry: Entry, numbers: dict[str, int]) -> Edge:
    parts = entry.items()
    if len(parts) not in (2, 3):
        raise entry.error("An edge is [FROM, TO], or [FROM, TO, TRAFFIC].")
    tail, head = (numbers[part.one_of(numbers, "operator or pin")] for part in parts[:2])
    return Edge(tail, head, traffic_bps=parts[2].amount(BITS_PER_SECOND) if parts[2:] else 0.0)


def _latency_bounds(section: Entry, numbers: dict[str, int]) -> tuple[Bound, ...]:
    section.fields(numbers)
    return tuple(
        Bound(name, (numbers[name],), limit.amount(MILLISECONDS), limit.place)
        for name, limit in section.mapping().items()
    )


def _refuse_cycles(problem: Problem, entries: list[Entry]) -> None:
    try:
        _ = problem.order
    except CycleError as error:
        cycle = error.args[1]
        closing = next(i for i, edge in enumerate(problem.edges) if [edge.tail, edge.head] == cycle[-2:])
        names = " -> ".join(problem.tasks[task].name for task in cycle)
        raise ProgramError(f"The edges form a cycle: {names}.", entries[closing].place) from None
