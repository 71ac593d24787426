"""What has gone wrong in one unit of a live run, where an exception must not reach the other queries."""

from dataclasses import dataclass
from typing import Any

from gridcep.model.errors import Error
from gridcep.model.events import Batch
from gridcep.operators.contract import Operator

# Finding the events at fault takes a call for each, so a batch with many is given up whole.
_MOST_TRIES = 200


@dataclass
class Faults:
    # Why the unit has stopped, if it has.
    failure: str | None = None
    # The events that it has lost to a fault, and the last cause that did not stop it.
    dropped: int = 0
    last_error: str | None = None
    # Whether the receivers have yet to hear of the failure.
    is_news: bool = False
    has_new_error: bool = False

    def fail(self, cause: str, waiting: int) -> None:
        self.failure, self.is_news = cause, True
        self.dropped += waiting

    def describe(self, error: Exception) -> str:
        if isinstance(error, Error):
            return str(error)
        if isinstance(error, MemoryError):
            return "Memory ran out."
        # Late, since a run over files starts faster without it.
        import logging

        logging.getLogger(__name__).error("An operator has failed.", exc_info=error)
        return f"An internal error: {error!r}"

    def push_around(self, operator: Operator, batch: Batch) -> list[Batch]:
        """For an operator without state, which an error cannot damage: only the events at fault are lost."""
        results, pending, tries = [], [batch], 0
        while pending:
            part, tries = pending.pop(), tries + 1
            try:
                results += operator.push(part)
            except Error as error:
                if part.num_rows > 1 and tries < _MOST_TRIES:
                    pending += [part.slice(part.num_rows // 2), part.slice(0, part.num_rows // 2)]
                else:
                    self.dropped, self.last_error = self.dropped + part.num_rows, str(error)
                    self.has_new_error = True
        return results

    def status(self) -> dict[str, Any]:
        return {"failure": self.failure, "dropped": self.dropped, "last_error": self.last_error}

    def snapshot(self) -> dict[str, Any]:
        return self.status()
