"""The parts of the language, put together."""

from gridcep.sql import (
    alarms,
    contexts,
    lookups,
    queries,
    recognize,
    requirements,
    shapes,
    silence,
    situations,
    stream_joins,
    streams,
    windows,
)

LANGUAGE = (
    streams.EXTENSION
    | queries.EXTENSION
    | windows.EXTENSION
    | recognize.EXTENSION
    | requirements.EXTENSION
    | contexts.EXTENSION
    | lookups.EXTENSION
    | alarms.EXTENSION
    | situations.EXTENSION
    | shapes.EXTENSION
    | silence.EXTENSION
    | stream_joins.EXTENSION
)
