from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gridcep.formats.frames import conform, table_schema
from gridcep.model.errors import DataError, ProgramError
from gridcep.model.events import SEQ, TIME, visible
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, NULL, TEXT, TIMESTAMP
from gridcep.plan.basic import Source

NOON = datetime(2024, 1, 1, 12, tzinfo=UTC)
READING = (pa.field("ts", TIMESTAMP), pa.field("meter", TEXT), pa.field("v", DOUBLE), pa.field("n", BIGINT))


def events(data, columns=None, time=None, timezone="UTC", **source):
    rejects = []
    columns = columns or tuple(table_schema(data, time, time is not None))
    batch = conform(
        data, Source(name="e", columns=columns, time_column=time, **source), timezone, rejects.append, 10
    )
    return batch, rejects


def test_arrow_types_become_the_languages():
    table = pa.table(
        {
            "coded": pa.array(["a"]).dictionary_encode(),
            "view": pa.array(["007"], pa.string_view()),
            "large": pa.array(["1"], pa.large_string()),
            "small": pa.array([1], pa.uint8()),
            "single": pa.array([230.1], pa.float32()),
            "money": pa.array([Decimal("1.25")]),
            "nanos": pa.array([1704110400_000000999], pa.timestamp("ns", "Asia/Tokyo")),
            "nothing": pa.nulls(1),
            "nested": pa.array([{"xs": [1]}], pa.struct([("xs", pa.large_list(pa.int16()))])),
        }
    )
    assert table_schema(table).types[:8] == [TEXT, TEXT, TEXT, BIGINT, DOUBLE, DOUBLE, TIMESTAMP, NULL]
    row = visible(events(table)[0]).to_pylist()[0]
    assert list(row.values()) == ["a", "007", "1", 1, 230.1, 1.25, NOON, None, {"xs": [1]}]


def test_pandas_index_gaps_and_mixed_objects():
    frame = pd.DataFrame(
        {"v": [1.5, np.nan], "kind": pd.Categorical(["a", None]), "mixed": [2, "?"], "ok": [True, pd.NA]},
        index=pd.DatetimeIndex(["2024-01-01 13:00", "2024-01-01 13:00"], name="ts"),
    )
    batch, _ = events(frame, time="ts", timezone="Europe/Paris")
    assert visible(batch).to_pydict() == {
        "ts": [NOON, NOON],
        "v": [1.5, None],
        "kind": ["a", None],
        "mixed": [2, None],
        "ok": [True, None],
    }


def test_polars_text_stays_text_unless_it_is_the_time():
    frame = pl.DataFrame({"ts": ["2024-01-01T12:00:00Z"], "also": ["2024-01-01T12:00:00Z"], "ok": [True]})
    assert table_schema(frame.lazy(), "TS").types == [TIMESTAMP, TEXT, BOOLEAN]
    assert events(frame, time="ts")[0]["ts"].to_pylist() == [NOON]


@pytest.mark.parametrize("copies", [1, 100])
def test_a_bad_value_rejects_only_its_own_dict(copies):
    records = [
        {"ts": NOON, "meter": 7, "v": "1.5", "n": 2.0},
        {"ts": "noon"},
        {"TS": "2024-01-01 12:00", "Meter": "m"},
        {"ts": 1704110400, "v": {"a": 1}},
        {"v": 1},
        "text",
        {"ts": date(2024, 1, 1), "n": 2**70},
        {"ts": 1704110400000, "v": True},
    ]
    batch, rejects = events(records * copies, READING, "ts")
    assert visible(batch).to_pylist() == [
        {"ts": NOON, "meter": "7", "v": 1.5, "n": 2},
        {"ts": NOON, "meter": "m", "v": None, "n": None},
    ] * copies  # fmt: skip
    assert batch[SEQ].to_pylist()[:2] == [10, 12]
    assert [reject.place.line for reject in rejects][:6] == [2, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("stamp", ["2024-01-01T12:00:00Z", "2024-01-01T13:00:00", NOON, 1704110400])
def test_a_clean_dict_reads_as_it_does_beside_a_bad_one(stamp):
    record = {"ts": stamp, "meter": " m ", "v": float("nan"), "n": 3}
    alone, among = (events(data, READING, "ts", "Europe/Paris")[0] for data in ([record], [record, 5]))
    assert alone == among
    assert visible(alone).to_pylist() == [{"ts": NOON, "meter": " m ", "v": None, "n": 3}]


def test_order_is_kept_and_a_number_only_orders():
    batch, rejects = events([{"n": 5}, {"n": None}, {"n": -3}], (pa.field("n", BIGINT),), "n")
    five, null, minus_three = batch[TIME].to_pylist()
    assert minus_three < five < null
    assert not rejects


def test_clear_errors():
    with pytest.raises(DataError, match=r'no column "meter". Did you mean "meters"'):
        events(pa.table({"ts": [NOON], "meters": ["m"]}), READING)
    with pytest.raises(DataError, match='Rows 1 and 3 of e both have the key k "a"'):
        events({"k": ["a", "b", "a"]}, is_table=True, key=("k",))
    with pytest.raises(ProgramError, match="Cannot read events from a int"):
        table_schema(5)


@pytest.mark.parametrize("time", ["ts", "Date"])
def test_a_frame_joins_date_and_time_and_shows_its_own_date_order(time):
    frame = pd.DataFrame({"Date": ["1/2/2024", "13/2/2024"], "Time": ["12:00:00", "01:30:00"]})
    expected = [NOON.replace(month=2), datetime(2024, 2, 13, 1, 30, tzinfo=UTC)]
    assert events(frame, time=time)[0][time].to_pylist() == expected


@pytest.mark.parametrize("data", [pa.table({"x": [1], "X": [2]}), [{"x": 1, "X": 2}]])
def test_names_that_differ_only_in_case_keep_their_own_values(data):
    assert visible(events(data)[0]).to_pylist() == [{"x": 1, "X": 2}]
