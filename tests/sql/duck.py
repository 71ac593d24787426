"""Gives one query to DuckDB and to gridcep: over a whole table, and live in random pieces with restores."""

import math
import warnings
from datetime import timedelta

import duckdb
import pyarrow as pa

import gridcep
from tests.sql.programs import START

COLUMNS = {
    "ts": (pa.timestamp("us", "UTC"), "TIMESTAMP"),
    "id": (pa.int64(), "BIGINT"),
    "k": (pa.string(), "TEXT"),
    "g": (pa.int64(), "BIGINT"),
    "v": (pa.float64(), "DOUBLE"),
    "n": (pa.int64(), "BIGINT"),
    "s": (pa.string(), "TEXT"),
}
_DUCK = duckdb.connect(config={"threads": 1})
_DUCK.execute("SET TimeZone = 'UTC'; SET integer_division = true")


def some(chance):
    return chance.choice([0, 1, 3, 20, 40, 40, 40, 40])


def events(chance, count=40, step=1, start=START):
    """In order of time, with ties, gaps and NULLs. `id` is unique, and does not follow the order of ties."""
    time, rows = 0, []
    for number in chance.sample(range(count), count):
        time += chance.choice([0, 0, 1, 1, 2, 7])
        rows.append(
            {
                "ts": start + timedelta(seconds=time * step),
                "id": number,
                "k": chance.choice(["a", "a", "b", "c", None]),
                "g": chance.choice([1, 2, None]),
                "v": chance.choice([None, -1.5, 0.0, 0.25, 2.0, 2.0, 7.5, chance.randrange(1000) / 8]),
                "n": chance.choice([None, None, -2, 0, 1, 3, 3, 10]),
                "s": chance.choice([None, "", "x", "y", "long enough to be no word"]),
            }
        )
    return pa.Table.from_pylist(rows, pa.schema([(name, kind) for name, (kind, _) in COLUMNS.items()]))


def declared(names):
    columns = ", ".join(f"{name} {kind}" for name, (_, kind) in COLUMNS.items())
    return "".join(f"CREATE STREAM {name} ({columns});\n" for name in names)


def from_duck(sql, timezone="UTC", **tables):
    """There each table also has `pos`, a row's position."""
    _DUCK.execute(f"SET TimeZone = '{timezone}'")
    for name, table in tables.items():
        _DUCK.register(name, table.append_column("pos", pa.array(range(table.num_rows), pa.int64())))
    return rows_of(_DUCK.sql(sql).to_arrow_table())


def from_files(sql, timezone="UTC", **tables):
    return rows_of(gridcep.query(declared(tables) + sql, timezone=timezone, **tables))


def from_engine(sql, chance, timezone="UTC", passing=400, **tables):
    """Gives all rows, and how many of them came once `passing` days had passed, before the input ended."""
    program, found = declared(tables) + sql, []

    def refuse(reject):
        raise AssertionError(f"{reject} in {sql}")

    def start(snapshot=None):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*gives no result while")
            engine = gridcep.Engine(program, timezone=timezone, snapshot=snapshot, on_reject=refuse)
        engine.subscribe("result", lambda table: found.extend(rows_of(table)))
        return engine

    engine = start()
    merged = sorted((time, name) for name, table in tables.items() for time in table["ts"].to_pylist())
    sent, restore_at = dict.fromkeys(tables, 0), chance.randrange(len(merged) + 1)
    while (done := sum(sent.values())) < len(merged):
        piece = merged[done : done + chance.choice([1, 2, 5, 20])]
        for name, table in tables.items():
            if count := sum(own == name for _, own in piece):
                engine.push(name, table.slice(sent[name], count))
                sent[name] += count
        if chance.random() < 0.3:
            engine.advance(piece[-1][0])
        if done <= restore_at < done + len(piece):
            engine = start(engine.snapshot())
    engine.advance((merged[-1][0] if merged else START) + timedelta(days=passing))
    early = len(found)
    engine.finish()
    return found, early


def check(sql, chance, duck=None, *, live=True, streams=None, timezone="UTC", **tables):
    """`duck` is the query as DuckDB spells it. `streams` says whether all rows must come before the end."""
    expected = from_duck(duck or sql, timezone, **tables)
    assert_same(from_files(sql, timezone, **tables), expected, sql)
    if live:
        found, early = from_engine(sql, chance, timezone, **tables)
        assert_same(found, expected, f"live: {sql}")
        assert streams is None or early == (len(found) if streams else 0), sql
    return expected


def assert_same(found, expected, sql):
    assert len(found) == len(expected), sql
    for row, wanted in zip(sorted(found, key=_rough), sorted(expected, key=_rough), strict=True):
        assert all(map(_is_close, row, wanted)) and len(row) == len(wanted), (sql, row, wanted)


def rows_of(table):
    columns = []
    for column in table.columns:
        if pa.types.is_decimal(column.type):
            column = column.cast(pa.float64())
        elif pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("us", "UTC"))
        columns.append(column.to_pylist())
    return list(zip(*columns, strict=True))


def _rough(row):
    return [f"{value + 1e-7:.4f}" if type(value) in (int, float) else repr(value) for value in row]


def _is_close(value, wanted):
    if isinstance(value, float) and isinstance(wanted, int | float):
        return math.isclose(value, wanted, rel_tol=1e-9, abs_tol=1e-7) or (
            value != value and wanted != wanted
        )
    return value == wanted
