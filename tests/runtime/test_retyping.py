"""Inferred text that a query uses as numbers or times."""

import json

import pytest

import gridcep
from gridcep.connectors.files.survey import Survey

ROWS = [
    {"ts": "2026-01-01T10:00:00Z", "meter": "12", "code": "007", "volts": "230.5"},
    {"ts": "2026-01-01T11:00:00Z", "meter": "13", "code": "008", "volts": "199"},
]


@pytest.fixture(params=["memory", "file"])
def events(request, tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_text("\n".join(map(json.dumps, ROWS)))
    return ROWS if request.param == "memory" else path


def test_only_the_columns_that_must_be_are_read_as_numbers_or_times(events):
    found = gridcep.query("SELECT hour(ts) AS h, meter, volts FROM e WHERE volts < 207", e=events)
    assert found.to_pylist() == [{"h": 11, "meter": "13", "volts": 199.0}]


def test_a_column_of_digits_can_still_be_used_as_text(events):
    found = gridcep.query("SELECT meter FROM e WHERE volts > 0 AND meter LIKE '_3'", e=events)
    assert found.to_pylist() == [{"meter": "13"}]


def test_ids_with_leading_zeros_never_become_numbers(events):
    with pytest.raises(gridcep.Error, match="Cannot compare TEXT and BIGINT"):
        gridcep.query("SELECT * FROM e WHERE code = 7", e=events)


def test_the_fault_that_remains_is_the_one_reported(events):
    with pytest.raises(gridcep.Error, match='no column "watts"'):
        gridcep.query("SELECT volts * 2, watts FROM e", e=events)


def test_values_that_are_no_numbers_are_rejected_however_short_the_file(tmp_path):
    (tmp_path / "e.csv").write_text("meter,v\nm1,1\nm2,ERR5\nm3,3\n")
    with pytest.warns(UserWarning, match=r"1 of 3 rows.*e.csv:3"):
        assert gridcep.query("SELECT sum(v) AS s FROM e", e=tmp_path / "e.csv").to_pylist() == [{"s": 4}]


def test_a_situation_finds_its_time_in_text(events):
    found = gridcep.query("SELECT b.meter FROM SEQUENCE (e a, e b) WITHIN 2 HOURS", e=events)
    assert found.to_pylist() == [{"meter": "13"}]


def test_a_misspelt_column_is_refused_without_reading_the_whole_file(tmp_path, monkeypatch):
    (tmp_path / "e.csv").write_text("meter,volts\n" + "m1,230\n" * 100_000)
    monkeypatch.delattr(Survey, "cover")
    with pytest.raises(gridcep.Error, match='Did you mean "volts"'):
        gridcep.query("SELECT meter FROM e WHERE volt < 207", e=tmp_path / "e.csv")


def test_a_json_field_that_first_comes_late_is_still_found(tmp_path):
    (tmp_path / "e.jsonl").write_text('{"meter": "m1"}\n' * 50_000 + '{"meter": "m2", "volts": "1"}\n')
    found = gridcep.query("SELECT meter FROM e WHERE volts < 207", e=tmp_path / "e.jsonl")
    assert found.to_pylist() == [{"meter": "m2"}]
