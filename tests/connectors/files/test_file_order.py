import random

import pyarrow as pa
import pytest

from gridcep.connectors.files import sorting
from gridcep.model.errors import DataError
from gridcep.model.events import PRODUCER, TIME
from gridcep.model.time import BEGINNING
from gridcep.model.types import BIGINT, TEXT
from tests.connectors.files.reading import read


@pytest.mark.parametrize("memory", [1, 3000, 1 << 20])
def test_sorting_is_stable_however_much_spills(monkeypatch, memory):
    monkeypatch.setattr(sorting, "_FAN_IN", 4)
    rng = random.Random(memory)
    rows = [{TIME: rng.randrange(40), "position": n} for n in range(6000)]
    batches = pa.Table.from_pylist(rows).to_batches(97)
    result = pa.Table.from_batches(sorting.sort_by_time(batches, memory))
    assert result.to_pylist() == sorted(rows, key=lambda row: row[TIME])


def test_files_merge_by_time_then_file_then_position(save, small_blocks, tmp_path):
    small_blocks()
    for meter in "ab":
        save("n,v\n" + "".join(f"{n // 2},{n}\n" for n in range(200)), f"{meter}.csv")
    declared = [("n", BIGINT), ("v", BIGINT), (PRODUCER, TEXT)]
    result = read(str(tmp_path / "*.csv"), "n", declared=declared, sort_memory=2000)
    assert result.rows == sorted(
        ((n // 2, n, meter) for meter in "ab" for n in range(200)), key=lambda row: row[0]
    )
    assert (result["$seq"], result.passes) == (list(range(400)), 2)


def test_a_sorted_file_is_read_once(save, small_blocks):
    small_blocks()
    assert read(save("n\n" + "".join(f"{n}\n" for n in range(900))), "n", real_time=False).passes == 1


def test_columns_are_matched_by_name_across_files(save):
    result = read([save("n,v\n1,2\n"), save('{"V": 2.5, "N": 2, "extra": "x"}\n')])
    assert result.rows == [(1, 2.0, None), (2, 2.5, "x")]


def test_a_table_holds_from_the_beginning_and_refuses_a_repeated_key(save):
    assert read(save("meter,v\nm1,1\nm2,2\n"), key=("meter",))[TIME] == [BEGINNING] * 2
    with pytest.raises(DataError, match=r':5: .*meter "m1", at line 2'):
        read(save("meter,v\nm1,1\nm2,2\n\nm1,3\n"), key=("meter",))
