"""The parts of the language, put together."""

from gridcep.sql import queries, recognize, requirements, streams, windows

LANGUAGE = (
    streams.EXTENSION | queries.EXTENSION | windows.EXTENSION | recognize.EXTENSION | requirements.EXTENSION
)
