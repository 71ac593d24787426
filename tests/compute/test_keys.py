import random

import numpy as np
import pyarrow as pa
import pytest

from gridcep.compute.keys import KeyTable
from gridcep.model.errors import ProgramError
from gridcep.model.types import BIGINT, DOUBLE, NULL, TEXT
from tests.compute.samples import VALUES, as_batch, random_rows


@pytest.mark.parametrize("seed", range(25))
def test_the_table_behaves_as_a_dict(seed):
    chance = random.Random(seed)
    names = chance.sample(list(VALUES), chance.randint(1, 4))
    types = [VALUES[name][0] for name in names]
    table, known = KeyTable(types), {}
    for _ in range(25):
        rows = random_rows(chance, chance.choice([1, 5, 60]))
        columns, keys = as_batch(rows).select(names).columns, [tuple(row[n] for n in names) for row in rows]
        assert table.find(columns).tolist() == [known.get(key, -1) for key in keys]
        for key, slot in zip(keys, table.slots(columns).tolist(), strict=True):
            assert known.setdefault(key, slot) == slot < table.capacity
        assert len(set(known.values())) == len(known) == len(table)
        read_back = (array.to_pylist() for array in table.keys(list(known.values())))
        assert list(zip(*read_back, strict=True)) == list(known)
        table.release([known.pop(key) for key in list(known) if chance.random() < 0.3] * 2)
        assert table.live().tolist() == sorted(known.values())
        assert table.in_use(np.arange(table.capacity)).nonzero()[0].tolist() == sorted(known.values())


def test_spellings_do_not_run_together():
    left, right = pa.array(["ab", "a", "", None, "ab\0", "ab"]), pa.array(["", "b", "ab", "ab", "", None])
    assert KeyTable([TEXT, TEXT]).slots([left, right]).tolist() == [0, 1, 2, 3, 4, 5]


def test_the_word_that_marks_null_is_a_key_too():
    values = pa.array([-0x7A5B_3C1D_2E4F_6071, None, 0, 1])
    table = KeyTable([BIGINT])
    assert table.keys(table.slots([values])) == [values]


def test_equal_doubles_are_one_key():
    assert KeyTable([DOUBLE]).slots([pa.array([0.0, -0.0, np.nan, -np.nan])]).tolist() == [0, 0, 1, 1]


def test_no_columns_and_untyped_nulls_are_one_key():
    assert KeyTable([]).slots([], 3).tolist() == [0, 0, 0]
    assert KeyTable([NULL]).slots([pa.nulls(20)[17:]]).tolist() == [0, 0, 0]


def test_ever_new_keys_leave_memory_flat():
    table, sizes = KeyTable([TEXT]), []
    for turn in range(40):
        keys = pa.array([f"meter-{turn:02}-{i:04}" for i in range(5000)])
        slots = table.slots([keys])
        assert table.keys(slots) == [keys]
        table.release(slots)
        sizes.append(table.nbytes)
    assert max(sizes) < 100 * 5000


def test_nested_keys_are_refused():
    with pytest.raises(ProgramError, match=r"ARRAY\(TEXT\)"):
        KeyTable([pa.list_(TEXT)])
