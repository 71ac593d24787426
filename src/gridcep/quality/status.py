"""How the controller stands, ready for JSON."""

from typing import Any

from gridcep.model.time import to_datetime
from gridcep.quality.adverts import OFF
from gridcep.quality.controller import Controller
from gridcep.quality.knowledge import Feed, Kind, Knowledge, Sensor
from gridcep.quality.wording import policy_text


def describe(controller: Controller) -> dict[str, Any]:
    knowledge, totals = controller.knowledge, controller.totals

    def iso(time: int) -> str:
        return to_datetime(time, controller.plan.timezone).isoformat()

    sources = [_source(knowledge, sensor) for _, sensor in sorted(knowledge.sensors.items())]
    return {
        "energy_joules": totals.energy_joules + sum(source["energy_joules"] for source in sources),
        "power_mw": sum(source["power_mw"] for source in sources),
        "sources": sources,
        "policies": [_policy(controller, name) for name in controller.verdicts.queries],
        "switch_count": knowledge.switch_count,
        "switches": [
            {"time": iso(switch.time), "stream": switch.stream, "target": switch.target}
            | {
                "from": switch.old,
                "to": switch.new,
                "configuration": switch.configuration,
                "reason": switch.reason,
            }
            for switch in knowledge.switches
        ],
        "events": [
            vars(event) | {"time": iso(event.time), "kind": str(event.kind)} for event in knowledge.events
        ],
        "gate": {"admitted": totals.admitted, "held_back": totals.held_back},
    }


def _policy(controller: Controller, name: str) -> dict[str, Any]:
    query, proposal = controller.verdicts.queries[name], controller.verdicts.proposal(name)
    return {
        "query": name,
        "policy": policy_text(query),
        "priority": query.qos.priority or controller.plan.priorities[query.stage.id],
        "met": proposal is None,
        "cause": proposal and proposal.cause,
        "proposal": proposal and proposal.policy,
    }


def _source(knowledge: Knowledge, sensor: Sensor) -> dict[str, Any]:
    advert = sensor.advert
    feeds = knowledge.streams[advert.stream].feeds_of(advert)
    served = [feed for feed in feeds if feed.owner == advert.source]
    faults = {feed.distrust[advert.source].kind for feed in feeds if advert.source in feed.distrust}
    return {
        "name": advert.source,
        "stream": advert.stream,
        "state": _state(sensor, served, faults),
        "configuration": sensor.confirmed.configuration,
        "targets": [feed.target for feed in served if feed.target],
        "power_mw": sensor.power_mw,
        "energy_joules": sensor.energy_at(knowledge.now),
        "battery": sensor.battery,
        "degraded": Kind.DEGRADED in faults or any(feed.lapses for feed in served),
        "measured": served[0].measured if served else {},
    }


def _state(sensor: Sensor, served: list[Feed], faults: set[Kind]) -> str:
    if any(not feed.lost for feed in served):
        return "on"
    if faults - {Kind.DEGRADED}:
        return "unreachable"
    return "off" if sensor.ordered in (OFF, None) else "starting"
