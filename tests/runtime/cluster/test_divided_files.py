"""Inputs that several workers read. Each node has a home folder of its own, so "~/x" is its own file."""

import json
import os
import random
import shutil
from contextlib import closing
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gridcep.connectors.files import input as file_input
from gridcep.connectors.files.input import FileInput
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import DataError, ProgramError
from gridcep.model.events import visible
from gridcep.node.limits import Limits
from gridcep.placement.deployment import Routing
from gridcep.runtime.cluster.coordinator import Coordinator
from gridcep.runtime.cluster.files import gate, readers, stamps
from gridcep.runtime.cluster.files import run as file_run
from gridcep.runtime.cluster.files.division import describe_division
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.cluster.files.readers import Files
from gridcep.runtime.cluster.files.remote_input import RemoteInput
from gridcep.runtime.cluster.files.run import Arrangements, FileRun
from gridcep.runtime.cluster.origins import stream_and_node
from gridcep.runtime.job import Job, run_embedded
from gridcep.sql.compile import parse
from tests.runtime.cluster.fake_pool import FakePool
from tests.runtime.cluster.rig import SPECULATORS, TRADE, site, trades, write_csv

# Each of these shows a wrong order of ties: among raw events, and among windows that end together.
ORDERED = """
CREATE STREAM Step AS SELECT * FROM Trade MATCH_RECOGNIZE (ORDER BY ts
    MEASURES A.customer AS one, B.customer AS other PATTERN (A B) DEFINE B AS B.value > A.value);
CREATE STREAM Total AS SELECT customer, count(*) AS n
    FROM TABLE(TUMBLE(TABLE Trade, DESCRIPTOR(ts), INTERVAL '5' MINUTE)) GROUP BY customer, window_end;"""
PRODUCERS = ["a", "b", "d"]


def substations(key="customer"):
    return f"""
        nodes: {{c: {{cpu: 2}}, a: {{}}, b: {{}}, d: {{}}}}
        links: [{{a: a, b: c, latency: 1 ms}}, {{a: b, b: c, latency: 2 ms}}, {{a: d, b: c, latency: 3 ms}}]
        producers: {{Trade: {{nodes: [a, b, d]{f", key: {key}" if key else ""}}}}}"""


class Machines(FakePool):
    def __init__(self, folder, slots, seed):
        super().__init__(slots, seed)
        self._folder = folder

    def ask(self, questions, patient=True):
        self._check(*questions)
        answers = {}
        for name, question in questions.items():
            with patch.dict(os.environ, HOME=str(self._folder / name)):
                answers |= super().ask({name: question})
        return answers


class Outcome:
    def __init__(self):
        self.results, self.rejects = {}, []

    def deliver(self, query, batch):
        self.results.setdefault(query.name, []).extend(map(repr, visible(batch).to_pylist()))

    def __eq__(self, other):
        mine, theirs = ({name: sorted(rows) for name, rows in each.results.items()} for each in (self, other))
        return mine == theirs != {} and self.faults() == other.faults()

    def faults(self):
        return sorted(
            (each.place.file.rpartition(":")[2], each.place.line, each.cause) for each in self.rejects
        )


class Grid:
    def __init__(self, folder):
        self.folder = folder

    def write(self, node, rows, name="today.csv"):
        (self.folder / node).mkdir(exist_ok=True)
        return write_csv(self.folder / node / name, rows)

    def fill(self, seed=0, count=700):
        """Times repeat across the files, keys belong to any node, and each file has two bad rows."""
        paths = []
        for number, node in enumerate(PRODUCERS):
            rows = trades(count + 100 * number, seed=10 * seed + number)
            rows[50 + number]["value"] = rows[-number - 9]["value"] = "much"
            paths.append(self.write(node, rows))
        return paths

    def site(self, topology=None, workers=4, seed=0, without=()):
        fleet, placer = site(topology, workers, seed)
        slots = {name: nodes for name, nodes in fleet.workers.items() if name not in without}
        return Machines(self.folder, slots, seed), placer

    def deploy(self, sql, paths, fleet, placer, nodes=(), options=None, **arranged):
        files = Files("Trade", list(map(str, paths)), options or ReadOptions(), nodes)
        inputs = {"Trade": RemoteInput(files, fleet, placer, arranged.get("ledger"))}
        coordinator, job = (
            Coordinator(fleet, timed=False),
            Job(parse(sql), inputs, strict=arranged.get("strict")),
        )

        def drive(plan, sample):
            outcome, wanted = Outcome(), [query.name for query in plan.queries]
            job.on_reject = outcome.rejects.append
            arrangements = Arrangements(outcome.deliver, job.reject, wanted, **arranged)
            outcome.run = FileRun(plan, inputs, coordinator, placer, arrangements)
            outcome.status = outcome.run.run()
            outcome.told = describe_division("Trade", inputs["Trade"].division)
            outcome.readers = [portion.node for portion in inputs["Trade"].division.portions]
            return outcome

        return job.run(drive)


def embedded(sql, paths, options=None):
    job = Job(parse(sql), {"Trade": FileInput("Trade", paths, options)})

    def drive(plan, rounds):
        outcome = Outcome()
        job.on_reject = outcome.rejects.append
        run_embedded(plan, rounds, outcome.deliver)
        return outcome

    return job.run(drive)


def stop_midway(run):
    if run.checkpoints > 1 and run.rows > 500:
        raise KeyboardInterrupt


@pytest.fixture
def grid(tmp_path, monkeypatch):
    monkeypatch.setattr(file_input, "BLOCK_BYTES", 8_192)
    monkeypatch.setattr(file_input, "_SMALL_BYTES", 0)
    monkeypatch.setattr(readers, "_ROWS_PER_READ", 1)
    return Grid(tmp_path)


@pytest.mark.parametrize("key", ["customer", None])
def test_each_producer_reads_its_own_file_of_one_name(grid, key):
    paths, sql = grid.fill(), SPECULATORS + ORDERED
    got, expected = grid.deploy(sql, ["~/today.csv"], *grid.site(substations(key))), embedded(sql, paths)
    assert got == expected
    assert got.results["Total"] == expected.results["Total"]
    assert got.told == [
        f"{node} reads {path} for Trade." for node, path in zip(PRODUCERS, paths, strict=True)
    ]
    assert [str(reject.place) for reject in got.rejects[::2]] == [
        f"a:{paths[0]}:52",
        f"b:{paths[1]}:53",
        f"d:{paths[2]}:54",
    ]
    taken = [got.status["units"][f"Trade@{node}"]["received"] for node in PRODUCERS]
    assert (taken == [698, 798, 898]) == (key is None)


def test_named_nodes_read_what_they_are_told_and_ties_follow_the_flags(grid):
    first, _, third = grid.fill()
    sql = TRADE + ORDERED
    got = grid.deploy(sql, ["~/today.csv"] * 2, *grid.site(substations()), nodes=["d", "a"])
    assert got == embedded(sql, [third, first]) != embedded(sql, [first, third])
    assert got.readers == ["d", "a"]


def test_a_shared_file_and_a_copy_count_once_and_a_node_may_lack_the_file(grid):
    own, shared = grid.write("b", trades(600)), write_csv(grid.folder / "shared.csv", trades(500, seed=2))
    shutil.copyfile(own, grid.write("d", trades(1)))
    got = grid.deploy(SPECULATORS, ["~/today.csv", shared], *grid.site(substations()))
    assert got == embedded(SPECULATORS, [own, shared])
    assert got.readers == ["b", "a"]


def test_files_that_differ_only_where_no_sample_looks_are_both_read(grid, monkeypatch):
    monkeypatch.setattr(stamps, "_PROBE_BYTES", 16)
    rows = trades(600)
    paths = [grid.write("a", rows), grid.write("b", [*rows[:90], {**rows[90], "security": "s9"}, *rows[91:]])]
    for path in paths:
        os.utime(path, (1, 1))
    assert grid.deploy(SPECULATORS, ["~/today.csv"], *grid.site(substations())).run.rows == 1_200


def test_a_shared_file_that_grows_between_two_looks_counts_once(grid, monkeypatch):
    path, look = write_csv(grid.folder / "shared.csv", trades(300)), stamps.look

    def look_and_append(patterns):
        found = look(patterns)
        path.write_text(path.read_text() + "1767235600,c1,s1,buy,1\n")
        return found

    monkeypatch.setattr(stamps, "look", look_and_append)
    assert grid.deploy(SPECULATORS, [path], *grid.site(substations())).run.rows == 304


def test_a_file_that_no_producer_has_is_refused(grid):
    grid.write("c", trades(10))
    with pytest.raises(DataError, match=r"today.csv: There is no such file. Looked on a, b, d\."):
        grid.deploy(SPECULATORS, ["~/today.csv"], *grid.site(substations()))


def test_types_and_spellings_are_inferred_from_all_nodes_files(grid):
    """Only late rows of b show the fractions, and only d shows that the day comes first."""

    def rows(day, count):
        return [
            {"ts": f"{day}/02/2026 00:{n // 60:02}:{n % 60:02}", "note": "x" * 40, "kw": n}
            for n in range(count)
        ]

    late = [{**row, "kw": row["kw"] + 0.5} if row["kw"] > 2_900 else row for row in rows("03", 3_000)]
    paths = [grid.write("a", rows("03", 200)), grid.write("b", late), grid.write("d", rows("13", 200))]
    sql = "SELECT ts, kw FROM Trade WHERE kw % 100 < 2"
    got = grid.deploy(sql, ["~/today.csv"], *grid.site(substations(None)), checkpoint_seconds=0)
    assert got == embedded(sql, paths)
    assert "2026, 2, 3" in got.results["result"][0] and "2901.5" in str(got.results)


def test_a_column_that_one_node_shows_late_is_found(grid):
    lines = [f'{{"ts": {1_767_225_600 + n}, "note": "{"x" * 60}"}}\n' for n in range(2_000)]
    paths = [grid.write(node, trades(1), "today.jsonl") for node in "ab"]
    paths[0].write_text("".join(lines[:9]))
    paths[1].write_text("".join(lines) + '{"ts": 1767229999, "note": "y", "kw": 3}\n')
    sql = "SELECT * FROM Trade WHERE note = 'y'"
    got = grid.deploy(sql, ["~/today.jsonl"], *grid.site(substations(None)))
    assert got == embedded(sql, paths)
    assert "'kw': 3" in got.results["result"][0]


def test_one_file_out_of_order_and_one_without_rows(grid):
    rows = trades(900)
    paths = [
        grid.write("a", rows[:1]),
        grid.write("b", rows[300:] + rows[:300]),
        grid.write("d", trades(500, 2)),
    ]
    paths[0].write_text(paths[0].read_text().splitlines()[0] + "\n")
    sql = TRADE + ORDERED
    assert grid.deploy(sql, ["~/today.csv"], *grid.site(substations()), checkpoint_seconds=0) == embedded(
        sql, paths
    )


def test_strict_stops_at_a_bad_row_of_any_node(grid):
    rows = trades(900)
    grid.write("a", rows)
    grid.write("d", [*rows[:800], {**rows[800], "value": "much"}])
    with pytest.raises(DataError, match=r"^d:.*today.csv:802: value"):
        grid.deploy(SPECULATORS, ["~/today.csv"], *grid.site(substations()), strict=True)


def test_events_that_wait_for_room_are_in_the_checkpoint(grid):
    """While another stream is behind, they wait on every producer's node."""
    sql = f"""{TRADE} CREATE STREAM Halt (ts TIMESTAMP, customer TEXT) TIME ts;
        CREATE STREAM Late AS SELECT customer, t.ts FROM SEQUENCE (Halt h, Trade t) PARTITION BY customer
        WITHIN 1 MINUTE QOS memory <= 200 EVENTS;"""
    halts = [{"ts": row["ts"], "customer": row["customer"]} for row in trades(900, seed=7)]
    paths = {"Trade": grid.fill(), "Halt": [write_csv(grid.folder / "halts.csv", halts)]}
    expected, got, waited = Outcome(), Outcome(), []
    Job(parse(sql), {name: FileInput(name, own) for name, own in paths.items()}).run(
        lambda plan, rounds: run_embedded(plan, rounds, expected.deliver)
    )
    fleet, placer = grid.site(substations().replace("producers: {", "producers: {Halt: a, "))
    inputs = {
        name: RemoteInput(Files(name, [path], ReadOptions()), fleet, placer)
        for name, path in (("Trade", "~/today.csv"), ("Halt", str(paths["Halt"][0])))
    }
    job = Job(parse(sql), inputs)

    class Interrupted(FileRun):
        def _commit(self, cut):
            super()._commit(cut)
            if not waited and self.coordinator.reports["d"].backlog["Trade"]:
                waited.append(fleet.kill("c"))

    arranged = Arrangements(got.deliver, lambda reject: None, ["Late"], checkpoint_seconds=0)
    # Short queues, so that little room is soon none.
    with patch("gridcep.node.limits.Limits", partial(Limits, queue=8)):
        Interrupted(job.plan(), inputs, Coordinator(fleet, timed=False), placer, arranged).run()
    assert waited
    assert got == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_death_loses_nothing_while_every_file_can_be_seen(grid, seed):
    """The node c reads nothing, and has a copy of one producer's file."""
    paths, chance = grid.fill(seed), random.Random(seed)
    victim = ["a", "b", "d", "c", "b"][seed]
    shutil.copyfile(paths[PRODUCERS.index(victim) if victim != "c" else 0], grid.write("c", trades(1)))
    fleet, placer = grid.site(substations(), seed=seed)
    fleet.doom[chance.randrange(5, 60)] = victim
    sql = SPECULATORS + ORDERED
    got = grid.deploy(sql, ["~/today.csv"], fleet, placer, checkpoint_seconds=0.01 * (seed % 2))
    assert got == embedded(sql, paths)
    assert got.run.recoveries == 1


def test_a_lost_node_s_own_file_is_never_replaced_and_the_checkpoint_is_kept(grid, caplog):
    paths = grid.fill()
    grid.write("c", trades(800, seed=9))

    def deploy(fleet, placer, **arranged):
        with closing(Ledger(grid.folder / "state")) as ledger:
            return grid.deploy(SPECULATORS, ["~/today.csv"], fleet, placer, ledger=ledger, **arranged)

    fleet, placer = grid.site(substations())
    message = "b is lost, and no other node has its file .*/b/today.csv of Trade"
    with pytest.raises(DataError, match=message):
        deploy(
            fleet, placer, checkpoint_seconds=0, on_progress=lambda run: run.rows > 700 and fleet.kill("b")
        )
    with pytest.raises(DataError, match=message):
        deploy(*grid.site(substations(), without=["b"]))
    assert deploy(*grid.site(substations())) == embedded(SPECULATORS, paths)
    assert "Going on from the checkpoint" in caplog.text and "afresh" not in caplog.text


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_checkpoint_of_the_first_format_goes_on_without_its_reader_only_with_the_same_file(
    grid, monkeypatch, caplog, is_shared
):
    path, topology = grid.write("a", trades(2_000)), substations().replace("[a, b, d]", "[a]")
    if is_shared:
        (grid.folder / "c").symlink_to(path.parent)
    else:
        grid.write("c", trades(2_000, seed=2))
    with closing(Ledger(grid.folder / "state")) as ledger:
        # The fingerprint holds the path, which only a relative one leaves the same on both nodes.
        monkeypatch.setattr(stamps, "_stamp", lambda name, f=stamps._stamp: replace(f(name), path=name))
        with pytest.raises(KeyboardInterrupt):
            arranged = {"ledger": ledger, "checkpoint_seconds": 0, "on_progress": stop_midway}
            grid.deploy(SPECULATORS, ["~/today.csv"], *grid.site(topology), **arranged)
        saved = {key: value for key, value in ledger.peek().items() if key not in ("inputs", "streams")}
        now = ledger.peek()["streams"]["Trade"]
        at = {"rows": now["rows"], "rejects": 0, "watermark": now["cuts"][0]["position"][0], "done": False}
        saved["progress"] = {"Trade": at}
        ledger.commit(saved["fingerprint"], saved, {"results": {}, "rejects": []})
        again = [SPECULATORS, ["~/today.csv"], *grid.site(topology, without=["a"])]
        if is_shared:
            assert grid.deploy(*again, ledger=ledger) == embedded(SPECULATORS, [path])
            assert "Going on from the checkpoint" in caplog.text
        else:
            with pytest.raises(DataError, match="a is lost, and the other nodes' files are not those"):
                grid.deploy(*again, ledger=ledger)
            assert ledger.has_checkpoint


def test_a_file_that_appears_on_another_producer_starts_the_run_afresh(grid, caplog):
    paths = grid.fill()
    hidden = paths[2].rename(grid.folder / "hidden")
    with closing(Ledger(grid.folder / "state")) as ledger:
        with pytest.raises(KeyboardInterrupt):
            arranged = {"ledger": ledger, "checkpoint_seconds": 0, "on_progress": stop_midway}
            grid.deploy(SPECULATORS, ["~/today.csv"], *grid.site(substations()), **arranged)
        hidden.rename(paths[2])
        got = grid.deploy(SPECULATORS, ["~/today.csv"], *grid.site(substations()), ledger=ledger)
    assert got == embedded(SPECULATORS, paths)
    assert "afresh" in caplog.text


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", ["by day", "by meter"])
def test_the_files_of_a_glob_are_spread_over_the_workers(grid, shape, seed):
    rows, sql = trades(2_100, seed), SPECULATORS + ORDERED
    rows[777]["value"] = "much"
    for n in range(7):
        grid.write("lake", rows[300 * n + 1 : 300 * n + 301] if shape == "by day" else rows[n::7], f"{n}.csv")
    fleet, placer = grid.site(seed=seed)
    fleet.doom[10 + 15 * seed] = f"worker-{seed + 1}"
    got = grid.deploy(sql, [grid.folder / "lake/*.csv"], fleet, placer, checkpoint_seconds=0.01 * (seed % 2))
    assert got == embedded(sql, [grid.folder / "lake"])
    assert (sorted(got.readers), len(fleet.workers)) == (placer.nodes, 3)
    assert all(got.status["units"][f"Trade#{number + 1}"]["received"] for number in range(4))


@pytest.mark.parametrize("seed", range(6))
def test_results_of_many_readers_leave_in_the_order_of_run(grid, monkeypatch, seed):
    """Some readers have only their own customers, so their watermarks are relayed. One node dies."""
    monkeypatch.setattr(file_run, "_ROWS_PER_MERGE", 10)
    monkeypatch.setattr(gate, "_ROWS_PER_STEP", 40)
    monkeypatch.setattr(file_input, "BLOCK_BYTES", 1_024)
    chance, nodes = random.Random(seed), [f"n{number}" for number in range(3 + seed)]
    routing, rows = Routing("Trade", nodes, nodes, "customer"), trades(900, seed)
    own = [[rows[0]] for _ in nodes]
    for row in rows:
        own[routing.owner(row["customer"]) if chance.random() > 0.02 * (seed % 3) else 0].append(row)
    paths = [write_csv(grid.folder / f"{node}.csv", part) for node, part in zip(nodes, own, strict=True)]
    topology = {
        "nodes": {node: {} for node in nodes},
        "links": [{"a": node, "b": nodes[0], "latency": 1} for node in nodes[1:]],
        "producers": {"Trade": {"nodes": nodes, "key": "customer"}},
    }
    pool, placer = site(json.dumps(topology), seed=seed)
    pool.doom[chance.randrange(20, 100)] = nodes[-1]
    sql = f"{SPECULATORS} CREATE STREAM Large AS SELECT * FROM Trade WHERE value > 1000000;"
    sql += ORDERED if seed % 2 else ""
    got = grid.deploy(sql, paths, pool, placer, nodes, checkpoint_seconds=0 if seed < 4 else 99)
    assert (got.results, got.run.recoveries) == (embedded(sql, paths).results, 1)
    assert got.run.sources.saved["Trade"].numbered == bool(seed % 2)


def test_a_reader_that_is_ahead_waits_for_one_that_is_not_heard(grid, monkeypatch):
    monkeypatch.setattr(file_input, "BLOCK_BYTES", 1_024)
    paths, (pool, placer), furthest = grid.fill(), grid.site(substations(None)), []
    pool.slow.add("d")

    def watch(run):
        if len(furthest) < 400:
            furthest.append(pool.hosts["a"].readers["trade", 0].progress.done)
            assert not run.rows
        else:
            pool.slow.clear()

    got = grid.deploy(SPECULATORS, ["~/today.csv"], pool, placer, on_progress=watch)
    assert furthest == [False] * 400
    assert got == embedded(SPECULATORS, paths)


def test_a_spread_run_goes_on_with_fewer_workers(grid, caplog):
    paths = grid.fill()
    with closing(Ledger(grid.folder / "state")) as ledger:
        with pytest.raises(KeyboardInterrupt):
            arranged = {"ledger": ledger, "checkpoint_seconds": 0, "on_progress": stop_midway}
            grid.deploy(SPECULATORS, paths, *grid.site(), **arranged)
        got = grid.deploy(SPECULATORS, paths, *grid.site(workers=2), ledger=ledger)
    assert got == embedded(SPECULATORS, paths)
    assert "Going on from the checkpoint" in caplog.text


def test_a_worker_reads_only_files_that_it_sees_as_the_first_does(grid):
    paths = [grid.write("worker-1", trades(300, seed), f"{seed}.csv") for seed in range(4)]
    grid.write("worker-2", trades(300, seed=8), "1.csv")
    shutil.copytree(paths[0].parent, grid.folder / "worker-3")
    got = grid.deploy(SPECULATORS, ["~/*.csv"], *grid.site())
    assert got == embedded(SPECULATORS, paths)
    assert got.readers == ["worker-1", "worker-3"]


def test_a_memory_bound_holds_with_many_readers(grid):
    sql = f"""{TRADE} CREATE STREAM Flip AS SELECT customer, b.ts
        FROM SEQUENCE (Trade a WHERE side = 'buy', Trade b WHERE side = 'sell')
        PARTITION BY customer WITHIN 30 SECONDS QOS memory <= 100 EVENTS;"""
    paths = grid.fill(count=200)
    got = grid.deploy(sql, paths, *grid.site())
    assert got == embedded(sql, paths)
    assert len(got.readers) == 3


@pytest.mark.parametrize(("timezone", "count"), [("UTC", 4), ("Europe/Paris", 1)])
def test_the_row_groups_of_one_parquet_file_are_spread(grid, timezone, count):
    rows, path, sql = trades(1_500), grid.folder / "trades.parquet", SPECULATORS + ORDERED
    rows[1_234]["ts"] = None
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=101)
    fleet, placer = grid.site()
    fleet.doom[40] = "worker-4"
    options = ReadOptions(timezone)
    got = grid.deploy(sql, [path], fleet, placer, options=options, checkpoint_seconds=0)
    assert got == embedded(sql, [path], options)
    assert (len(got.readers), [reject.place.line for reject in got.rejects]) == (count, [1_235])


@pytest.mark.parametrize(
    ("name", "message"),
    [("Trade@hrbour", 'no producer of Trade. Did you mean "harbour"'), ("Trad@a", 'no input "Trad"')],
)
def test_a_wrong_node_or_stream_is_refused(name, message):
    with pytest.raises(ProgramError, match=message):
        stream_and_node(name, ["Trade"], lambda stream: ["a", "harbour"])


def test_a_node_needs_a_topology_unless_the_stream_has_that_name():
    assert stream_and_node("a@b", ["A@B"], None) == ("a@b", None)
    with pytest.raises(ProgramError, match="needs --topology"):
        stream_and_node("a@b", ["a"], None)
