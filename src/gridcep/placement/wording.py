"""Figures as messages, tables and pictures show them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def figure(value: float) -> str:
    return f"{value:,.3f}".rstrip("0").rstrip(".") if abs(value) >= 0.1 else f"{value:.3g}"


def at_least(value: float) -> float:
    """Rounded up to what `figure` shows, so that a value given as advice does work."""
    return math.ceil(value * 1000 - 1e-7) / 1000


def bandwidth(bps: float, *, round_up: bool = False) -> str:
    prefix, scale = next((unit for unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if bps >= unit[1]), ("", 1))
    return f"{figure(at_least(bps / scale) if round_up else bps / scale)} {prefix}bit/s"


def listed(items: Sequence[str], most: int = 4) -> str:
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def verdict(report: Mapping[str, Any]) -> str:
    """A report's cost, and how far from the best it can be."""
    name, unit = _MEASURES[report["objective"]]
    cost, bound = report["cost"], report["bound"]
    if report["status"] == "optimal":
        return f"{name} {unit(cost)}, proven optimal."
    if not (bound and cost):
        return f"{name} {unit(cost)}, not proven optimal."
    return f"{name} {unit(cost)}; none is below {unit(bound)} (a gap of {(cost - bound) / cost:.1%})."


_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "cost": ("Cost", figure),
    "slowest-path": ("Slowest path", lambda ms: f"{figure(ms)} ms"),
    "traffic": ("Traffic", bandwidth),
}
