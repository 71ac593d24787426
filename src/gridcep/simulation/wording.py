"""A simulation's verdicts in words."""

from gridcep.placement.wording import figure
from gridcep.simulation.report import Report

VERDICT_WORDS = {True: "✓ met", False: "✗ broken", None: "? not measured"}


def verdict_lines(report: Report) -> list[str]:
    lines = []
    for verdict in report["requirements"]:
        wanted = f"{verdict['query']} {verdict['dimension']} <= {figure(verdict['bound'])} {verdict['unit']}"
        seen = "no timed result" if verdict["measured"] is None else f"worst {figure(verdict['measured'])}"
        lines.append(f"{VERDICT_WORDS[verdict['met']]:<9} {wanted} ({seen})")
    lines += _sensor_lines(report["quality"]) if "quality" in report else []
    if report["timed_events"] < report["events"]:
        share = report["timed_events"] / report["events"]
        lines.append(
            f"Calm stretches ran untimed: latencies come from {share:.1%} of the events. --exact times all."
        )
    return lines


def _sensor_lines(status: Report) -> list[str]:
    lines = [f"The sensors used {status['energy_joules']:,.1f} J, with {status['switch_count']:,} switches."]
    for policy in status["policies"]:
        if not policy["met"]:
            offer = f" Proposal: {' '.join(policy['proposal'].split())}" if policy["proposal"] else ""
            lines.append(f"At the end {policy['query']} is below quality: {policy['cause']}.{offer}")
    return lines
