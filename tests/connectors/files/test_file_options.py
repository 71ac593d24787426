"""Archives and workbooks, the options that settle a guess, and text that holds numbers."""

import io
import sys
import zipfile
from datetime import UTC, date, datetime, time

import openpyxl
import pytest

import gridcep
from gridcep.cli import inspect
from gridcep.cli.file_options import FileFlags
from gridcep.formats import archives, workbooks
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import DataError, ProgramError
from tests.connectors.files.reading import read
from tests.connectors.files.test_exports import EXPORTS, invoke

NOON = datetime(2026, 2, 13, 12, tzinfo=UTC)


def zipped(**members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return data.getvalue()


def workbook(**sheets):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        for place, value in cells.items():
            sheet[place] = value
    book.save(data)
    return data.getvalue()


def test_an_archive_of_several_files_needs_a_member(save):
    path = save(zipped(**{"a.csv": "v\n1\n", "deep/b.csv": "v\n2\n", "__MACOSX/._a.csv": "x"}))
    with pytest.raises(DataError, match=r"holds 2 files: a.csv, deep/b.csv. Choose one with --member"):
        read(path)
    assert read(path, member="b.csv")["v"] == [2]


def test_what_unpacks_too_far_is_refused(save, monkeypatch):
    with pytest.raises(DataError, match="more than the limit of 20,000,000 cells"):
        read(save(workbook(far={"A1": 1, "XFD1048576": 2})))
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 8_000)
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 8_000)
    for content in (zipped(a="v\n" + "1\n" * 5_000), workbook(s={"A1": "v"})):
        with pytest.raises(DataError, match="unpacks to more than the limit"):
            read(save(content))


def test_a_sheet_is_read_as_text_is_and_its_rows_keep_their_numbers(save):
    cells = {"B2": "Export", "B4": "day", "C4": "time", "D4": "id", "E4": "n", "B7": "Total", "E7": 5}
    for row in (5, 6):
        cells |= {
            f"B{row}": date(2026, 2, 13),
            f"C{row}": time(7 + row),
            f"D{row}": "007",
            f"E{row}": row - 3,
        }
    path = save(workbook(first=cells, other={"A1": "v", "A2": 1.5}), "in.xlsx")
    first = read(path, "ts")
    assert (first["ts"][0], first["id"], first["n"], first.rejected_lines) == (NOON, ["007"] * 2, [2, 3], [7])
    assert read(path, sheet="OTHER")["v"] == [1.5]
    with pytest.warns(UserWarning, match='The sheet "first" was read. --sheet chooses another: other'):
        gridcep.query("SELECT 1 AS one FROM e", e=save(workbook(first={"A1": "v", "A2": 1}, other={"A1": 1})))
    with pytest.raises(DataError, match=r'no sheet "othr". Did you mean "other"'):
        read(path, sheet="othr")


@pytest.mark.parametrize(
    ("module", "file"), [("python_calamine", "xlsx/in.xlsx"), ("nemreader.nem_reader", "nem12/in.csv")]
)
def test_a_missing_extra_is_named(monkeypatch, module, file):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ProgramError, match=r"pip install .*\[(excel|nem12)\]"):
        read(str(EXPORTS / file))


def test_a_bad_day_of_nem12_is_rejected_and_the_others_are_read(save):
    day = "300,202602{:02},{},A,,,20260301000000,\n".format
    days = [["1"] * 48, ["1"] * 47, ["1"] * 47 + ["x"], ["1"] * 96, ["2"] * 47 + [""]]
    text = "".join(day(number, ",".join(values)) for number, values in enumerate(days, 1))
    result = read(save(f"200,N1,E1,E1,E1,,M1,KWH,30,\n{text}400,1,2,S14,32,\nnoise\n900\n"), "ts")
    assert result.rejected_lines == [3, 4, 5, 8]
    assert (result["ts"][0], len(result.rows)) == (datetime(2026, 1, 31, 14, tzinfo=UTC), 96)
    assert (result["quality"][48:51], result["value"][-2:]) == (["S14", "S14", "A"], [2, None])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("note\n" * 300 + "ts,v\n2026-02-13 12:00,1\n", {"header_row": 301}),
        ("2026-02-13 12:00,1\n", {"header_row": 0, "columns": "ts,v"}),
        ("ts,v\n2026/044 12h,1\n", {"time_format": "%Y/%j %Hh"}),
        ("ts,v\n13022026 1300 +0100,1\n", {"time_format": "%d%m%Y %H%M %z"}),
        ("ts;v\n46066,5;1\n", {"time_format": "excel"}),
        ("ts,v\n12:00,1\n", {"date": "2026-02-13"}),
        ("ts,v\n2026-02-13T12:00Z/2026-02-13T13:00Z,1\n", {}),
        ("ts,v\n13.02.2026 12:00 - 13.02.2026 13:00 (UTC),1\n", {"timezone": "Asia/Tokyo"}),
        ("ts,v\n13.02.2026 13:00 (CET) - 13.02.2026 14:00 (CET),1\n", {}),
        ("ts,v\n2026-02-13 12:00-12:30,1\n2026-02-13 12:30-13:00,1\n", {}),
        ("ts,v\n2026-02-13 04:00-08:00,1\n2026-02-13 07:30-08:00,1\n", {}),
        ("date,time,v\n2026-02-13,12:00-12:30,1\n2026-02-13,12:30-13:00,1\n", {}),
        ("date,time,v\n2026-02-13,12:00 - 12:30,1\n", {}),
        ("date,time (UTC+1),v\n2026-02-13,13:00,1\n", {}),
        ("ts                  v\n2026-02-13 12:00    1\n2026-02-13 13:00   10\n", {}),
        ('ts;v\n"2026-02-13 12:00;""1"""\n"2026-02-13 13:00;""2"""\n', {}),
        ("ts v\n2026-02-13 12:00\t1\n2026-02-13 13:00\t2\n", {"header_row": 1}),
        ('// exported\n[\n{"ts": "2026-02-13 12:00",\n"v": 1}]', {}),
        ("Site 7\n\nts,v,note\n2026-02-13 12:00,1\n2026-02-13 13:00,2\n", {}),
        ("ts,v,a,b,c\n" + "2026-02-13 12:00,1\n" * 3 + "2026-02-13 13:00,2,x,y,z\n", {}),
    ],
)
def test_each_of_these_begins_with_one_at_noon(save, text, options):
    result = read(save(text), "ts", **options)
    assert (result["ts"][0], result["v"][0], result.rejects) == (NOON, 1, [])


def test_a_stated_null_is_missing_in_any_column_and_format(save):
    for text in ("k,v\nunknown,-9999\na,2\n", '{"k":"unknown","v":-9999}\n{"k":"a","v":2}\n'):
        assert read(save(text), null=("-9999", "unknown")).rows == [(None, None), ("a", 2)]


def test_flags_hold_for_all_inputs_or_for_one():
    given = {"timezone": ["a=UTC", "Asia/Tokyo"], "null": ["n/a", "-=-", "b=x"], "header_row": ["b=3"]}
    assert FileFlags(given).read_options("ab") == {
        "a": ReadOptions("UTC", null=("n/a", "-=-"), own_timezone=True),
        "b": ReadOptions("Asia/Tokyo", null=("x",), header_row=3),
    }


def test_numbers_that_come_after_the_sample_are_compared_as_numbers(save, small_blocks):
    small_blocks()
    path = save("k,state\n" + "switch,on\n" * 300 + "power,95\npower,1200\n" * 100)
    with pytest.warns(UserWarning, match="300 of 500 rows were set aside"):
        assert gridcep.query("SELECT max(state) AS m FROM e", e=path)["m"].to_pylist() == [1200]


@pytest.mark.parametrize(
    ("sql", "values"),
    [
        ("SELECT v FROM e ORDER BY v", ["9", "10", "11", "off", "off"]),
        ("SELECT max(v) AS m FROM e WHERE v <> 'off'", ["9", "10", "11", "off", "off"]),
        ("SELECT max(v) AS m FROM e", ["95", "1200", *["on", "off"] * 20]),
        ("SELECT max(v) AS m FROM e", ["95", "1200", "on", "off", "mode1"]),
        ("SELECT max(v) AS m FROM e", ["Jan 2026", "Feb 2026"]),
        ("SELECT max(v) AS m FROM e", ["9 kWh", "10 kWh"]),
    ],
)
def test_numbers_that_stay_text_are_not_ordered_without_a_word(save, sql, values):
    with pytest.warns(UserWarning, match='"v" of e is compared or sorted as text'):
        gridcep.query(sql, e=save("k,v\n" + "".join(f"a,{value}\n" for value in values)))


@pytest.mark.filterwarnings("error")
def test_amounts_stay_text_until_a_query_needs_numbers(save):
    path = save("id,cost\n007,$9.50\n010,-$10.25\n12,$100\n")
    assert gridcep.query("SELECT cost FROM e", e=path)["cost"][0].as_py() == "$9.50"
    assert gridcep.query("SELECT cost FROM e ORDER BY cost", e=path)["cost"].to_pylist() == [-10.25, 9.5, 100]


def test_inspect_shows_what_it_knows_before_it_asks(save):
    shown, said = invoke(inspect, save("Meter 7\n\nday;kWh\n01/02/2026;0,5\n"))
    assert "header     line 3" in shown
    assert "CREATE STREAM events (day TIMESTAMP, kWh DOUBLE) TIME day;" in shown
    assert "--date-order" in said


@pytest.mark.parametrize("text", ["ts,v\n26.10.2025 {},1\n", "date,time,v\n26.10.2025,{},1\n"])
def test_a_mark_tells_the_second_pass_from_the_first(save, text):
    hours = [
        read(save(text.format(mark)), "ts", timezone="Europe/Berlin")["ts"][0].hour
        for mark in ("02:00", "2A:00", "02:00*", "2B:00")
    ]
    assert hours == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("text", "timezone", "note"),
    [
        ("TimeUTC,v\n2026-02-13 12:00,1\n", "Asia/Tokyo", "read in the zone that it names"),
        ("Time (CET),v\n2026-02-13 12:00,1\n", "UTC", "read as UTC. Set --timezone"),
        ("ts,v\n2602131200,1\n", "UTC", "read as seconds since 1970"),
        ("ts,v\n2026-01-01,1\n2026-01-02,2\n2026-01-03,4\n,7\n", "UTC", "a row of totals"),
        (
            "a,b,v\n2026-01-01,2026-01-03,3\n2026-01-01,2026-01-02,1\n2026-01-02,2026-01-03,2\n",
            "UTC",
            "totals",
        ),
        ("ts,v,w\n,-,-\n2026-01-01,1,1\n2026-01-02,2,2\n", "UTC", "a row of units"),
    ],
)
def test_what_was_assumed_is_said(save, text, timezone, note):
    with pytest.warns(UserWarning, match=note):
        gridcep.query("SELECT detection_time() AS at FROM e", e=save(text), timezone=timezone)


def test_a_column_that_is_missing_for_want_of_a_header_says_so(save):
    with pytest.raises(ProgramError, match="No header was found in e: see --header-row"):
        gridcep.query("SELECT v FROM e", e=save("1,2\n3,4\n"))
