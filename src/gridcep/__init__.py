"""Complex event processing for smart grids and IoT, with quality of service.

These three names are the whole public interface; every module below is private.
"""

from typing import TYPE_CHECKING

from gridcep.model.errors import Error

if TYPE_CHECKING:
    from gridcep.api import Engine, query

__all__ = ["Engine", "Error", "query"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that a command pays only for what it needs.
    if name in __all__:
        from gridcep import api

        return getattr(api, name)
    raise AttributeError(f"module 'gridcep' has no attribute {name!r}")
