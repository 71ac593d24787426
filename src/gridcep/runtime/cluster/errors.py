"""The error after which a deployment goes back to its last checkpoint."""

from gridcep.model.errors import DataError


class WorkerLost(DataError):
    """A worker has died or cannot be reached."""
