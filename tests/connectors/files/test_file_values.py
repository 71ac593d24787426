from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from gridcep.model.errors import DataError
from gridcep.model.types import BIGINT, BOOLEAN, DOUBLE, TEXT, TIMESTAMP
from tests.connectors.files.reading import read

BERLIN = ZoneInfo("Europe/Berlin")
MOMENT = datetime(2024, 3, 14, 15, 4, tzinfo=UTC)


def column(save, cells, separator="\t", **options):
    return read(save(f"n{separator}v\n" + "".join(f"1{separator}{cell}\n" for cell in cells)), **options)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "+2", "\u22123", "?", "NA", "-"], [1, 2, -3, None, None, None]),
        (["1", "2.5", "1e3", "NaN", "(4.5)"], [1.0, 2.5, 1000.0, None, -4.5]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["1.234", "5,5"], [1234.0, 5.5]),
        (["TRUE", "false", ""], [True, False, None]),
        (["2024-01-31", "Null"], [date(2024, 1, 31), None]),
        (["NA", "EU", "-", "", "NULL"], ["NA", "EU", "-", None, None]),
    ],
)
def test_inferred_values(save, cells, expected):
    found = column(save, cells)["v"]
    assert (found, list(map(type, found))) == (expected, list(map(type, expected)))


@pytest.mark.parametrize("odd", ["007", "0x1F", "12e345", "3fa9", "M12", "12345678901234567890"])
def test_ids_stay_text_however_late_they_show(save, small_blocks, odd):
    small_blocks()
    cells = [*map(str, range(100, 600)), odd]
    result = column(save, cells)
    assert (result["v"], result.passes) == (cells, 2)


@pytest.mark.parametrize(
    "cells", [["1.2.10", "1.3.11"], ["192.168.100.200"], ["none", "none"], ["yes", "no"]]
)
def test_look_alikes_stay_text(save, cells):
    assert column(save, cells)["v"] == cells


@pytest.mark.parametrize(
    ("rare", "common", "kind", "rejected"),
    [
        ("1.5", "7", DOUBLE, 0),
        ("err", "7.5", DOUBLE, 80),
        ("", "7", BIGINT, 0),
        ("7", "seven", TEXT, 0),
        ("2024-01-01", "2024-01-01 10:00", TIMESTAMP, 0),
    ],
)
def test_the_type_does_not_depend_on_what_comes_first(save, small_blocks, rare, common, kind, rejected):
    small_blocks(200)
    for cells in ([rare] * 80 + [common] * 1000, [common] * 1000 + [rare] * 80):
        result = column(save, cells)
        assert (result.types["v"], len(result.rejects)) == (kind, rejected)
        assert result.passes <= 2


def test_declared_types_are_more_forgiving(save):
    declared = [("id", BIGINT), ("ok", BOOLEAN), ("code", TEXT)]
    result = read(save("ID,OK,Code\n007,yes,1.50\n8.0,0,2\n8.5,1,3\n0x1F,1,4\n"), declared=declared)
    assert (result.rows, result.rejected_lines) == ([(7, True, "1.50"), (8, False, "2")], [4, 5])


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-14T15:04:00Z", "2024-03-14 20:34+05:30", "2024-03-14T10:04:00.000000000-0500"),
        *(
            "2024-03-14 15:04:00 UTC",
            "2024-03-14 16:04 CET",
            "3/14/2024 11:04 AM EDT",
            "2024/3/14 15:04",
            "2024-03-14t15:04:00,0z",
        ),
        *(
            "14/03/2024 15:04",
            "3/14/2024 3:04 PM",
            "14.03.24 15:04",
            "14-Mar-2024 15:04:00",
            "14. März 2024 15:04",
        ),
        *("March 14, 2024 3:04 pm", "Thu, 14 Mar 2024 15:04:00 GMT", "20240314T150400Z", "20240314150400"),
        *("1710428640", "1710428640.0", "1710428640000", "1710428640000000", "1710428640000000000"),
    ],
)
def test_time_spellings(save, text):
    assert column(save, [text], time="v")["v"] == [MOMENT]


@pytest.mark.parametrize(
    ("cell", "separator", "flag", "option", "expected"),
    [
        ("01/02/2024 00:00", ",", "--date-order", {"date_order": "mdy"}, datetime(2024, 1, 2, tzinfo=UTC)),
        ("1.234", ";", "--decimal", {"decimal": ","}, 1234),
        ("1,234", "\t", "--decimal", {"decimal": ","}, 1.234),
    ],
)
def test_what_the_file_leaves_open_is_an_error_only_if_it_is_read(
    save, cell, separator, flag, option, expected
):
    with pytest.raises(DataError, match=f':3: "{cell}" in column v .*{flag}'):
        column(save, ["", cell], separator)
    assert column(save, [cell], separator, use=["n"]).rows == [(1,)]
    assert column(save, [cell], separator, **option)["v"] == [expected]


def test_an_epoch_of_unknown_unit(save):
    with pytest.raises(DataError, match=r'"5" .*--epoch-unit'):
        column(save, [5, 6], time="v")
    assert column(save, [5], time="v", epoch_unit="ms")["$time"] == [5000]
    assert column(save, [6, "", 5], time="v", real_time=False)["v"] == [5, 6, None]


def test_a_late_row_or_a_sibling_file_settles_the_date_order(save, small_blocks):
    small_blocks()
    result = column(save, ["1/2/2024 0:00"] * 300 + ["1/13/2024 0:00"], time="v")
    assert (result["v"][0].day, result.passes) == (2, 1)
    both = read([save("ts\n01/02/2024 10:00\n"), save("ts\n13/02/2024 10:00\n")], "ts")
    assert [moment.month for moment in both["ts"]] == [2, 2]


@pytest.mark.parametrize("time", ["ts", "Date", "Time"])
def test_a_date_apart_from_its_time(save, time):
    path = save("Date;Time;v\n14/3/2024;15:04:00;1\n13/3/2024;24:00;2\n")
    assert read(path, time)[time] == [datetime(2024, 3, 14, tzinfo=UTC), MOMENT]
    assert read(path, "ts", declared=[("ts", TIMESTAMP), ("v", BIGINT)])["v"] == [2, 1]


def autumn(minutes, meters):
    start = datetime(2024, 10, 26, 22, tzinfo=UTC)
    return [(start + timedelta(minutes=n), meter) for n in range(0, 360, minutes) for meter in meters]


ARRANGEMENTS = {
    "interleaved": lambda rows: rows,
    "meter after meter": lambda rows: sorted(rows, key=lambda row: row[1]),
    "newest first": lambda rows: rows[::-1],
    "sorted by the clock": lambda rows: sorted(
        rows, key=lambda row: (row[0].astimezone(BERLIN).time(), row[1])
    ),
}


@pytest.mark.parametrize("minutes", [15, 60])
@pytest.mark.parametrize("block", [70, 100_000])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_the_repeated_hour_goes_by_row_order(save, small_blocks, arrangement, minutes, block):
    small_blocks(block)
    rows = ARRANGEMENTS[arrangement](autumn(minutes, "abc"))
    lines = [f"{ts.astimezone(BERLIN):%Y-%m-%d %H:%M},{meter},{ts.timestamp()}\n" for ts, meter in rows]
    result = read(save("ts,meter,truth\n" + "".join(lines)), "ts", timezone="Europe/Berlin")
    assert [moment.timestamp() for moment in result["ts"]] == sorted(ts.timestamp() for ts, _ in rows)
    assert [moment.timestamp() for moment in result["ts"]] == result["truth"]


def test_a_skipped_time_and_summer_time_far_ahead(save):
    result = column(save, ["2024-03-31 02:30", "2050-07-01 12:00"], time="v", timezone="Europe/Berlin")
    assert result["v"] == [datetime(2024, 3, 31, 1, 30, tzinfo=UTC), datetime(2050, 7, 1, 10, tzinfo=UTC)]


def test_a_time_column_without_any_time_is_an_error(save):
    with pytest.raises(DataError, match=':2: "15:04" in column v is a time of day with no date'):
        column(save, ["15:04"] * 20, time="v")
