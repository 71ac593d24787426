"""What the server tells its operator."""

import logging
from collections.abc import Sequence

from gridcep.connectors.output import printable
from gridcep.model.time import BEGINNING, SECOND
from gridcep.runtime.embedded import Changes
from gridcep.runtime.live.intake import Admission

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
        parts.append(f"{len(changes.kept)} unchanged queries keep their state.")
    elif changes.kept:
        parts.append(f"Unchanged, with state kept: {', '.join(changes.kept)}.")
    return " ".join(parts) or "There are no queries."


class SetAsideLog:
    """Shows the first few rejected and late events of each minute. The side streams have them all."""

    def __init__(self) -> None:
        self._since = BEGINNING
        self._shown = 0

    def note(self, admissions: Sequence[Admission], clock: int) -> None:
        for admission in admissions:
            for row in (*admission.rejects[:_LINES_IN_A_BURST], *admission.late[:_LINES_IN_A_BURST]):
                if clock - self._since > _QUIET_BETWEEN_BURSTS:
                    self._since, self._shown = clock, 0
                self._shown += 1
                if self._shown <= _LINES_IN_A_BURST:
                    line = f"{row['stream']}: {row['kind']} event from {row['origin']}: {row['cause']}"
                    _log.warning("%s", printable(line[:500]))
                elif self._shown == _LINES_IN_A_BURST + 1:
                    _log.warning("More events are set aside. For a minute, only the side streams show them.")
