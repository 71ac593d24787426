"""However messages are interleaved, a live run gives the answer of `run` or counts what was late."""

import json
import random
from collections import defaultdict

import pytest

import gridcep
from gridcep.cli.live_options import table_readers
from gridcep.formats.options import ReadOptions
from tests.fleet.fleets import ACROSS, END, PROMPT, RULES, WAITING, Fleet, program, random_fleet, rows
from tests.runtime.live.rig import Rig, at
from tests.services import read_lines

OFFSETS = (-3 * 3600, -600, -20, 45, 600, 3600)
# By kind of fleet: how it is made, what its streams declare, and the rules that may lose nothing.
KINDS = {
    "in order": ({"delay": 0}, "", RULES),
    "jitter": ({"offsets": (0,)}, "", RULES),
    "wrong clocks": ({"offsets": OFFSETS}, "", PROMPT | WAITING),
    "declared batches": ({"offsets": OFFSETS, "pause": 12}, "DELIVERED WITHIN 30 SECONDS", PROMPT | WAITING),
    "undeclared pauses": ({"offsets": OFFSETS, "pause": 25}, "", PROMPT),
}
SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 5))]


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


def make(kind, seed):
    """Every other program leaves the device to be found out."""
    how, declared, exact = KINDS[kind]
    return random_fleet(seed, **how), program("PRODUCER meter " * (seed % 2 == 0) + declared), exact


def check(wanted, found, status, exact):
    assert sum(map(bool, wanted.values())) > len(wanted) // 2
    for name, expected in wanted.items():
        late = status["queries"][name]["late"]
        if name in exact or not late:
            assert (name, late, found[name] - expected, expected - found[name]) == (name, 0, {}, {})


MOSTLY_SLOW = [pytest.param(kind, marks=() if kind == "wrong clocks" else pytest.mark.slow) for kind in KINDS]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", MOSTLY_SLOW)
def test_a_server_that_is_killed_gives_the_answer_of_run(tmp_path, kind, seed):
    fleet, sql, exact = make(kind, seed)
    found, status, aside = serve(tmp_path, fleet, sql, seed)
    wanted = answers(fleet, sql)
    if exact is not RULES:
        # The fleet's time has not come to the windows of the fast clocks yet.
        for name in ACROSS:
            wanted[name] &= found[name]
    check(wanted, found, status, exact)
    assert bool(aside) == any(query["late"] for query in status["queries"].values())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", MOSTLY_SLOW)
def test_an_engine_that_is_restored_gives_the_answer_of_run(kind, seed):
    fleet, sql, _ = make(kind, seed)
    found, status, late = push(fleet, sql, seed)
    # With no clock to go by, a stream that has been in order so far is trusted to stay so.
    check(answers(fleet, sql), found, status, RULES if kind == "in order" else PROMPT)
    assert bool(late) == any(query["late"] for query in status["queries"].values())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["Feeders", "Storm", "Sums", "Hops"])
def test_what_differs_is_explained_by_the_events_that_were_late(tmp_path, name, seed):
    fleet = random_fleet(seed + 4, offsets=(-600, -20, 20), pause=25)
    sql = program(rules={name: RULES[name]})
    found, status, aside = serve(tmp_path, fleet, sql, seed)
    late = [json.loads(row["text"]) for row in aside]
    assert status["queries"][name]["late"] == len(late)
    in_time = Fleet([sent for sent in fleet.sent if sent.event not in late], fleet.tariffs)
    assert found[name] == in_time.answer(sql, name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["in order", "wrong clocks"])
def test_the_smallest_slices_of_work_change_no_answer(tmp_path, kind, monkeypatch):
    for module in ("match", "situation", "window"):
        monkeypatch.setattr(f"gridcep.operators.{module}._SLICE", 1)
    monkeypatch.setattr("gridcep.node.device_feeder._DEVICES_PER_STEP", 1)
    test_a_server_that_is_killed_gives_the_answer_of_run(tmp_path, kind, 2)
    test_an_engine_that_is_restored_gives_the_answer_of_run(kind, 2)
