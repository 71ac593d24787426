"""However a fleet's messages are interleaved, a live run gives the answer of `run` or counts what was late."""

import json
import random
from collections import defaultdict

import gridcep
from gridcep.cli.live_options import table_readers
from gridcep.connectors.files.options import ReadOptions
from tests.fleet.fleets import END, RULES, rows
from tests.runtime.live.rig import Rig, at
from tests.services import read_lines

OFFSETS = (-3 * 3600, -600, -20, 45, 600, 3600)
SEEDS = range(3)


def answers(fleet, sql):
    """Of all queries in one pass."""
    engine = gridcep.Engine(sql, tables={"Tariff": fleet.tariffs})
    return {name: fleet.answer(sql, name) for name in engine.status()["queries"]}


def serve(folder, fleet, sql, seed):
    """The server is killed a few times, and is back at once."""
    (folder / "tariff.jsonl").write_text("".join(json.dumps(row) + "\n" for row in fleet.tariffs))
    rig = Rig(folder, sql, tables=table_readers([f"Tariff={folder / 'tariff.jsonl'}"], ReadOptions())).start()
    chance = random.Random(seed)
    kills = chance.sample(range(len(fleet.sent)), 2)
    for number, sent in enumerate(fleet.sent):
        rig.go_to(sent.arrival)
        rig.send(sent.stream, sent.event)
        if number + 9 in kills:
            rig.server.checkpoint()
        if number in kills:
            rig.crash()
            rig.start()
    rig.go_to(fleet.sent[-1].arrival + 90)
    status = rig.status()
    rig.crash()
    results = defaultdict(list)
    for row in read_lines(folder / "out.jsonl"):
        results[row.pop("_stream")].append(row)
    return {name: rows(results[name]) for name in RULES}, status, rig.set_aside


def push(fleet, sql, seed):
    chance, results, late = random.Random(seed), defaultdict(list), []

    def start(snapshot=None):
        engine = gridcep.Engine(
            sql, tables={"Tariff": fleet.tariffs}, snapshot=snapshot, on_reject=late.append
        )
        for name in engine.status()["queries"]:
            engine.subscribe(name, lambda table, name=name: results[name].extend(table.to_pylist()))
        return engine

    engine, kills = start(), chance.sample(range(len(fleet.sent)), 2)
    for number, sent in enumerate(fleet.sent):
        engine.push(sent.stream, sent.event)
        if number in kills:
            engine = start(engine.snapshot())
    engine.advance(at(END))
    return {name: rows(results[name]) for name in RULES}, engine.status(), late


def check(fleet, sql, found, status, exact):
    for name, wanted in answers(fleet, sql).items():
        late = status["queries"][name]["late"]
        if name in exact or not late:
            assert (name, late, found[name] - wanted, wanted - found[name]) == (name, 0, {}, {})
