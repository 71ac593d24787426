"""What the server tells its operator."""

import logging
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import msgspec

from gridcep.formats.values.conversion import find_name
from gridcep.formats.values.events import stored_fields
from gridcep.formats.writers import printable
from gridcep.model.time import BEGINNING, SECOND
from gridcep.plan.graph import Plan
from gridcep.plan.warnings import live_warnings
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.assumptions import declaration
from gridcep.runtime.live.rules import Rules, undeclared

_log = logging.getLogger(__name__)

_NAMES_SHOWN = 10
_LINES_IN_A_BURST = 10
_QUIET_BETWEEN_BURSTS = 60 * SECOND


def describe_changes(changes: Changes) -> str:
    groups = {
        "Added": changes.added,
        "Removed": changes.removed,
        "Changed, so their state is reset": changes.reset,
    }
    parts = [f"{label}: {', '.join(names)}." for label, names in groups.items() if names]
    if len(changes.kept) > _NAMES_SHOWN:
        parts.append(f"{len(changes.kept)} queries keep their state.")
    elif changes.kept:
        parts.append(f"State kept: {', '.join(changes.kept)}.")
    return " ".join(parts) or "There are no queries."


def report_recovery(folder: Path, entries: int, rules: Rules) -> None:
    _log.info("Recovered from %s. Journal entries after its checkpoint: %d.", folder, entries)
    if rules.edits:
        _log.info("Changed while running, and so not as in %s: %s.", rules.file, ", ".join(rules.edits))


def report_assumptions(plan: Plan, rules: Rules) -> None:
    if (source := undeclared(plan)) is None:
        return
    if rules.awaited(plan) is not None:
        _log.info("%s is not declared, so its first good event will settle its columns.", source.name)
        return
    if stored_fields(source):
        advice = f"Other fields are ignored. To pin or correct this, put it in {rules.file}"
        _log.warning("Assuming these columns. %s:\n  %s", advice, printable(declaration(source)))
    if (doubt := doubt_about_columns(plan, rules)) is not None:
        _log.warning("%s", printable(doubt))


def doubt_about_columns(plan: Plan, rules: Rules) -> str | None:
    """Names those that the queries read of an undeclared stream, and that its first good event lacked."""
    if (source := undeclared(plan)) is None or rules.awaited(plan) is not None:
        return None
    event = msgspec.json.decode(rules.samples[source.name.casefold()])
    names = (field.name for field in stored_fields(source))
    unseen = ", ".join(name for name in names if event.get(find_name(name, event)) is None)
    return f"The first event had no value for {unseen}. Check the spelling and the type." if unseen else None


def warn_of_unbounded_state(plan: Plan, queries: Sequence[str]) -> None:
    for message in live_warnings(plan, queries):
        _log.warning("%s", message)


class BurstLog:
    """Shows the first few lines of each minute."""

    def __init__(self, more: str) -> None:
        self._more = more
        self._since = BEGINNING
        self._shown = 0

    def warn(self, lines: Iterable[str], clock: int) -> None:
        for line in islice(lines, _LINES_IN_A_BURST + 1):
            if clock - self._since > _QUIET_BETWEEN_BURSTS:
                self._since, self._shown = clock, 0
            self._shown += 1
            if self._shown <= _LINES_IN_A_BURST:
                _log.warning("%s", printable(line[:500]))
            elif self._shown == _LINES_IN_A_BURST + 1:
                _log.warning("%s", self._more)
