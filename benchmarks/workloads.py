"""Seeded input files, made once and kept under benchmarks/output/."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

OUTPUT = Path(__file__).resolve().parent / "output"

_SEED = 2026
_CHUNK = 500_000
_START = np.datetime64("2026-01-01T00:00:00", "ms").astype(np.int64)


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The file of that name, which `write` makes if it is not there yet."""
    path = OUTPUT / name
    if not path.exists():
        OUTPUT.mkdir(exist_ok=True)
        partial = path.with_name(f"{os.getpid()}-{name}")
        try:
            write(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return path


def cached_csv(name: str, tables: Iterable[pa.Table]) -> Path:
    """Give a generator, so that nothing is made for a file that exists."""

    def write(path: Path) -> None:
        options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        with path.open("wb") as stream:
            for table in tables:
                if not stream.tell():
                    stream.write(",".join(table.column_names).encode() + b"\n")
                pyarrow.csv.write_csv(table, stream, options)

    return cached(name, write)


def app_file(name: str, sql: str) -> Path:
    OUTPUT.mkdir(exist_ok=True)
    path = OUTPUT / f"{name}.sql"
    path.write_text(sql)
    return path


def chunks(rows: int) -> Iterator[NDArray[np.int64]]:
    """The row numbers, a piece at a time."""
    return (np.arange(start, min(start + _CHUNK, rows)) for start in range(0, rows, _CHUNK))


def times(numbers: NDArray[np.int64]) -> pa.Array:
    """Rows are a millisecond apart."""
    return pa.array(_START + numbers, pa.timestamp("ms"))


def meter_events(rows: int, meters: int = 10_000) -> Path:
    """96% readings, and 2% each of open covers and bad voltages."""

    def tables() -> Iterator[pa.Table]:
        chance = np.random.default_rng(_SEED)
        names = pa.array([f"m{number:05}" for number in range(meters)])
        kinds = pa.array(["reading", "cover_open", "bad_voltage"])
        for numbers in chunks(rows):
            kind = chance.choice(3, len(numbers), p=[0.96, 0.02, 0.02])
            yield pa.table(
                {
                    "ts": times(numbers),
                    "meter": names.take(chance.integers(meters, size=len(numbers))),
                    "kind": kinds.take(kind),
                    "voltage": chance.normal(np.where(kind == 2, 180, 230), 3).round(1),
                }
            )

    return cached_csv(f"meters-{meters}-{rows}.csv", tables())


def random_walks(rows: int, walks: int = 1_000) -> Path:
    """The walks take turns, in an order that is shuffled once."""

    def tables() -> Iterator[pa.Table]:
        chance = np.random.default_rng(_SEED)
        names = pa.array([f"s{number:04}" for number in chance.permutation(walks)])
        cents = np.full(walks, 100_000)
        for numbers in chunks(rows):
            prices = np.empty(len(numbers), np.int64)
            for start in range(0, len(numbers), walks):
                turn = numbers[start : start + walks] % walks
                cents[turn] += chance.integers(-100, 101, len(turn))
                prices[start : start + walks] = cents[turn]
            yield pa.table({"ts": times(numbers), "sym": names.take(numbers % walks), "price": prices / 100})

    return cached_csv(f"walks-{walks}-{rows}.csv", tables())


def positive_values(rows: int) -> Path:
    tables = (pa.table({"ts": times(numbers), "v": numbers % 7 + 1}) for numbers in chunks(rows))
    return cached_csv(f"positive-{rows}.csv", tables)
