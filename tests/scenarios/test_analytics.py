"""The scenarios again, with rules that use OVER, joins without WITHIN, FILL and the like."""

import os

import pytest

from tests.scenarios import scenario
from tests.scenarios.modes import MODES, check

BY_TIME = "PARTITION BY meter ORDER BY ts"
PROMPT = {
    "Steps": f"""SELECT meter, ts, v - lag(v) OVER ({BY_TIME}) AS step, max(feeder) OVER ({BY_TIME}
        ROWS 2 PRECEDING) AS f FROM R""",
    "Once": "SELECT DISTINCT ON (meter, ts) meter, ts FROM R",
    "Items": f"""SELECT meter, x, sum(x) OVER ({BY_TIME} ROWS 1 PRECEDING) AS s FROM R,
        UNNEST(ARRAY[v, 1]) u(x)""",
    "Listed": "SELECT meter, ts FROM R WHERE meter IN (SELECT meter FROM Tariff WHERE price > 1)",
}
WAITING = {
    "Around": f"""SELECT meter, ts, median(v) OVER ({BY_TIME} RANGE BETWEEN 3 SECONDS PRECEDING AND 2
        SECONDS FOLLOWING) AS m FROM R""",
    "Highest": """SELECT meter, v FROM R QUALIFY rank() OVER (PARTITION BY meter, time_bucket(4
        SECONDS, ts) ORDER BY v DESC) = 1""",
    "Shifted": """SELECT meter, date_trunc('second', ts - 300 ms) AS t, counter_increase(v) AS up FROM
        R GROUP BY ALL""",
    "Called": """SELECT meter, ts, (SELECT count(*) FROM C WHERE C.meter = R.meter
        AND C.ts BETWEEN R.ts - 2 SECONDS AND R.ts + 2 SECONDS) AS calls FROM R""",
    "SoFar": """SELECT meter, window_end, sum(v) AS s FROM CUMULATE(TABLE R, DESCRIPTOR(ts), 2 SECONDS, 6
        SECONDS)
        GROUP BY meter, window_end""",
    "Filled": """SELECT meter, time_bucket(3 SECONDS, ts) AS t, max(v) AS top FROM R WHERE v > 6
        GROUP BY meter, t FILL (PREVIOUS)""",
    "Slid": """SELECT meter, window_end, median(v) AS m FROM HOP(TABLE R, DESCRIPTOR(ts), 2 SECONDS, 6
        SECONDS)
        GROUP BY meter, window_end""",
}
ACROSS = {
    "Leaders": """SELECT feeder, meter, time_bucket(5 SECONDS, ts) AS t, sum(v) AS s FROM R GROUP BY ALL
        QUALIFY row_number() OVER (PARTITION BY t ORDER BY s DESC, meter) <= 2""",
    "Shares": """SELECT r.meter, r.v, s.total FROM R r JOIN (SELECT feeder, time_bucket(4 SECONDS, ts) AS
        t, sum(v) AS total
        FROM R GROUP BY ALL) s ON s.feeder = r.feeder AND s.t = time_bucket(4 SECONDS, r.ts)""",
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 1))))
@pytest.mark.parametrize("mode", MODES)
def test_a_scenario_gives_the_answer_of_run(mode, seed, monkeypatch):
    monkeypatch.setattr("gridcep.plan.sliding._MOST_COPIES", 2)
    monkeypatch.setattr("gridcep.operators.fill.MOST_FILLED", 3)
    monkeypatch.setattr(scenario, "KNOWN", scenario.KNOWN | PROMPT | WAITING | ACROSS)
    for kind, rules in {
        "ties": PROMPT | WAITING | ACROSS,
        "own clocks": PROMPT | WAITING,
        "backlogs": PROMPT,
    }.items():
        monkeypatch.setitem(scenario.TRAFFIC, kind, rules)
    check(mode, 1000 + seed * len(MODES) + list(MODES).index(mode))
