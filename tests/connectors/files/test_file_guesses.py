"""Layouts that are recognised by a guess, beside the look-alikes that must not be."""

import json
from datetime import timedelta

import pytest

import gridcep


@pytest.fixture
def read(tmp_path):
    def read(text, columns="*", **settings):
        (tmp_path / "events").write_text(text)
        return gridcep.query(f"SELECT {columns} FROM e", e=tmp_path / "events", **settings).to_pylist()

    return read


def test_spaces_separate_a_time_from_numbers(read):
    assert read("ts v\n1704103200 1\n1704103201 2\n", "v") == [{"v": 1}, {"v": 2}]


def test_spaces_do_not_split_a_column_of_names(read):
    assert read("Pump name\nPump 1\nPump 2\n") == [{"Pump name": "Pump 1"}, {"Pump name": "Pump 2"}]


def test_a_wrapped_array_may_be_longer_than_a_block(read):
    text = json.dumps({"results": [{"v": v, "note": "]}"} for v in range(50_000)], "count": 1})
    assert read(text, "count(*) AS n, max(v) AS v") == [{"n": 50_000, "v": 49_999}]


def test_lines_that_each_hold_an_array_are_events(read):
    assert read('{"v": 1, "data": [{"v": 9}]}\n' * 2, "v") == [{"v": 1}, {"v": 1}]


def test_a_second_page_after_a_long_wrapper_is_not_lost_in_silence(read):
    with pytest.raises(gridcep.Error, match="more follows it"):
        read(json.dumps({"data": [{"v": 1}] * 20_000}) * 2)


def test_the_end_of_an_interval_takes_the_same_pass_of_the_repeated_hour_as_its_start(read):
    clocks = ["02:00;02:15", "02:15;02:30", "02:30;02:45", "02:45;03:00"] * 2
    text = "from;to\n" + "".join(f"27.10.2024 {pair.replace(';', ';27.10.2024 ')}\n" for pair in clocks)
    lengths = read(text, '"to" - "from" AS length', timezone="Europe/Berlin")
    assert lengths[4:] == [{"length": timedelta(minutes=15)}] * 4
