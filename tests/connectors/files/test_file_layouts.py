import bz2
import gzip
import io
import json
import sys
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gridcep.formats.lines import MAX_LINE_BYTES
from gridcep.model.errors import DataError
from gridcep.model.types import BIGINT, DOUBLE, TEXT, TIMESTAMP
from tests.connectors.files.reading import read

HEADER = "ts,meter,voltage\n"
BODY = "2024-01-15 10:00:00,Zoë,230.5\n2024-01-15 10:01:00,m2,1229.25\n2024-01-15 10:02:00,m3,\n"
PLAIN = HEADER + BODY
ROWS = [
    (datetime(2024, 1, 15, 10, minute, tzinfo=UTC), meter, voltage)
    for minute, (meter, voltage) in enumerate([("Zoë", 230.5), ("m2", 1229.25), ("m3", None)])
]
RECORDS = [{"ts": ts.isoformat(), "meter": meter, "voltage": voltage} for ts, meter, voltage in ROWS]
DECLARED = [("ts", TIMESTAMP), ("meter", TEXT), ("voltage", DOUBLE)]
GERMAN = PLAIN.replace(",", ";").replace(".", ",")


def parquet(table):
    sink = io.BytesIO()
    pq.write_table(table, sink)
    return sink.getvalue()


SAME = {
    "plain": PLAIN,
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "cr cr lf": PLAIN.replace("\n", "\r\r\n"),
    "no last newline": PLAIN.rstrip(),
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", "|"),
    "json in a wrapper": json.dumps({"meta": {"data": [{"n": 3}]}, "data": RECORDS, "next": [2]}, indent=1),
    "ctime": PLAIN.replace("2024-01-15 ", "Mon Jan 15 ").replace(":00,", ":00 2024,"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1229", "1.229"),
    "thousands spaces": GERMAN.replace("1229", "1\u202f229"),
    "thousands commas": PLAIN.replace("1229.25", '"1,229.25"'),
    "sep line": "sep=;\n" + GERMAN,
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 without a mark": PLAIN.encode("utf-16-be"),
    "cp1252": PLAIN.encode("cp1252"),
    "gzip": gzip.compress(PLAIN.encode()),
    "bzip2": bz2.compress(PLAIN.encode()),
    "titles": "Meter report, January\nExported 2024-02-01\n\n" + PLAIN,
    "padded titles": "Meter report,,\nExported,2024-02-01,\n,,\n" + PLAIN,
    "notes": "Site;North\nYear;2024\nUnit;V\nBy;Ann\nPage;1\n\n" + GERMAN,
    "notes right above": "Site,North,Feeder 4\n" + PLAIN,
    "comments": "# made by a logger\n" + PLAIN + "# end\n",
    "blank rows": PLAIN.replace("\n", "\n\n  \n,,\n"),
    "second header": HEADER + BODY.replace("\n", "\n" + HEADER, 1),
    "padding": PLAIN.replace(",", " ,  "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in PLAIN.splitlines()),
    "padded quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in PLAIN.splitlines()),
    "closing separators": PLAIN.replace("\n", ",\n"),
    "closing separator in the header": HEADER.replace("\n", ",\n") + BODY,
    "closing separators in the rows": HEADER + BODY.replace("\n", ",\n"),
    "header case": HEADER.upper() + BODY,
    "missing mark": PLAIN.replace("m3,", "m3, Null"),
    "json lines": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "json array": json.dumps(RECORDS),
    "indented json array": json.dumps(RECORDS, indent=2),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "parquet": parquet(pa.Table.from_pylist(RECORDS)),
}


@pytest.mark.parametrize("declared", [None, DECLARED], ids=["inferred", "declared"])
@pytest.mark.parametrize("form", SAME)
def test_each_way_of_saving_gives_the_same_rows(save, form, declared):
    result = read(save(SAME[form]), "ts", declared=declared)
    assert (result.rows, result.rejects) == (ROWS, [])


def test_a_file_without_a_header_goes_by_position_or_by_given_names(save):
    path = save(BODY)
    assert read(path, "ts", declared=DECLARED).rows == ROWS
    named = read(path, "ts", columns=("ts", "meter"))
    assert (list(named.types), named.rows) == (["ts", "meter", "column3"], ROWS)
    with pytest.raises(DataError, match="--columns"):
        read(path, "ts")


def test_given_names_replace_a_header(save):
    assert read(save(PLAIN), "at", columns=("at", "id", "v")).rows == ROWS


def test_files_of_text_only(save):
    assert read(save("device\nd1\nd2\n"))["device"] == ["d1", "d2"]
    assert read(save("d1,north\nd2,south\n"), columns=("device", "place"))["device"] == ["d1", "d2"]
    assert read(save("device\nd1\nd,2\nd3\n")).rejected_lines == [3]
    assert read(save("a,b\nx,y\na,b\nz,w\n")).rows == [("x", "y"), ("z", "w")]
    assert (
        read(save("note\nhello, world\nplain\nmore\nand more\n"), separator="\t")["note"][0] == "hello, world"
    )


def test_one_column_with_decimal_commas(save):
    assert read(save("v\n1,5\n2,25\n3\n"))["v"] == [1.5, 2.25, 3.0]


def test_unnamed_repeated_and_hidden_looking_columns(save):
    assert list(read(save(",v,V,$time\n1,2,3,4\n")).types) == ["column1", "v", "V_2", "time"]


def test_empty_and_header_only_files(save):
    assert read(save(""), "ts", declared=DECLARED).rows == []
    assert read(save("[]"), "ts", declared=DECLARED).rows == []
    assert list(read(save(HEADER), "ts").types) == ["ts", "meter", "voltage"]
    assert read([save(""), save(HEADER), save(PLAIN)], "ts").rows == ROWS


def test_a_missing_declared_column_gets_a_suggestion(save):
    for content in (PLAIN, SAME["json lines"]):
        with pytest.raises(DataError, match=r'no column "volts". Did you mean "voltage"'):
            read(save(content), "ts", declared=[("ts", TIMESTAMP), ("volts", DOUBLE)])


def test_files_that_cannot_be_read_say_why(save, tmp_path):
    packed = gzip.compress(PLAIN.encode() * 50)
    for content, cause in [
        (packed[:-20], "cut short"),
        (b"PK\x03\x04abc", "ZIP archive is damaged"),
        (b"PAR1\x15\0", "damaged"),
    ]:
        with pytest.raises(DataError, match=cause):
            read(save(content))
    save(PLAIN, "meters.csv")
    with pytest.raises(DataError, match=r'Did you mean "meters.csv"'):
        read(str(tmp_path / "meter.csv"))


def test_standard_input_can_be_read_twice(monkeypatch, small_blocks):
    small_blocks()
    content = "n\n" + "".join(f"{n}\n" for n in range(500, 0, -1))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    result = read("-", "n", real_time=False)
    assert (result["n"], result.passes) == (list(range(1, 501)), 2)


BAD_LINES = {
    "fields but found 2": b"2024-01-15 10:00:30,m1",
    "fields but found 4": b"2024-01-15 10:00:30,m1,1,2",
    'voltage: "high" is not a DOUBLE': b"2024-01-15 10:00:30,m1,high",
    "is not a TIMESTAMP": b"2024-02-30 10:00:30,m1,1.5",
    "the time is missing": b",m1,1.5",
    "quote is not closed": b'2024-01-15 10:00:30,"m1,1.5',
    "not UTF-8": b"2024-01-15 10:00:30,m\xff\xfe,1.5",
    "longer than the limit": b"2024-01-15 10:00:30," + b"m" * MAX_LINE_BYTES + b",1.5",
}


@pytest.mark.parametrize("position", [0, 1, 150, 300])
@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_line_is_rejected_once_with_its_number(save, small_blocks, cause, position):
    small_blocks(2000)
    lines = [b'2024-01-15 10:00:00,"m%d",%d.5' % (n, n) for n in range(300)]
    lines.insert(position, BAD_LINES[cause])
    result = read(save(b"title\n\n" + HEADER.encode() + b"\n".join(lines)), "ts")
    assert result["voltage"] == [n + 0.5 for n in range(300)]
    [reject] = result.rejects
    assert cause in reject.cause
    assert reject.place.line == position + 4
    assert reject.text.startswith(BAD_LINES[cause][:20].decode())


def test_rows_that_span_lines_keep_later_line_numbers_true(save, small_blocks):
    small_blocks(100)
    rows = "".join(f'{n},"line one\nline ""two"", {n}\n"\n' for n in range(80))
    result = read(save(f"n,note\n{rows}1,2,3\n"))
    assert result["note"] == [f'line one\nline "two", {n}' + "\n" for n in range(80)]
    assert result.rejected_lines == [242]


def test_a_row_of_totals_is_set_aside(save):
    result = read(save("meter,place,kwh\nm1,a,1\nm2,b,2\nTotal,,3\n"))
    assert (result["kwh"], result.rejected_lines) == ([1, 2], [4])
    assert read(save("kind,kwh\nphase,1\ntotal,3\n"))["kwh"] == [1, 3]
    assert read(save("kind,day,kwh\nPhase,2024-01-01,1\nTotal,2024-01-01,\n"))["kwh"] == [1, None]


def test_bad_json_lines_are_rejected_alone(save):
    lines = [
        '{"n": 1',
        '{"n": 2}',
        "[3]",
        "",
        '{"n": ' + "[" * 5000 + "]" * 5000 + "}",
        '{"N": NaN}',
        '{"n": 6},',
    ]
    result = read(save("\n".join(lines)))
    assert (result["n"], result.rejected_lines) == ([2, None, 6], [1, 3, 5])


def test_a_json_array_is_streamed_and_knows_its_lines(save, small_blocks):
    small_blocks(64)
    records = [{"n": n, "text": '}],"\\'} for n in range(100)]
    content = json.dumps([*records, 7], indent=1)
    result = read(save(content))
    assert (result.rows, result.rejected_lines) == ([tuple(each.values()) for each in records], [402])
    with pytest.raises(DataError, match="cut short"):
        read(save(content[:-40]))


def test_nested_json_has_the_fields_of_every_row(save, small_blocks):
    small_blocks(40_000)
    records = [{"id": "12", "at": {"x": n}, "seen": []} for n in range(4000)]
    records.append({"id": "13", "at": {"x": 0.5, "y": "up"}, "seen": [{"rssi": -3}], "late": True})
    result = read(save("\n".join(map(json.dumps, records))))
    assert result.types["at"] == pa.struct([("x", DOUBLE), ("y", TEXT)])
    assert result.types["seen"] == pa.list_(pa.struct([("rssi", BIGINT)]))
    assert result.rows[-2:] == [("12", {"x": 3999.0, "y": None}, [], None), tuple(records[-1].values())]
    assert result.passes == 2
