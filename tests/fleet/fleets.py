"""Random fleets whose devices differ in clocks, delays and pauses, and a rule of every kind for them."""

import random
from collections import Counter
from dataclasses import dataclass
from datetime import datetime

import gridcep
from tests.runtime.live.rig import at, seconds

STREAMS = """
CREATE STREAM R (ts TIMESTAMP, meter TEXT, feeder TEXT, v BIGINT) TIME ts {options};
CREATE STREAM C (ts TIMESTAMP, meter TEXT) TIME ts {options};
CREATE TABLE Tariff (meter TEXT, since TIMESTAMP, price BIGINT) KEY meter VALID FROM since;
CREATE CONTEXT Open PARTITION BY meter OPENED BY R WHERE v > 7 UNTIL R WHERE v = 0 FOR 12 SECONDS;
"""
TUMBLE = "TABLE(TUMBLE(TABLE %s, DESCRIPTOR(ts), INTERVAL '%d' SECOND))"
# No result of these needs time to pass.
PROMPT = {
    "Copy": "SELECT meter, ts, v FROM R WHERE v > 4",
    "Priced": "SELECT meter, ts, price FROM R JOIN Tariff USING (meter)",
    "Tamper": """SELECT * FROM R MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts MEASURES A.ts AS a, B.ts AS b
        PATTERN (A X*? B) WITHIN INTERVAL '9' SECOND DEFINE A AS v > 6, B AS v < 2)""",
    "Pairs": """SELECT meter, a.ts AS a, b.ts AS b FROM SEQUENCE (R a WHERE v > 6, R b WHERE v < a.v - 4)
        PARTITION BY meter WITHIN 8 SECONDS""",
    "Throttled": "SELECT meter, ts FROM R WHERE v > 2 THROTTLE 7 SECONDS PER meter",
    "Switched": "SELECT meter, ts, state FROM ALARM (R) PARTITION BY meter RAISE WHEN v > 7 CLEAR WHEN v < 3",
    "AfterTamper": """SELECT * FROM (SELECT meter, b AS ts FROM Tamper) THROTTLE 20 SECONDS PER meter""",
}
WAITING = {
    "Rise": """SELECT * FROM R MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts
        MEASURES A.ts AS a, LAST(U.ts) AS ts, count(*) AS n
        PATTERN (A U+) WITHIN INTERVAL '9' SECOND DEFINE U AS v > PREV(v))""",
    "Unanswered": """SELECT meter, a.ts FROM SEQUENCE (R a WHERE v > 7, NOT R b WHERE v < 3)
        PARTITION BY meter WITHIN 6 SECONDS""",
    "Across": """SELECT meter, c.ts AS c, r.ts AS r FROM SEQUENCE (C c, R r WHERE v < 4)
        PARTITION BY meter WITHIN 9 SECONDS""",
    "Joined": """SELECT r.meter, r.ts AS r, c.ts AS c FROM R r LEFT JOIN C c
        ON c.meter = r.meter WITHIN 3 SECONDS""",
    "Sums": f"""SELECT meter, window_start, sum(v) AS v FROM {TUMBLE % ("R", 10)}
        GROUP BY meter, window_start, window_end""",
    "Hops": """SELECT meter, window_start, last(v) - first(v) AS rise
        FROM TABLE(HOP(TABLE R, DESCRIPTOR(ts), INTERVAL '5' SECOND, INTERVAL '15' SECOND))
        GROUP BY meter, window_start, window_end""",
    "Sessions": """SELECT meter, window_start, count(*) AS n
        FROM TABLE(SESSION(TABLE R PARTITION BY meter, DESCRIPTOR(ts), INTERVAL '3' SECOND))
        GROUP BY meter, window_start, window_end""",
    "Silent": "SELECT meter, detection_time() AS ts FROM SILENCE OF R PARTITION BY meter FOR 6 SECONDS",
    "Held": """SELECT meter, ts, state FROM ALARM (R) PARTITION BY meter
        RAISE WHEN v > 4 FOR 3 SECONDS CLEAR WHEN v < 5 FOR 2 SECONDS""",
    "Inside": "SELECT meter, context_start, sum(v) AS v FROM R DURING Open GROUP BY meter",
    "HighSums": "SELECT meter, raised_at, state FROM ALARM (Sums) PARTITION BY meter RAISE WHEN v > 22",
    "Rises": f"""SELECT meter, window_start, sum(n) AS n FROM {TUMBLE % ("Rise", 20)}
        GROUP BY meter, window_start, window_end""",
    "Either": """SELECT * FROM (SELECT meter, ts FROM C UNION ALL SELECT meter, ts FROM R WHERE v = 9)
        THROTTLE 5 SECONDS PER meter""",
}
ACROSS = {
    "Feeders": f"""SELECT feeder, window_start, sum(v) AS v FROM {TUMBLE % ("R", 10)}
        GROUP BY feeder, window_start, window_end""",
    "Storm": """SELECT detection_time() AS ts FROM AT LEAST 3 DISTINCT meter OF (R WHERE v = 9)
        WITHIN 4 SECONDS""",
    "AllRises": f"""SELECT window_start, count(*) AS n FROM {TUMBLE % ("Rise", 20)}
        GROUP BY window_start, window_end""",
}
RULES = PROMPT | WAITING | ACROSS
# By then every deadline has passed, whatever the clock.
END = 10**6


def program(options="PRODUCER meter", rules=RULES):
    queries = "".join(f"CREATE STREAM {name} AS {text};\n" for name, text in rules.items())
    return STREAMS.format(options=options) + queries


@dataclass(frozen=True)
class Sent:
    arrival: float
    stream: str
    event: dict


@dataclass
class Fleet:
    sent: list[Sent]
    tariffs: list[dict]

    def answer(self, sql, name):
        """What `run` gives."""
        inputs = {s: [each.event for each in self.sent if each.stream == s] for s in "RC"}
        table = gridcep.query(sql, select=name, until=at(END), Tariff=self.tariffs, **inputs)
        return rows(table.to_pylist())


def rows(results):
    """Whether as JSON or from Arrow."""
    return Counter(tuple(map(_plain, row.values())) for row in results)


def _plain(value):
    if isinstance(value, datetime):
        value = value.isoformat()
    return seconds(value) if str(value).startswith("202") and isinstance(value, str) else value


def random_fleet(seed, *, offsets=(), delay=0.05, pause=0.0, length=60):
    """Most clocks are within a second. A device pauses for up to `pause`, and then sends its backlog."""
    chance = random.Random(seed)
    count = chance.choice([3, 5, 9])
    sent, tariffs = [], []
    for number in range(count):
        meter = f"m{number}"
        is_off = offsets and chance.random() < 0.4
        offset = chance.choice(offsets) if is_off else chance.uniform(-0.5, 0.5) * bool(offsets)
        pauses = [(start, start + chance.uniform(0, pause)) for start in chance.sample(range(length), 2)]
        tariffs += [{"meter": meter, "since": at(offset + s), "price": s} for s in (-5, 20, 41)]
        now, arrival, stop = chance.uniform(0, 3), 0.0, chance.choice([length, length, length / 2])
        while now < stop:
            event = {"ts": at(round(now + offset, 3)), "meter": meter}
            stream = "C" if chance.random() < 0.15 else "R"
            if stream == "R":
                event |= {"feeder": f"f{number % 2}", "v": chance.randrange(10)}
            held = max([now, *(end for start, end in pauses if start <= now < end)])
            arrival = max(arrival, held + chance.uniform(0, delay))
            sent.append(Sent(arrival, stream, event))
            now += chance.choice([0.7, 1.3, 2.1, 2.9, 2.9, 7.3])
    return Fleet(sorted(sent, key=lambda each: each.arrival), tariffs)
