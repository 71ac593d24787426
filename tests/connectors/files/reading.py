"""Reads files as the batch driver does, starting again on Reread."""

from dataclasses import dataclass

import pyarrow as pa

from gridcep.connectors.files.input import FileInput, Reread
from gridcep.formats.options import ReadOptions
from gridcep.formats.values.conversion import find_name
from gridcep.model.events import SEQ, TIME
from gridcep.plan.basic import Source


@dataclass
class Reading:
    table: pa.Table
    rejects: list
    passes: int

    def __getitem__(self, name):
        return self.table[name].to_pylist()

    @property
    def types(self):
        return {field.name: field.type for field in self.table.schema if field.name not in (TIME, SEQ)}

    @property
    def rows(self):
        return list(zip(*(self[name] for name in self.types), strict=True))

    @property
    def rejected_lines(self):
        return [reject.place.line for reject in self.rejects]


def read(paths, time=None, *, declared=None, use=None, real_time=True, key=(), **options):
    files = FileInput("events", paths if isinstance(paths, list) else [paths], ReadOptions(**options))
    try:
        for passes in range(1, 5):
            schema = pa.schema(declared) if declared else files.schema(time, real_time and bool(time))
            source = Source(
                name="events",
                columns=tuple(field for field in schema if use is None or field.name in use),
                time_column=time and find_name(time, schema.names),
                declared=bool(declared),
                is_table=bool(key),
                key=key,
            )
            rejects = []
            try:
                batches = list(files.batches(source, rejects.append))
            except Reread:
                continue
            return Reading(pa.Table.from_batches(batches, source.input_schema), rejects, passes)
        raise AssertionError("the input was read again and again")
    finally:
        files.close()
