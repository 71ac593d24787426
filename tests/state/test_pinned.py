"""Queries that the first release planned otherwise go on from its state, and answer as time passes.

saved/pinned.tar.xz is what `drivers.save` gave for pinned.sql with that release.
"""

import json
import subprocess
import sys
from collections import Counter
from datetime import datetime
from functools import cache

import pytest

import gridcep
from gridcep.placement.deployment import Deployment
from gridcep.runtime.live.rules import Rules
from tests.events import at
from tests.state.drivers import DRIVERS, LAST, TOPOLOGY, second_part
from tests.state.rig import EVENTS, FIRST, HERE, PLACES, SECOND, by_stream
from tests.state.test_drivers import unpack

SQL = (HERE / "pinned.sql").read_text()
PINNED = ("afterjoin", "dips", "minutes", "pairs", "peaks", "wide")
# Of Pairs, an Engine has given some before its snapshot, and the last events make more.
COMPARED = ("Wide", "Minutes", "Peaks", "Dips", "AfterJoin")

pytestmark = pytest.mark.filterwarnings("error")


def plain(row):
    def value(each):
        return datetime.fromisoformat(each) if isinstance(each, str) and each.startswith("20") else each

    return str(
        [each.timestamp() if isinstance(each, datetime) else each for each in map(value, row.values())]
    )


@cache
def whole():
    inputs = {stream: [event for name, event in EVENTS if name == stream] for stream in ("Cover", "Voltage")}
    results = {name: gridcep.query(SQL, select=name, Places=PLACES, **inputs) for name in COMPARED}
    assert all(results.values())
    return Counter((name, plain(row)) for name, table in results.items() for row in table.to_pylist())


def written(lines):
    found = Counter()
    for line in lines:
        name, brace, rest = line.partition("{")
        row = json.loads(brace + rest)
        if (name := row.pop("_stream", name.strip())) in COMPARED:
            found[name, plain(row)] += 1
    return found


@pytest.fixture
def saved(tmp_path):
    unpack("pinned", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", DRIVERS)
def test_a_released_folder_gives_the_answer_of_run(saved, caplog, name):
    driver = DRIVERS[name](saved / name, SQL)
    driver.play(SECOND[:30])
    driver.checkpoint()
    driver.play(SECOND[30:40])
    driver.crash()
    driver = DRIVERS[name](saved / name, SQL)
    driver.play(SECOND[40:] + LAST)
    if name not in ("devices", "gateway"):
        # The release knew no devices, so the server waits a little for those that it has not heard.
        driver.rig.go_to(12)
    found = written(driver.results())
    driver.crash()
    assert found == whole()
    assert "reset" not in caplog.text and "afresh" not in caplog.text


def test_a_released_snapshot_gives_the_answer_of_run(saved):
    found = Counter()

    def play(snapshot, events):
        engine = gridcep.Engine(SQL, tables={"Places": PLACES}, snapshot=snapshot)
        for name in COMPARED:
            engine.subscribe(
                name, lambda table, name=name: found.update((name, plain(row)) for row in table.to_pylist())
            )
        for stream, sent in by_stream(events).items():
            engine.push(stream, sent)
        return engine

    # The release had given these already.
    play(None, FIRST)
    found = Counter({key: n for key, n in found.items() if key[0] == "Wide"})
    engine = play((saved / "engine.snapshot").read_bytes(), SECOND[:30])
    play(engine.snapshot(), SECOND[30:]).advance(at(900))
    assert found == whole()


def test_new_nodes_start_from_a_released_placement(saved):
    (saved / "new").mkdir()
    (saved / "devices/placed.json").rename(saved / "new/placed.json")
    driver = DRIVERS["devices"](saved / "new", SQL)
    driver.play(FIRST)
    assert written(second_part(driver)) == whole()


@pytest.mark.slow
def test_simulate_takes_a_released_placement(saved):
    (saved / "topology.yaml").write_text(TOPOLOGY)
    flags = ["--topology", saved / "topology.yaml", "--placement", saved / "devices/placed.json"]
    for stream, events in by_stream(EVENTS).items():
        (saved / f"{stream}.jsonl").write_text("\n".join(map(json.dumps, events)))
        flags += ["--input", f"{stream}={saved / stream}.jsonl"]
    flags += ["--table", f"Places={PLACES}", "--output", f"AfterJoin={saved / 'out.jsonl'}"]
    subprocess.run([sys.executable, "-m", "gridcep", "simulate", HERE / "pinned.sql", *flags], check=True)
    found = written(f"AfterJoin {line}" for line in (saved / "out.jsonl").read_text().splitlines())
    assert found == {key: n for key, n in whole().items() if key[0] == "AfterJoin"}


@pytest.mark.slow
def test_a_placement_that_follows_a_pinned_one_has_its_pins(saved):
    DRIVERS["devices"](saved / "devices", SQL).crash()
    (saved / "topology.yaml").write_text(TOPOLOGY)
    running = saved / "devices/hub/versions/running.json"
    flags = ["--topology", saved / "topology.yaml", "--previous", running, "--save", saved / "next.json"]
    subprocess.run([sys.executable, "-m", "gridcep", "place", HERE / "pinned.sql", *flags], check=True)
    before, after = (Deployment.from_json(path.read_text()) for path in (running, saved / "next.json"))
    assert after.manifest == before.manifest and after.manifest.pinned == PINNED


def test_a_pin_outlasts_edits_and_ends_with_its_query(saved):
    rig = DRIVERS["serve"](saved / "serve", SQL).rig
    texts = {statement.name: statement.text for statement in Rules("", SQL).statements()}
    try:
        assert rig.server.pipeline.plan.pinned == PINNED
        assert rig.put(texts["AfterJoin"].replace("AS least", "AS lowest")).reset == ()
        rig.remove("Wide")
        rig.put(texts["Wide"])
        rig.crash()
        plan = rig.start().server.pipeline.plan
    finally:
        rig.crash()
    assert plan.pinned == PINNED[:-1]
    assert "sliding" in {stage.kind for stage in plan.stages}


def test_results_that_are_due_in_a_snapshot_wait_for_a_subscriber(saved):
    rows = []
    engine = gridcep.Engine(SQL, snapshot=(saved / "engine.snapshot").read_bytes())
    engine = gridcep.Engine(SQL, snapshot=engine.snapshot())
    engine.subscribe("Dips", lambda table: rows.extend(table.to_pylist()))
    engine.finish()
    assert len(rows) == sum(event.get("voltage", 200) < 200 for _, event in FIRST)
