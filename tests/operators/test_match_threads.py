"""Threads change neither the results of a pattern nor their order."""

import random

import pyarrow as pa
import pytest

import gridcep
from gridcep.formats.parallel import Threads
from gridcep.model.errors import DataError
from gridcep.operators import match_threads
from gridcep.operators.match import MatchOperator
from gridcep.operators.match_threads import ThreadedMatchOperator
from tests.matcher.builders import events
from tests.matcher.test_random_patterns import Maker, any_pattern, long_attempts, with_gaps


@pytest.fixture
def crew():
    crew = Threads()
    yield crew
    crew.close()


def history(operator, batch, size):
    """All that a unit sees of the operator."""
    seen = []
    try:
        for start in range(0, batch.num_rows, size):
            seen += [
                row for results in operator.push(batch.slice(start, size)) for row in results.to_pylist()
            ]
            seen.append((operator.watermark(), operator.deadline(), operator.held()))
            seen += [row for results in operator.advance(operator.now) for row in results.to_pylist()]
        seen += [row for results in operator.finish() for row in results.to_pylist()]
    except DataError:
        return [*seen, "failed"]
    return [*seen, operator.progress(), operator.work]


def compare(make, seed, crew, count=120):
    """Says whether there were threads."""
    chance, (rule, _) = random.Random(seed), make(Maker(seed))
    crew.size = chance.choice([2, 4, 6])
    batch = events(
        chance.choices([0, 1, 2, 3, None], [4, 4, 4, 4, 1], k=count),
        times=sorted(chance.choices(range(count // 4), k=count)),
        keys=[str(chance.randrange(count // 12)) for _ in range(count)],
        tags=chance.choices(["A", "B", None], k=count),
    )
    threaded, size = ThreadedMatchOperator(rule, crew), count // chance.choice([1, 3, 5])
    assert history(threaded, batch, size) == history(MatchOperator(rule), batch, size), seed
    return bool(threaded._parts)


@pytest.mark.parametrize("make", [any_pattern, long_attempts, with_gaps])
def test_random_patterns(make, crew, monkeypatch):
    monkeypatch.setattr(match_threads, "_FEWEST_ROWS", 1)
    assert sum(compare(make, seed, crew) for seed in range(15)) > 3


def test_a_run_gives_the_same_on_any_number_of_cores(monkeypatch):
    chance, runs = random.Random(0), []
    rows = [(number // 100, chance.randrange(300), chance.random()) for number in range(30_000)]
    table = pa.table(list(zip(*rows, strict=True)), names=["ts", "k", "v"])
    table = table.set_column(0, "ts", table["ts"].cast(pa.timestamp("s")))
    sql = """SELECT * FROM e MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts MEASURES A.ts AS a, count(*) AS n
        PATTERN (A X* B) WITHIN 20 SECONDS DEFINE B AS B.v > A.v + 0.7)"""
    real = Threads.run
    monkeypatch.setattr(Threads, "run", lambda crew, tasks: runs.append(len(tasks)) or real(crew, tasks))

    def results(cores):
        monkeypatch.setattr(pa, "cpu_count", lambda: cores)
        return gridcep.query(sql, e=table)

    alone = results(1)
    assert alone.num_rows > 1000 and not runs
    assert results(3) == alone and set(runs) == {3}
