"""Reads all of an input, as a query over all its columns would, and says what it found."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from gridcep.connectors.files.input import FileInput, Reread
from gridcep.formats.printing import plain_text
from gridcep.formats.values.times import JOINED_TIME
from gridcep.model.errors import DataError
from gridcep.model.events import Reject, times
from gridcep.model.types import NULL, TEXT, TIMESTAMP, type_name
from gridcep.plan.basic import Source
from gridcep.runtime.live.assumptions import declaration

_SHOWN_REJECTS = 10


def inspect_input(opened: FileInput) -> tuple[dict[str, Any], DataError | None]:
    """With the question, if any, that a flag must settle before the rows can be read."""
    opened.schema()
    opened.settle()
    source, doubt = _source(opened), None
    found: dict[str, Any] = {"rows": None, "set_aside": [], "span": [], "examples": {}}
    while found["rows"] is None and doubt is None:
        try:
            found = _read(opened, source)
        except Reread:
            source = _source(opened)
        except DataError as error:
            doubt = error
    time = None
    if source.time_column is not None:
        zone = opened.zone_of(source.time_column)
        first, last = plain_text(pa.array(found["span"] or [None] * 2, TIMESTAMP), zone).to_pylist()
        time = {"column": source.time_column, "zone": zone, "first": first, "last": last}
    columns = [
        {"name": each.name, "type": type_name(each.type), "example": found["examples"].get(each.name)}
        for each in source.columns
    ]
    others = len(opened.paths) - 1
    return {
        "file": str(opened.paths[0]) + (f" and {others:,} more" if others else ""),
        "layout": opened.facts,
        "time": time,
        "rows": found["rows"],
        "columns": columns,
        "set_aside": found["set_aside"],
        "notes": opened.notes,
        "declaration": declaration(source),
    }, doubt


def _source(opened: FileInput) -> Source:
    schema = opened.schema(None, needs_real_time=True)
    candidates = [each.name for each in schema if each.type == TIMESTAMP]
    time = JOINED_TIME if JOINED_TIME in candidates else next(iter(candidates), None)
    columns = tuple(each.with_type(TEXT) if each.type == NULL else each for each in schema)
    return Source(name=opened.name, columns=columns, time_column=time, declared=False)


def _read(opened: FileInput, source: Source) -> dict[str, Any]:
    shown: list[Reject] = []
    rejected = accepted = 0
    span: list[int] = []
    examples: dict[str, str] = {}

    def on_reject(reject: Reject) -> None:
        nonlocal rejected
        rejected += 1
        shown.extend([reject] * (rejected <= _SHOWN_REJECTS))

    for batch in filter(len, opened.batches(source, on_reject)):
        accepted += batch.num_rows
        span = [(span or times(batch).tolist())[0], int(times(batch)[-1])]
        for name in [each.name for each in source.columns if each.name not in examples]:
            if len(values := batch.column(name).drop_null().slice(0, 1)):
                examples[name] = plain_text(values, opened.zone_of(name))[0].as_py()
    rows = {"read": accepted + rejected, "rejected": rejected}
    return {"rows": rows, "set_aside": _described(shown), "span": span, "examples": examples}


def _described(rejects: Iterable[Reject]) -> list[dict[str, str]]:
    return [{"place": str(each.place), "cause": each.cause} for each in rejects]
