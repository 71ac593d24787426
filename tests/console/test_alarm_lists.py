"""Which raised alarms the console lists under a query."""

import pytest

from gridcep.console.readings import Reading
from gridcep.formats.frames import conform
from gridcep.runtime.embedded import Runtime
from tests.sql.programs import METERS, at, plan

ALARM = "SELECT meter, n, v, state FROM ALARM (m) PARTITION BY meter, n RAISE WHEN v < 207"


def listed(query, meters=("m1", "m2", None)):
    planned = plan(f"{METERS} CREATE STREAM Whole AS {ALARM}; {query}")
    runtime = Runtime(planned, lambda query, batch: None)
    events = [{"ts": at(n), "meter": meter, "kind": "", "n": n, "v": 200.0} for n, meter in enumerate(meters)]
    runtime.push("m", conform(events, planned.source("m"), "UTC", pytest.fail))
    runtime.finish(None)
    whole, filtered = Reading(0, planned, {"engine": runtime.status()}).alarms()
    assert (whole["raised"], whole["exact"]) == (len(meters), True)
    return (
        sorted(int(alarm["key"]["n"]) for alarm in filtered["latest"]),
        filtered["raised"],
        filtered["exact"],
    )


@pytest.mark.parametrize(
    ("query", "keys", "exact"),
    [
        (f"{ALARM} WHERE meter <> 'm1'", [1], True),
        (f"{ALARM} WHERE meter IS NULL OR n < 1", [0, 2], True),
        (f"{ALARM} WHERE state = 'raised' AND n > 5", [], True),
        (f"{ALARM} WHERE state = 'cleared'", [0, 1, 2], True),
        (
            f"SELECT * FROM (SELECT upper(meter) AS u FROM ({ALARM})) WHERE u = 'M2' THROTTLE 1 HOUR",
            [1],
            True,
        ),
        (f"{ALARM} WHERE n = 0 UNION ALL {ALARM} WHERE n = 2", [0, 2], True),
        (f"{ALARM} WHERE n > 0 AND v < 100", [1, 2], False),
    ],
)
def test_a_query_lists_only_the_keys_that_its_where_lets_through(query, keys, exact):
    assert listed(query) == (keys, len(keys), exact)


def test_alarms_beyond_those_listed_are_counted_as_an_upper_bound():
    assert listed(f"{ALARM} WHERE n = 0", ["m"] * 101) == ([], 1, False)
