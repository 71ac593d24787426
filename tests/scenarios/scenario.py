"""Seeded scenarios: rules, traffic, and what happens to the system meanwhile. `run` gives their answers."""

import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import groupby

from gridcep.model.events import visible
from gridcep.model.time import SECOND, to_micros
from gridcep.runtime.job import Job, run_embedded
from gridcep.runtime.memory_input import MemoryInput
from gridcep.sql.compile import parse
from tests.fleet.fleets import END, PROMPT, RULES, STREAMS, TUMBLE, WAITING, Sent, random_fleet, rows
from tests.runtime.live.rig import START, at

UNTIL = to_micros(START) + END * SECOND
OFFSETS = (-3 * 3600, -600, 45, 3600)
LENGTH = 16
# Messages arrive together at multiples of this many seconds.
SLOT = 0.5

BY_DEVICE = {
    "Diamond": """SELECT meter, c.v AS one, s.v AS total FROM SEQUENCE (Copy c, Sums s)
        PARTITION BY meter WITHIN 9 SECONDS""",
    "Twice": "SELECT meter, ts FROM R UNION ALL SELECT meter, ts FROM R WHERE v > 6",
}
# These depend on the order of simultaneous events of different meters.
ON_TIES = {
    "Firsts": "SELECT feeder, meter, ts FROM R THROTTLE 3 SECONDS PER feeder",
    "Handovers": """SELECT feeder, a.meter AS a, b.meter AS b FROM SEQUENCE (R a WHERE v > 5, R b WHERE v < 4)
        PARTITION BY feeder WITHIN 3 SECONDS CONSUME""",
    "FirstPairs": "SELECT meter, a, b FROM Pairs THROTTLE 2 SECONDS",
    "FirstAcross": "SELECT meter, c, r FROM Across THROTTLE 2 SECONDS",
    "Lasts": f"""SELECT window_start, last(meter) AS meter FROM {TUMBLE % ("R", 5)}
        GROUP BY window_start, window_end""",
}
# For rules that are added or replaced. The number makes each differ from all that ran before.
ADDED = (
    "SELECT meter, ts, {0} AS n FROM R WHERE v < 7",
    "SELECT meter, ts, {0} AS n FROM R JOIN Tariff USING (meter) WHERE price <> {0}",
    "SELECT meter, ts, {0} AS n FROM R THROTTLE 2.{0} SECONDS PER meter",
    "SELECT meter, ts, {0} AS n FROM ALARM (R) PARTITION BY meter RAISE WHEN v > 5.{0} CLEAR WHEN v < 4",
)
KNOWN = RULES | BY_DEVICE | ON_TIES
# By kind of traffic, the rules that may lose nothing.
TRAFFIC = {"ties": KNOWN, "own clocks": PROMPT | WAITING | BY_DEVICE, "backlogs": PROMPT}
QOS = ("", "", "QOS priority = 1", "QOS priority = 8", "QOS latency <= 1000 s", "QOS memory <= 900 EVENTS")
PRIORITIES = ("", "", "PRIORITY 2", "PRIORITY CASE WHEN meter = 'm1' THEN 1 ELSE 6 END")
# Each happens only in the modes that have a method of its name.
FAULTS = ("checkpoint", "kill", "lose_worker", "rescale", "cut_link", "migrate")
# About so many in each scenario.
_HAPPENINGS = 4


@dataclass
class Life:
    """A query from when it starts afresh until it ends. Its bounds count the events that were sent."""

    name: str
    sql: str
    tariffs: list[dict]
    first: int = 0
    last: int | None = None
    # Whether it holds nothing back, so that its end cuts no result off.
    is_stateless: bool = False


@dataclass
class Scenario:
    seed: int
    options: str
    rules: dict[str, str]
    sent: list[Sent]
    tariffs: list[dict]
    qos: dict[str, str] = field(default_factory=dict)
    lives: list[Life] = field(default_factory=list)
    # What has happened, for the message of a failure.
    story: list[str] = field(default_factory=list)

    @property
    def sql(self):
        return self._program(self.rules)

    def _program(self, names):
        queries = (
            f"CREATE STREAM {name} AS {self.rules[name]} {self.qos.get(name, '')};\n" for name in names
        )
        return STREAMS.format(options=self.options) + "".join(queries)

    @property
    def depends_on_ties(self):
        return bool(self.rules.keys() & ON_TIES)

    def events(self, first=0, last=None):
        return {stream: [e.event for e in self.sent[first:last] if e.stream == stream] for stream in "RC"}

    def play(self, mode):
        """A mode over files takes all events at once, and finds its own moments to fail."""
        self._begin(self.rules, 0)
        if not hasattr(mode, "send"):
            return
        chance, count, slots = (
            random.Random(f"plot {self.seed}"),
            0,
            len({each.arrival for each in self.sent}),
        )
        for second, slot in groupby(self.sent, key=lambda each: each.arrival):
            first, count = count, count + len(list(slot))
            mode.send(second, self.events(first, count))
            while chance.random() < _HAPPENINGS / slots:
                action = chance.choice([*FAULTS, "kill", "change_rules", "change_rules", "change_table"])
                if hasattr(mode, action):
                    self.story.append(f"{second} s: {action}")
                    self._happen(action, mode, random.Random(f"{self.seed} {len(self.story)}"), count)

    def differences(self, found):
        """By query, the results that are missing and those that are too many."""
        least, most, answers = defaultdict(Counter), defaultdict(Counter), {}
        for life in self.lives:
            key = life.sql, id(life.tariffs), life.first, life.last if life.is_stateless else None
            answers[key] = answers.get(key) or answer(life.sql, self.events(*key[2:]), life.tariffs)
            most[life.name] += answers[key][life.name]
            if life.last is None or life.is_stateless:
                least[life.name] += answers[key][life.name]
        assert any(most.values()), "the scenario has no results"
        wrong = {name: (least[name] - found[name], found[name] - most[name]) for name in {*most, *found}}
        return {
            name: {"missing": less, "surplus": more} for name, (less, more) in wrong.items() if less or more
        }

    def _happen(self, action, mode, chance, count):
        if action == "change_rules":
            self._edit(chance, count)
            mode.change_rules(self.sql)
        elif action == "change_table":
            self.tariffs = [row | {"price": row["price"] + 100} for row in self.tariffs]
            self._end(readers := [name for name, text in self.rules.items() if "Tariff" in text], count)
            self._begin(readers, count)
            mode.change_table(self.tariffs)
        else:
            getattr(mode, action)()

    def _edit(self, chance, count):
        unread = [name for name in self.rules if not any(_reads(text, name) for text in self.rules.values())]
        kind = chance.choice(["add", "add", "replace", "remove", "qos"])
        name = f"Added{len(self.story)}" if kind == "add" else chance.choice(unread)
        if kind == "qos" or (kind == "remove" and len(self.rules) == 1):
            self.qos[name] = chance.choice(QOS)
        else:
            self._end([name], count)
            self.rules.pop(name, None)
        if kind in ("add", "replace"):
            self.rules[name] = chance.choice(ADDED).format(len(self.story) * 10 + 1)
            self._begin([name], count)
        self.story[-1] += f": {kind} {name} {self.rules.get(name, '')[:70]} {self.qos.get(name, '')}"

    def _begin(self, names, count):
        """These queries read no others but each other."""
        sql = self._program(names)
        for name in names:
            is_stateless = re.search("THROTTLE|ALARM|BY|WITHIN|DISTINCT|BETWEEN", self.rules[name]) is None
            self.lives.append(Life(name, sql, self.tariffs, count, is_stateless=is_stateless))

    def _end(self, names, count):
        for life in self.lives:
            if life.name in names and life.last is None:
                life.last = count


def scenario(seed, traffic=tuple(TRAFFIC)):
    chance = random.Random(seed)
    kind = chance.choice([each for each in ("ties", *TRAFFIC) if each in traffic])
    names = {*chance.sample(sorted(TRAFFIC[kind]), chance.randint(2, 3)), chance.choice(["Copy", "Priced"])}
    while needed := {other for other in KNOWN for name in names if _reads(KNOWN[name], other)} - names:
        names |= needed
    fleet = random_fleet(
        seed, offsets=OFFSETS * (kind != "ties"), pause=12 * (kind == "backlogs"), length=LENGTH
    )
    if kind == "ties":
        sent = _in_step(chance, sorted({row["meter"] for row in fleet.tariffs}))
    else:
        sent = [Sent(-(-each.arrival // SLOT) * SLOT, each.stream, each.event) for each in fleet.sent]
    options = f"{chance.choice(['', 'PRODUCER meter'])} {chance.choice(PRIORITIES)}"
    rules = {name: text for name, text in KNOWN.items() if name in names}
    qos = {name: chance.choice(QOS) for name in rules}
    return Scenario(seed, options, rules, sent, fleet.tariffs, qos, story=[f"{kind}, {options}, {qos}"])


def answer(sql, events, tariffs):
    """What `run` gives, by query."""

    def drive(plan, rounds):
        results = Results()
        run_embedded(plan, rounds, results.deliver, UNTIL)
        return results

    return job(sql, events, tariffs).run(drive)


def job(sql, events, tariffs):
    return Job(parse(sql), {name: MemoryInput(own) for name, own in {**events, "Tariff": tariffs}.items()})


class Results(defaultdict):
    """By query, how often each result has come."""

    def __init__(self):
        super().__init__(Counter)

    def add(self, query, results):
        self[query] += rows(results)

    def deliver(self, query, batch):
        self.add(query.name, visible(batch).to_pylist())


def _reads(text, name):
    return re.search(rf"\b{name}\b", text) is not None


def _in_step(chance, meters):
    """All clocks are right and show whole seconds. Some events are the very same."""
    sent = []
    for second in range(LENGTH):
        for meter in chance.choices(meters, k=chance.choice([0, 2, len(meters), len(meters) + 3])):
            event = {"ts": at(second), "meter": meter}
            if chance.random() < 0.2:
                sent.append(Sent(second, "C", event))
            else:
                event |= {"feeder": f"f{int(meter[1:]) % 2}", "v": chance.randrange(10)}
                sent += [Sent(second, "R", event)] * chance.choice([1, 1, 1, 2])
    return sent
