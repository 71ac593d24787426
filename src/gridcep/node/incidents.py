"""What has gone wrong in some units: the events that they have lost, and their failures."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gridcep.node.lateness import Late
from gridcep.node.unit import Unit
from gridcep.operators.contract import KeyFault


@dataclass
class Incidents:
    # Since the last time that they were asked for. An error cost a stage some events, and did not stop it.
    late: list[Late] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    # These go by the id of the stage: why it has stopped, and its keys that are set aside.
    failures: dict[str, str] = field(default_factory=dict)
    failed_keys: dict[str, list[KeyFault]] = field(default_factory=dict)
    # The events that were shed or lost to a fault, in all.
    dropped: int = 0

    @classmethod
    def take(cls, units: Iterable[Unit]) -> "Incidents":
        found = cls()
        for unit in units:
            stage, faults = unit.stage.id, unit.faults
            found.late += unit.feeder.late.take()
            found.dropped += unit.counts.shed + faults.dropped
            if faults.failure is not None:
                found.failures[stage] = faults.failure
            if faults.has_new_error:
                found.errors[stage], faults.has_new_error = faults.last_error or "", False
            if keys := unit.operator.key_faults():
                found.failed_keys.setdefault(stage, []).extend(keys)
                found.dropped += unit.operator.status()["set_aside"]
        return found

    def add(self, other: "Incidents") -> None:
        self.late += other.late
        self.failures |= other.failures
        self.errors |= other.errors
        self.dropped += other.dropped
        for stage, keys in other.failed_keys.items():
            self.failed_keys[stage] = [*self.failed_keys.get(stage, ()), *keys]
