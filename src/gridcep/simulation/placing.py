"""The deployment that a simulation runs: a saved one, or one placed by the start of the input."""

from collections.abc import Collection, Iterator
from itertools import chain

from gridcep.model.errors import Place, ProgramError, RequirementError
from gridcep.model.topology import Topology
from gridcep.placement.application import place_application
from gridcep.placement.deployment import Deployment
from gridcep.placement.fitting import fitted
from gridcep.plan.graph import Plan
from gridcep.runtime.demands import measure_demands
from gridcep.runtime.timeline import Arrival


def place_by_sample(
    plan: Plan, topology: Topology, arrivals: Iterator[list[Arrival]], wanted: Collection[str]
) -> tuple[Deployment, Iterator[list[Arrival]]]:
    """Also gives back the whole input. Times are not measured, or no two reports would be equal."""
    sampled = []

    def sample() -> Iterator[list[Arrival]]:
        for arrived in arrivals:
            sampled.append(arrived)
            yield arrived

    demands = measure_demands(plan, sample(), timed=False)
    whole = chain(sampled, arrivals)
    try:
        return place_application(plan, topology, demands=demands, wanted=wanted), whole
    except RequirementError:
        if not any(query.qos.shed for query in plan.queries):
            raise
    # The sample ran without bounds, and a query that sheds can do with less than it took there.
    return place_application(plan, topology, wanted=wanted), whole


def saved_placement(plan: Plan, topology: Topology, text: str, file: str) -> Deployment:
    deployment = fitted(Deployment.from_json(text, file), plan)
    nodes = {unit.node for unit in deployment.units} | {end.node for end in deployment.consumers}
    if unknown := nodes - topology.by_name.keys():
        raise ProgramError(f'The topology has no node "{min(unknown)}". Place again.', Place(file))
    return deployment
