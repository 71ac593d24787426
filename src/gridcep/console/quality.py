"""Routes that show the quality controller, and answer its proposals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, HTTPException

from gridcep.console.calls import answer, require_intake
from gridcep.model.errors import ProgramError
from gridcep.plan.graph import Query
from gridcep.quality.controller import Controller
from gridcep.quality.verdicts import Proposal
from gridcep.quality.wording import with_policy
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.rules import Rules, running_query
from gridcep.runtime.live.server import Server
from gridcep.runtime.live.supervision import Supervision


@dataclass
class Revision:
    # What follows the word QUALITY.
    policy: str


def routes(server: Server) -> APIRouter:
    router = APIRouter(prefix="/quality", tags=["Quality"])

    def supervision() -> Supervision:
        if not isinstance(server.supervisor, Supervision):
            raise HTTPException(
                404, "This server controls no sensors. Start it with --sensors and --commands."
            )
        return server.supervisor

    async def edit(name: str, change: Callable[[Rules, Query, Controller], Rules]) -> Changes:
        supervisor = supervision()
        require_intake(server)
        return await answer(
            server.edit(
                lambda rules: change(rules, running_query(server.pipeline.plan, name), supervisor.controller)
            )
        )

    @router.get("")
    async def quality_status() -> dict[str, Any]:
        """Sources and their energy, policies with any proposals, and the latest switches and events."""
        return await answer(server.ask(supervision().status))

    @router.post("/{query:path}/accept")
    async def accept_proposal(query: str) -> Changes:
        """Makes the proposal the query's policy. 409 if there is none."""
        return await edit(query, _accept)

    @router.post("/{query:path}/withdraw")
    async def withdraw_query(query: str) -> Changes:
        """Removes a query whose policy cannot be met. 409 if it can."""
        return await edit(query, _withdraw)

    @router.put("/{query:path}")
    async def revise_policy(query: str, revision: Revision) -> Changes:
        """The query keeps its state."""
        if not revision.policy.strip():
            raise ProgramError(
                "The policy is empty. To have none, replace the rule without its QUALITY clause."
            )
        return await edit(query, lambda rules, found, _: _revised(rules, found, revision.policy))

    return router


def _revised(rules: Rules, query: Query, policy: str) -> Rules:
    return rules.put(with_policy(query.text, policy))


def _accept(rules: Rules, query: Query, controller: Controller) -> Rules:
    proposal = _proposal(query, controller)
    if proposal.policy is None:
        raise HTTPException(409, f"No policy would help {query.name}: {proposal.cause}.")
    return _revised(rules, query, proposal.policy)


def _withdraw(rules: Rules, query: Query, controller: Controller) -> Rules:
    _proposal(query, controller)
    return rules.remove(query.name)


def _proposal(query: Query, controller: Controller) -> Proposal:
    proposal = controller.verdicts.proposal(query.name) if query.quality else None
    if proposal is None:
        raise HTTPException(409, f"Nothing is proposed for {query.name}: it has no policy that is not met.")
    return proposal
