"""What a change of rules has done to the queries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Changes:
    """What became of each query's state when the plan changed."""

    kept: tuple[str, ...]
    reset: tuple[str, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
