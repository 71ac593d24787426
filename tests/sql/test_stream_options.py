import pytest

from tests.sql.programs import plan, readings, refusal, rows

DECLARE = "CREATE STREAM m (ts TIMESTAMP, v DOUBLE) {}; SELECT v FROM m"


@pytest.mark.parametrize(
    "options",
    ["DELIVERED WITHIN 4 HOURS LATENESS 1 s", "LATENESS 1 s delivered within INTERVAL '4' HOUR TIME ts"],
)
def test_delivered_within(options):
    source = plan(DECLARE.format(options)).source("m")
    assert (source.delivered, source.lateness) == (4 * 3600 * 10**6, 10**6)
    assert source.id == plan(DECLARE.format("")).source("m").id


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("DELIVERED WITHIN INTERVAL '-1' HOUR", "DELIVERED WITHIN cannot be negative."),
        ("DELIVERED WITHIN 1 HOUR DELIVERED WITHIN 2 HOURS", "DELIVERED is given twice."),
    ],
)
def test_a_wrong_delivered_within(options, message):
    assert refusal(DECLARE.format(options))[0] == message


def test_clock_faults_are_built_in_and_empty_over_files():
    sql = "SELECT ts, stream, device, fault, seconds FROM clockfaults WHERE abs(seconds) > 60"
    assert plan(sql).source("ClockFaults").built_in
    assert rows(sql) == []


@pytest.mark.parametrize(
    "declaration",
    [
        "",
        "CREATE STREAM ClockFaults (ts TIMESTAMP, v DOUBLE);",
        "CREATE TABLE ClockFaults (meter TEXT, v DOUBLE) KEY meter;",
    ],
)
def test_an_input_takes_the_place_of_a_built_in_stream(declaration):
    data = readings((0, "a", 2.0))
    sql = (
        declaration
        + "SELECT c.v FROM m JOIN ClockFaults c ON true"
        + " WITHIN 1 s" * ("TABLE" not in declaration)
    )
    assert rows(sql, m=data, ClockFaults=data) == [(2.0,)]
