"""A plan whose stages have any number of replicas, fed with what the sources of a real run were given."""

import random
import warnings
from dataclasses import replace
from functools import cache
from itertools import groupby

import pytest

import gridcep
from gridcep.model.state import decode, encode
from gridcep.node.clocks import Clocks
from gridcep.node.ends import Consumer
from gridcep.node.limits import limits_by_stage
from gridcep.node.rescale import Division, is_rescalable, rescale
from gridcep.node.unit import Unit
from gridcep.plan.basic import Select
from gridcep.plan.devices import PASSED_ON
from gridcep.plan.ties import divisible_stages
from gridcep.runtime.cluster.split import Split
from gridcep.runtime.worker import Worker
from tests.fleet.fleets import END, RULES, TUMBLE, program, random_fleet
from tests.runtime.live.rig import at, seconds
from tests.scenarios.scenario import Results, answer

MORE = {
    "Summaries": f"""SELECT meter, feeder, window_start, median(v) AS middle, count(DISTINCT v) AS levels,
        stddev_pop(v) AS spread, max(feeder) AS name, sum(DISTINCT v) AS seen FROM {TUMBLE % ("R", 20)}
        GROUP BY meter, feeder, window_start, window_end""",
    "Busy": "SELECT meter, raised_at, state FROM ALARM (Summaries) PARTITION BY meter RAISE WHEN levels > 4",
    "Kinds": "SELECT meter, v, ts FROM R THROTTLE 15 SECONDS PER meter, v",
    "Measured": """SELECT meter, ts, state, n, middle FROM ALARM (R) PARTITION BY meter
        RAISE WHEN v > 3 FOR 2 SECONDS CLEAR WHEN v < 3 MEASURES count(*) AS n, median(v) AS middle""",
    "Unheard": """SELECT meter, detection_time() AS ts FROM SILENCE OF (SELECT * FROM C) PARTITION BY meter
        FOR 25 SECONDS EXPECTING Tariff SINCE TIMESTAMP '2026-01-01 00:00:00'""",
    "Delta": "SELECT meter, ts, v - lag(v) OVER (PARTITION BY meter ORDER BY ts) AS rise FROM R",
    "Next": "SELECT meter, ts, lead(v) OVER (PARTITION BY meter ORDER BY ts) AS following FROM R",
    "Phases": """SELECT meter, ts, state FROM ALARM (R) PARTITION BY meter
        RAISE WHEN ANY v HAS second(ts) % 7 < 1 CLEAR WHEN EVERY v HAS second(ts) % 7 >= 1""",
    "Threes": """SELECT meter, window_start, sum(v) AS v
        FROM TABLE(TUMBLE(TABLE R PARTITION BY meter, DESCRIPTOR(ts), 3 EVENTS))
        GROUP BY meter, window_start, window_end""",
    "During": "SELECT meter, ts, context_start FROM R DURING Open",
    "Totals": "SELECT meter, count(*) AS n, sum(v) AS v FROM R GROUP BY meter",
}


class Replicas:
    def __init__(self, plan, live):
        self.plan, self.live, self.results = plan, live, Results()
        self.limits = limits_by_stage(self.plan, live=live)
        self.divisions = self._divide(lambda: 1)
        self._build()

    def feed(self, source, message):
        if self.live or not isinstance(message, Clocks):
            self.worker.inlets[source].feed(message, 0)

    def snapshot(self):
        return {label: [unit.snapshot() for unit in units] for label, units in self.units.items()}

    def restore(self, saved):
        self._build()
        for label, units in self.units.items():
            for unit, state in zip(units, saved[label], strict=True):
                unit.restore(state)
        self.worker.resume_all()

    def rescale(self, chance):
        """Does nothing, and says so, unless all replicas are equally far."""
        saved = decode(encode(self.snapshot()))
        if not all(map(is_rescalable, saved.values())):
            return False
        before, self.divisions = self.divisions, self._divide(lambda: chance.choice([1, 1, 2, 3, 5]))
        for stage in self.plan.stages:
            label, timekeeping = stage.id, self.limits[stage.id].timekeeping
            saved[label] = rescale(
                stage, saved[label], before[label].in_channels, self.divisions[label], timekeeping
            )
        self.restore(decode(encode(saved)) if chance.random() < 0.5 else saved)
        return True

    def _divide(self, replicas):
        divisions, divisible = {}, divisible_stages(self.plan)
        for stage in self.plan.stages:
            senders = [divisions[source.id].replicas for source in stage.inputs]
            own, keys = self.limits[stage.id].timekeeping, stage.split_keys
            if isinstance(stage, Select):
                divisions[stage.id] = Division(senders[0], [1])
            elif stage.id in divisible and not (own and stage.looks_up_table and own.passes_on):
                keys = own.device if own and own.device and PASSED_ON in own.passes_on else keys
                divisions[stage.id] = Division(replicas(), senders, keys)
            else:
                divisions[stage.id] = Division(1, senders or [1])
        return divisions

    def _build(self):
        worker = self.worker = Worker("all")
        self.units = {}
        for stage in self.plan.stages:
            division = self.divisions[stage.id]
            senders = [(port, unit) for port, each in enumerate(stage.inputs) for unit in self.units[each.id]]
            is_single = all(unit.limits.single_path for _, unit in senders) and max(division.in_channels) == 1
            limits = replace(self.limits[stage.id], single_path=is_single, is_copy=division.replicas > 1)
            ports = [port for port, width in enumerate(division.in_channels) for _ in range(width)]
            units = [worker.add(f"{stage.id}#{n}", stage, limits, ports) for n in range(division.replicas)]
            self.units[stage.id] = units
            for in_channel, (port, sender) in enumerate(senders):
                if isinstance(stage, Select):
                    worker.join(sender, units[in_channel], 0)
                elif len(units) == 1:
                    worker.join(sender, units[0], in_channel)
                else:
                    channels = [unit.in_channels[in_channel] for unit in units]
                    sender.connect(
                        f"{stage.id}/{in_channel}", Split(division.keys, channels, limits.timekeeping, port)
                    )
            if not senders:
                worker.inlets[stage.id] = worker.inlet(units[0])
        for query in self.plan.queries:
            for unit in self.units[query.stage.id]:
                unit.connect(query.name, Consumer(query, self.results.deliver))


@cache
def recorded(seed):
    """The plan, the messages that reach the sources in turn, and what `run` gives."""
    options = random.Random(seed).choice(["PRODUCER meter", "LATENESS 4 SECONDS PRODUCER meter", ""])
    fleet, sql = random_fleet(seed, offsets=(0,), length=40), program(options, RULES | MORE)
    events = {stream: [each.event for each in fleet.sent if each.stream == stream] for stream in "RC"}
    messages, receive = [], Unit.receive

    def record(unit, in_channel, message):
        if not unit.stage.inputs:
            messages.append((unit.stage.id, message))
        receive(unit, in_channel, message)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Totals gives no result")
        patch.setattr(Unit, "receive", record)
        engine = gridcep.Engine(sql, tables={"Tariff": fleet.tariffs})
        sent = sorted(fleet.sent, key=lambda each: seconds(each.event["ts"]))
        for (stream, _), own in groupby(sent, key=lambda each: (each.stream, seconds(each.event["ts"]) // 3)):
            engine.push(stream, [each.event for each in own])
        engine.advance(at(END))
        engine.finish()
    return engine._runtime.plan, messages, answer(sql, events, fleet.tariffs)
