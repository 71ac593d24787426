"""A deployment whose reader follows a file, in this process."""

import json
import random
from dataclasses import replace
from unittest.mock import patch

import pytest

import gridcep
from gridcep.connectors.live.contract import Outage
from gridcep.model.errors import DataError
from gridcep.model.time import SECOND
from gridcep.runtime.cluster.readers import control, remote
from gridcep.runtime.cluster.readers.server import ReadersMaker
from gridcep.runtime.live.why import Standing, ask_server
from gridcep.trace.inquiry import Question
from tests.runtime.cluster import fake_hosts
from tests.runtime.cluster.fake_hosts import FakeHosts
from tests.runtime.cluster.rig import site
from tests.runtime.live.rig import Rig, at, route

STREAM = "CREATE STREAM R (ts TIMESTAMP, meter TEXT, v BIGINT, id TEXT) TIME ts PRODUCER meter ID id;"
HIGH = "CREATE STREAM High AS SELECT meter, v FROM R WHERE v > 95;"
PEAKS = """CREATE STREAM Peaks AS SELECT meter, window_start, count(*) AS n
    FROM TABLE(TUMBLE(TABLE R, DESCRIPTOR(ts), 2 SECONDS)) WHERE v > 95 GROUP BY meter, window_start;"""


class Deployment(Rig):
    def __init__(self, folder, sql, others=()):
        self.file, self.hosts, self.sent = folder / "r.jsonl", FakeHosts(lambda: self.now), 0
        self.file.touch()
        (folder / "other.jsonl").touch()
        inputs = [route(stream, f"file:{folder}/other.jsonl") for stream in others]
        super().__init__(folder, STREAM + sql, inputs=[*inputs, route("R", f"file:{self.file}")])

    def deploy(self):
        self.hosts.pool, placer = site(None, 3)
        maker = ReadersMaker(self.hosts.pool, placer, self.hosts)
        self.server = maker.server(self.settings, maker, None, lambda: self.now)
        self.hosts.join(self.server)
        self.server.__enter__()
        self.settle()
        return self

    def write(self, *events):
        """Each is a second, a meter and a value, and perhaps an id."""
        rows = []
        for second, meter, v, *own_id in events:
            self.sent += 1
            rows.append({"ts": at(second), "meter": meter, "v": v, "id": [*own_id, str(self.sent)][0]})
        with self.file.open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        self.settle()
        return rows

    def settle(self):
        for _ in range(4):
            self.now += 3_000
            while self.server.step():
                pass

    def stored(self, pattern):
        return sum(path.stat().st_size for path in self.settings.state.glob(pattern))


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.setattr(control, "_EXCHANGE_SECONDS", 0)
    monkeypatch.setattr(control, "_FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(remote, "_HEARTBEAT", 0)
    monkeypatch.setattr(remote, "_STATUS_EVERY", 0)
    made = []
    yield lambda *arguments: (made.append(Deployment(tmp_path, *arguments)), made[-1].deploy())[1]
    made[-1].crash()


def test_only_what_passes_the_filters_is_journalled_and_none_of_it_by_the_driver(deploy):
    rig, chance, rows = deploy(PEAKS), random.Random(1), []
    for second in range(12):
        rig.go_to(second + 1)
        rows += rig.write(*((second + n / 1000, f"m{n}", chance.randrange(100)) for n in range(1000)))
    rig.go_to(20)
    rig.settle()
    expected = gridcep.query(STREAM + PEAKS, R=rows).to_pylist()
    got = rig.results("Peaks")
    assert sorted((m, n) for m, _, n in got) == sorted((row["meter"], row["n"]) for row in expected) != []
    assert rig.stored("readers/*.log") < rig.file.stat().st_size / 10
    assert rig.stored("journal-*") < rig.file.stat().st_size / 50
    assert rig.server.engine._history.inputs == []
    status = rig.status()
    assert status["events"]["R"]["accepted"] == status["engine"]["sources"]["R"]["events"] == 12_000
    assert max(unit["received"] for unit in status["engine"]["units"].values()) == 12_000
    assert status["clocks"]["R"]["devices"] == 1_000


@pytest.mark.parametrize("victim", ["reader", "driver"])
def test_a_successor_knows_the_position_and_the_ids(deploy, victim):
    rig = deploy(HIGH)
    rig.write((0, "a", 99, "first"), (0, "a", 1))
    if victim == "reader":
        rig.hosts.lose("c")
    else:
        rig.crash()
        rig.deploy()
    rig.write((1, "a", 99, "first"), (1, "b", 98))
    assert rig.results("High") == [("a", 99), ("b", 98)]
    assert rig.status()["events"]["R"] | {"watermark": 0} == (
        {"read": 4, "accepted": 3, "duplicate": 1, "late": 0, "rejected": 0, "watermark": 0}
    )


def test_a_new_rule_gets_the_events_that_the_old_ones_dropped(deploy):
    rig = deploy(HIGH)
    rig.write((0, "a", 1))
    rig.put("CREATE STREAM Low AS SELECT meter, v FROM R WHERE v < 5")
    rig.write((1, "a", 2), (1, "a", 99))
    assert (rig.results("Low"), rig.results("High")) == ([("a", 2)], [("a", 99)])


def test_a_post_goes_to_the_reader_and_is_counted_once(deploy):
    rig = deploy(HIGH)
    counts = rig.send("R", {"ts": at(0), "meter": "a", "v": 99}, b"nonsense")
    rig.settle()
    assert (counts.accepted, counts.rejected, rig.results("High")) == (1, 1, [("a", 99)])
    assert [row["text"] for row in rig.set_aside] == ["nonsense"]
    assert rig.status()["events"]["R"]["read"] == 2


def test_a_late_event_is_set_aside_with_its_columns_and_stays_late_after_a_crash(deploy):
    rig = deploy(PEAKS)
    rig.write((0, "a", 99))
    rig.go_to(5)
    rig.write((5, "a", 99))
    rig.write((1, "a", 97))
    rig.crash()
    rig.deploy()
    assert rig.results("Peaks") == [("a", 0, 1)]
    ((kind, origin, event),) = [
        (row["kind"], row["origin"], json.loads(row["text"])) for row in rig.set_aside
    ]
    assert (kind, origin, event["v"], event["id"]) == ("late", str(rig.file), 97, "3")
    assert rig.status()["events"]["R"]["late"] == 1


def test_why_sees_the_events_that_the_reader_dropped(deploy):
    rig = deploy(HIGH)
    rig.write((0, "a", 40), (0, "a", 41))
    answer = ask_server(rig.server, Standing.of(rig.server), Question("High"), {})
    assert "41" in json.dumps(answer) and not any("recent input" in note for note in answer["notes"])


def test_a_result_is_timed_from_when_the_reader_could_have_had_its_event(deploy, monkeypatch):
    rig = deploy(HIGH.replace(";", " QOS latency <= 1 s;"))
    monkeypatch.setattr(rig.server.engine, "_clock", lambda: rig.now)
    rig.now += 3 * SECOND
    rig.write((3, "a", 99))
    assert rig.status()["engine"]["streams"]["High"]["overdue"] == 1


def test_a_start_is_refused_when_the_readers_journal_is_gone(deploy):
    rig = deploy(HIGH)
    rig.write((0, "a", 99))
    rig.server.checkpoint()
    rig.crash()
    for path in rig.settings.state.glob("readers/*.log"):
        path.unlink()
    with pytest.raises(DataError, match=r"readers.*is cut short"):
        rig.deploy()
    rig.server = None


def test_the_journal_does_not_grow_for_ever_beside_a_quiet_stream(deploy, monkeypatch):
    monkeypatch.setattr("gridcep.state.log.SEGMENT_BYTES", 1_000)
    rig, sizes = deploy(HIGH + "CREATE STREAM Q (ts TIMESTAMP) TIME ts;", ["Q"]), []
    for second in range(0, 200, 5):
        rig.now += 4 * SECOND
        rig.write(*((second, f"m{n}", 99, None) for n in range(20)))
        rig.server.checkpoint()
        sizes.append(rig.stored("readers/*.log"))
    assert max(sizes[20:]) < 1.5 * max(sizes[:20])
    rig.crash()
    assert len(rig.deploy().results("High")) == 800


def test_serve_opens_a_folder_that_was_stopped_and_not_one_that_was_killed(deploy):
    rig = deploy(HIGH)
    rig.write((0, "a", 99))
    rig.crash()
    with pytest.raises(gridcep.Error, match="stop"):
        rig.start()
    rig.deploy().server.stop()
    rig.server.run()
    rig.crash()
    rig.start().write((1, "b", 98))
    assert rig.results("High") == [("a", 99), ("b", 98)]


@pytest.mark.parametrize("later", [[], [(0, "c", 99)]])
def test_a_step_that_does_not_reach_its_worker_is_made_up_for(deploy, later):
    rig = deploy(HIGH)
    rig.write((0, "a", 99))
    with patch.object(fake_hosts._Worker, "execute", side_effect=Outage("cut")):
        rig.write((0, "b", 99))
    rig.write(*later)
    assert sorted(rig.results("High")) == [("a", 99), ("b", 99), *[("c", 99)] * len(later)]


def test_a_stream_may_be_declared_anew_just_before_a_crash(deploy):
    rig = deploy(HIGH)
    rig.write((0, "a", 99))
    text = (
        (STREAM + HIGH).replace("id TEXT)", "id TEXT, site TEXT)").replace("PRODUCER meter", "PRODUCER site")
    )
    rig.do(rig.server.edit(lambda rules: replace(rules, text=text)))
    rig.settings = replace(rig.settings, rules=replace(rig.settings.rules, text=text))
    rig.crash()
    rig.deploy().write((1, "b", 98))
    assert rig.results("High") == [("a", 99), ("b", 98)]


def test_an_input_that_is_out_of_reach_for_a_while_keeps_its_position(deploy):
    rig = deploy(HIGH, ["R"])
    rig.write((0, "a", 99, None))
    with patch.object(rig.server.readers.sources[1], "home", lambda: None):
        rig.hosts.lose("c")
        rig.settle()
    rig.hosts.lose("c")
    rig.write((1, "b", 99, None))
    assert rig.results("High") == [("a", 99), ("b", 99)]


def test_damage_before_the_journal_s_last_record_refuses_the_start(deploy):
    rig = deploy(HIGH)
    (path,) = rig.settings.state.glob("readers/*.log")
    sound = path.stat().st_size
    for meter in "ab":
        rig.hosts.readers["$driver"].call("post", "R", [json.dumps({"ts": at(1), "meter": meter}).encode()])
    rig.crash()
    data = bytearray(path.read_bytes())
    data[sound + 20] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=f"{path.name} is damaged"):
        rig.deploy()
    rig.server = None


@pytest.mark.parametrize("victim", ["reader", "driver"])
def test_an_event_stays_late_when_its_stream_meets_one_that_the_driver_reads(deploy, victim):
    rig = deploy("""CREATE STREAM C (ts TIMESTAMP, meter TEXT) TIME ts PRODUCER meter;
        CREATE STREAM B AS SELECT meter, ts FROM C UNION ALL SELECT meter, ts FROM R;
        CREATE STREAM N AS SELECT window_start, count(*) AS n
        FROM TABLE(TUMBLE(TABLE B, DESCRIPTOR(ts), 4 SECONDS)) GROUP BY window_start;""")
    for second in range(11):
        rig.go_to(second + 0.1)
        rig.write((second, f"m{second % 3}", 99), *[(1, "m0", 5)] * (second == 8))
        rig.send("C", {"ts": at(second), "meter": f"m{second % 3}"})
    if victim == "reader":
        rig.hosts.lose("c")
    else:
        rig.crash()
        rig.deploy()
    rig.go_to(22)
    rig.settle()
    assert (rig.results("N"), len(rig.set_aside)) == ([(0, 8), (4, 8), (8, 6)], 1)
