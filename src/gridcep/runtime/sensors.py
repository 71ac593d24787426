"""What the drivers share in running the quality controller."""

from collections.abc import Iterable

from gridcep.model.errors import DataError, ProgramError
from gridcep.plan.graph import Plan
from gridcep.quality.adverts import Advert
from gridcep.quality.agents import with_agents
from gridcep.quality.controller import Actions, Controller
from gridcep.quality.models import Setup
from gridcep.quality.policies import marked


def supervised_plan(plan: Plan, setup: Setup) -> Plan:
    return with_agents(marked(plan), [advert.stream for advert in setup.adverts])


def advertise(controller: Controller, setup: Setup, adverts: Iterable[Advert], now: int) -> None:
    """A source of the topology file that does not fit the program is an error in that file."""
    for advert in adverts:
        try:
            controller.receive(advert, now)
        except DataError as error:
            raise ProgramError(error.message, setup.places.get(advert.source)) from None


def quality_events(actions: Actions) -> list[dict[str, object]]:
    """Rows of the built-in stream."""
    return [
        {"source": event.source, "kind": str(event.kind), "query": event.query, "detail": event.detail}
        for event in actions.events
    ]
