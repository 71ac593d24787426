"""Counts and reports what a server loses, the clocks that are off, and the queries and keys that fail."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gridcep.formats.writers import json_lines
from gridcep.model.events import SOURCE_POSITIONS, seqs, times
from gridcep.model.time import SECOND, format_duration
from gridcep.node.incidents import Incidents
from gridcep.node.lateness import Late
from gridcep.plan.graph import Plan
from gridcep.runtime.live.intake import Admission, Intake, side_row
from gridcep.runtime.live.losses import Losses
from gridcep.runtime.live.reports import BurstLog
from gridcep.runtime.mishaps import Mishaps, listed

Row = dict[str, Any]


class LossMonitor:
    """`position_of` gives an event's position in its stream's intake, by its SEQ."""

    def __init__(self, position_of: Callable[[str, int], int | None]) -> None:
        self.losses = Losses()
        self._position_of = position_of
        self._incidents = Incidents()
        self._has_looked = False
        self._lasting: list[str] = []
        self._set_aside = BurstLog(
            "More events are set aside. For a minute, only the side streams show them."
        )
        self._faults = BurstLog("There are more faults. For a minute, only the status shows them.")
        self._clocks = BurstLog(
            "More clocks are off. For a minute, only the status and ClockFaults show them."
        )

    @property
    def has_failures(self) -> bool:
        return bool(self._lasting)

    def adopt(self, plan: Plan) -> None:
        self.mishaps, self._timezone = Mishaps(plan), plan.timezone

    def stopped(self) -> list[str]:
        """The queries that a failure has stopped."""
        return self.mishaps.queries(self._incidents.failures)

    def problems(self, clock: int) -> list[str]:
        """May be called from any thread."""
        return [*self._lasting, *filter(None, [self.losses.problem(clock)])]

    def note_step(self, admissions: Sequence[Admission], faults: Sequence[Row], clock: int) -> None:
        for admission in admissions:
            counts = admission.counts
            self.losses.add(
                clock, counts.accepted + counts.late + admission.ahead, counts.late + admission.ahead
            )
            self._set_aside.warn(map(_set_aside, (*admission.rejects, *admission.late)), clock)
        self._clocks.warn(map(_clock_fault, faults), clock)

    def note_work(self, incidents: Incidents, intakes: Mapping[str, Intake], clock: int) -> list[Row]:
        """Gives rows for the stream of late events."""
        before, self._incidents = self._incidents, incidents
        self._faults.warn(self.mishaps.failures(before, incidents), clock)
        self._faults.warn(self.mishaps.keys_set_aside(before, incidents), clock)
        self._lasting = list(self.mishaps.problems(incidents))
        rows = [row for late in incidents.late for row in self._rows(late, intakes, clock)]
        # What a checkpoint brought was lost before.
        dropped = max(0, incidents.dropped - before.dropped) if self._has_looked else 0
        self._has_looked = True
        self.losses.add(clock, 0, len(rows) + dropped)
        self._set_aside.warn(map(_set_aside, rows), clock)
        return rows

    def _rows(self, late: Late, intakes: Mapping[str, Intake], clock: int) -> Iterator[Row]:
        """An event that several rules lose is given once. Without its message, the rule's own view serves."""
        own = [intake for name in sorted(late.streams) if (intake := intakes.get(name.casefold()))]
        name = listed(sorted(late.streams) or self.mishaps.queries([late.stage]))
        positions = (seqs(late.events) % SOURCE_POSITIONS).tolist()
        lines = json_lines(late.events, self._timezone)
        for seq, time, line, cause in zip(
            positions, times(late.events).tolist(), lines, self.mishaps.late_causes(late), strict=True
        ):
            stream, found, received = name, ("", b""), clock
            for intake in own:
                position = self._position_of(intake.source.name, seq)
                if position is not None and (len(late.streams) == 1 or intake.has_recent(position, time)):
                    stream, found = intake.source.name, intake.set_late(position)  # type: ignore[assignment]
                    # Its row must be the same when a recovery finds it late again.
                    received = recalled.received if (recalled := intake.recall(position)) else clock
                    break
            if found is not None:
                yield side_row(
                    received, stream, "late", found[0] or "an earlier step", cause, found[1] or line
                )


def _set_aside(row: Row) -> str:
    return f"{row['stream']}: {row['kind']} event from {row['origin']}: {row['cause']}"


def _clock_fault(row: Row) -> str:
    if row["fault"] == "recovered":
        return f"{row['stream']}: {row['device']} is in step with the fleet again."
    amount = format_duration(round(row["seconds"]) * SECOND)
    side = "ahead of" if row["fault"] == "ahead" else "behind"
    return f"{row['stream']}: {row['device']} is {amount} {side} the fleet."
