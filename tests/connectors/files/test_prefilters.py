"""What a reader leaves out changes neither the results nor the counts."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from gridcep.connectors.files.input import FileInput
from gridcep.formats.parquet import Parquet
from gridcep.runtime.job import Job, run_embedded
from gridcep.sql.compile import parse

ROWS = 2_000
CONDITIONS = [
    "kind = 'rare'",
    "kind IN ('rare', 'zzz') AND v > 3",
    "kind IS NULL OR n BETWEEN 700 AND 720",
    "NOT (kind = 'usual') AND n + 1 > 5",
    "ts >= TIMESTAMP '2026-01-01 00:15:00' AND ts < TIMESTAMP '2026-01-01 00:16:00'",
    "900 = n OR v < 0",
    "kind = meter",
]
SILENCE = "SELECT meter, detection_time() AS at FROM SILENCE OF Few PARTITION BY meter FOR 1 MINUTE"


@pytest.fixture
def files(tmp_path, small_blocks):
    small_blocks(4_096)
    chance, n = np.random.default_rng(1), np.arange(ROWS)
    kinds = chance.choice(np.array(["usual", "rare", "m1", None]), ROWS, p=[0.91, 0.03, 0.03, 0.03])
    table = pa.table(
        {
            "ts": pa.array(1_767_225_600_000 + 1_000 * n, pa.timestamp("ms"), mask=n == 1_234),
            "meter": [f"m{number % 3}" for number in n],
            "kind": pa.array(kinds.tolist()),
            "n": n,
            "v": np.where(n % 50, chance.uniform(0, 9, ROWS), np.nan),
        }
    )
    pq.write_table(table, tmp_path / "e.parquet", row_group_size=200)
    pyarrow.csv.write_csv(table, tmp_path / "e.csv")
    return tmp_path


def run(sql, path, prefilters):
    job, results = Job(parse(sql), {"e": FileInput("e", [path])}, prefilters=prefilters), []

    def drive(plan, arrivals):
        results.clear()
        run_embedded(
            plan,
            arrivals,
            lambda query, batch: results.extend(batch.to_pylist() * (query is plan.queries[-1])),
        )

    job.run(drive)
    return (results, job.tally.accepted, job.tally.first_rejects), job.tally.filtered_out["e"]


@pytest.mark.parametrize("name", ["e.csv", "e.parquet"])
@pytest.mark.parametrize("condition", CONDITIONS)
def test_results_and_counts_are_the_same(files, name, condition):
    declared = "CREATE STREAM e (ts TIMESTAMP, meter TEXT, kind TEXT, n BIGINT, v DOUBLE);"
    sql = f"{declared} CREATE STREAM Few AS SELECT * FROM e WHERE {condition}; {SILENCE}"
    for text in (sql, sql.removesuffix(SILENCE)):
        (quick, left_out), (slow, none) = run(text, files / name, True), run(text, files / name, False)
        assert quick == slow
        assert slow[0] and slow[1] == ROWS - 1
        assert (left_out > ROWS // 2, none) == (True, 0)


def test_row_groups_outside_the_condition_are_not_read(files, monkeypatch):
    groups, chunks = [], Parquet.chunks

    def noting(self, wanted, size):
        groups.extend(self.stretches[0] if wanted else ())
        return chunks(self, wanted, size)

    monkeypatch.setattr(Parquet, "chunks", noting)
    (results, accepted, _), _ = run("SELECT v FROM e WHERE n = 901", files / "e.parquet", True)
    assert (len(results), accepted, groups) == (1, ROWS, [0, 4, 9])


def test_nothing_is_left_out_that_another_query_reads(files):
    sql = "CREATE STREAM A AS SELECT n FROM e WHERE n = 5; SELECT count(*) AS n FROM e"
    (results, _, _), left_out = run(sql, files / "e.parquet", True)
    assert (results[0]["n"], left_out) == (ROWS, 0)
