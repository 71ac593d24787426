"""The error that concerns one key alone."""

from gridcep.model.errors import DataError


class KeyFailure(DataError):
    """One key has passed a limit or failed a skip. The state of the others is sound."""
