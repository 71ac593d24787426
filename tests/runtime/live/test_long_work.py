"""What takes long does not keep the server from its events, its health or a stop."""

import json
import os
import threading
import urllib.error
import urllib.request

import pyarrow as pa
import pytest

from gridcep.model.errors import DataError
from gridcep.operators.alarm import AlarmOperator
from gridcep.runtime.job import read_whole
from gridcep.runtime.live.rules import Rules
from gridcep.runtime.memory_input import MemoryInput
from gridcep.state import log
from tests.runtime.live.rig import at
from tests.services import free_port, read_lines, wait_until

COPY = "CREATE STREAM S (ts TIMESTAMP, v BIGINT) TIME ts; CREATE STREAM Copy AS SELECT v FROM S;"
NAMED = """CREATE TABLE Names (v BIGINT, name TEXT);
CREATE STREAM Named AS SELECT name FROM S JOIN Names ON S.v = Names.v;"""


@pytest.mark.parametrize("is_sound", [True, False])
def test_events_go_on_while_rules_compile_and_a_table_is_read(make_rig, monkeypatch, is_sound):
    names, reading, may_end, threads, compile_rules = (
        ["old"],
        threading.Event(),
        threading.Event(),
        [],
        Rules.compile,
    )

    def read_names(source):
        threads.append(threading.current_thread())
        assert reading.set() or may_end.wait(60)
        if names == [None]:
            raise DataError("The table is bad.")
        return pa.record_batch({"v": [1], "name": names})

    def post():
        server.post("S", [json.dumps({"ts": at(0), "v": 1}).encode()]).result(60)

    may_end.set()
    rig = make_rig(COPY + NAMED, tables={"names": lambda source: with_hidden(read_names(source), source)})
    server, names[0] = rig.server, "new" if is_sound else None
    may_end.clear(), reading.clear(), threads.clear()
    monkeypatch.setattr(
        Rules, "compile", lambda *args: threads.append(threading.current_thread()) or compile_rules(*args)
    )
    (loop := threading.Thread(target=server.run)).start()
    try:
        reloaded = server.reload(lambda: rig.settings.rules)
        assert reading.wait(60)
        post()
        assert not reloaded.done()
        may_end.set()
        assert (reloaded.exception(60) is None) == is_sound
        post()
    finally:
        may_end.set(), server.stop(), loop.join()
    assert len(threads) == 2 and loop not in threads
    assert rig.results("Named") == [("old",), ("new" if is_sound else "old",)]


def test_a_table_that_only_the_journal_knows_is_recovered_and_later_leaves_the_disk(make_rig, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 100)
    names = ["old"]
    rig = make_rig(
        COPY + NAMED, tables={"names": lambda source: with_hidden({"v": [1], "name": names}, source)}
    )
    names[0] = "new"
    rig.do(rig.server.reload(lambda: rig.settings.rules))
    rig.send("S", {"ts": at(0), "v": 1})
    rig.crash()
    max(rig.settings.state.glob("checkpoint-*")).write_bytes(b"")
    os.truncate(rig.folder / "out.jsonl", 0)
    assert rig.start().results("Named") == [("new",)]
    rig.server.checkpoint()
    assert not any(path.stat().st_size for path in rig.settings.state.glob("tables-*"))


def with_hidden(rows, source):
    return read_whole(MemoryInput(pa.table(rows)), source, None)[0]


HANGING = """
import os, time
from gridcep.runtime.embedded import Runtime
def push(*arguments, push=Runtime.push):
    while os.path.exists("hanging"):
        open("hung", "w").close()
        time.sleep(0.01)
    push(*arguments)
Runtime.push = push
"""


def health(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz", timeout=60) as answer:
            return json.load(answer)["status"]
    except urllib.error.HTTPError as refusal:
        with refusal:
            return json.load(refusal)["status"]
    except OSError:
        return None


@pytest.mark.slow
def test_a_step_that_never_ends_keeps_neither_health_nor_a_stop_waiting(serve, tmp_path):
    (tmp_path / "app.sql").write_text(COPY)
    (tmp_path / "in.jsonl").write_text(json.dumps({"ts": at(0), "v": 1}) + "\n")
    (tmp_path / "hanging").touch()
    port = free_port()
    server = serve(
        *("app.sql", "--state", "state", "--http", port),
        *("--input", "S=in.jsonl", "--output", "Copy=out.jsonl"),
    )
    server.command[2] = HANGING + server.command[2]
    # First in a step, and then in the recovery that repeats it.
    for expected in ("ok", "stalled"):
        server.start(ready=False)
        wait_until((tmp_path / "hung").exists)
        assert health(port) == expected
        server.stop()
        assert "without a checkpoint" in server.log and "Traceback" not in server.log
        (tmp_path / "hung").unlink()
    (tmp_path / "hanging").unlink()
    server.start().stop()
    assert read_lines(tmp_path / "out.jsonl") == [{"v": 1}]


LOW = """CREATE STREAM Low AS SELECT v, state FROM ALARM (S) PARTITION BY v
    RAISE WHEN second(ts) < 5 CLEAR WHEN second(ts) >= 5;"""


@pytest.mark.parametrize(
    ("added", "is_copied"),
    [
        ("SELECT v + 1 AS w FROM S", False),
        ("SELECT v FROM SILENCE OF S PARTITION BY v FOR 1 HOUR", False),
        ("SELECT v + 1 AS w FROM Low", True),
    ],
)
def test_a_new_rule_copies_only_the_state_that_leads_to_it(make_rig, monkeypatch, added, is_copied):
    rig, restore, copies = make_rig(COPY + LOW), AlarmOperator.restore, []
    monkeypatch.setattr(AlarmOperator, "restore", lambda *args: (copies.append(1), restore(*args)))
    rig.send("S", {"ts": at(0), "v": 1}, {"ts": at(0), "v": 2})
    rig.go_to(1)
    assert "Low" in rig.put(f"CREATE STREAM New AS {added}").kept
    assert bool(copies) == is_copied
    rig.live("S", 6, v=1)
    rig.crash()
    rig.start().live("S", 7, v=2)
    rig.go_to(9)
    assert rig.results("Low") == [(1, "raised"), (2, "raised"), (1, "cleared"), (2, "cleared")]
