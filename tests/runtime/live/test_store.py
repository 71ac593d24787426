import json

import pytest

from gridcep.model.errors import DataError
from gridcep.runtime.live import outbox, store
from gridcep.runtime.live.outbox import Outbox
from gridcep.runtime.live.refusals import Refusals
from gridcep.runtime.live.store import Store
from tests.services import wait_until


@pytest.fixture
def folder(tmp_path):
    """Checkpoints "two" and "three", each followed by two entries."""
    written = Store(tmp_path)
    for name in (b"one", b"two", b"three"):
        written.save(name)
        written.append(name + b" a")
        written.append(name + b" b")
    written.close()
    return tmp_path


def recover(folder):
    opened = Store(folder)
    try:
        return opened.load(), list(opened.entries())
    finally:
        opened.close()


def newest(folder, kind):
    return max(folder.glob(f"{kind}-*"))


def test_two_checkpoints_are_kept(folder):
    assert recover(folder) == (b"three", [b"three a", b"three b"])
    assert len(list(folder.glob("checkpoint-*"))) == len(list(folder.glob("journal-*"))) == 2


def test_any_cut_or_flipped_byte_falls_back_without_loss_and_says_so(folder, caplog):
    path = newest(folder, "checkpoint")
    sound = path.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    for damaged in [*flipped, *(sound[:at] for at in range(len(sound)))]:
        path.write_bytes(damaged)
        assert recover(folder) == (b"two", [b"two a", b"two b", b"three a", b"three b"])
    assert "is damaged. Falling back" in caplog.text


def test_the_sound_checkpoint_stays_the_fallback(folder):
    newest(folder, "checkpoint").write_bytes(b"")
    opened = Store(folder)
    opened.load()
    opened.save(b"four")
    opened.close()
    newest(folder, "checkpoint").write_bytes(b"")
    assert recover(folder) == (b"two", [b"two a", b"two b", b"three a", b"three b"])


def test_with_no_sound_checkpoint_it_refuses_to_start_afresh(folder):
    for path in folder.glob("checkpoint-*"):
        path.write_bytes(b"")
    with pytest.raises(DataError, match="No checkpoint"):
        recover(folder)


def test_an_unfinished_entry_is_dropped_but_damage_before_a_sound_one_is_refused(folder):
    path = newest(folder, "journal")
    sound = path.read_bytes()
    path.write_bytes(sound[:-1])
    assert recover(folder) == (b"three", [b"three a"])
    path.write_bytes(sound.replace(b"three a", b"three A"))
    with pytest.raises(DataError, match="damaged at byte 0"):
        recover(folder)


def test_a_later_format_is_refused_and_not_taken_for_damage(folder, monkeypatch):
    monkeypatch.setattr(store, "VERSION", store.VERSION + 1)
    opened = Store(folder)
    opened.save(b"four")
    opened.close()
    monkeypatch.undo()
    with pytest.raises(DataError, match="format version"):
        recover(folder)


class FlakySink:
    batch_size = 3

    def __init__(self, takes):
        self.takes = takes
        self.results = []

    def send(self, results):
        if len(self.results) >= self.takes:
            raise ConnectionError("away")
        self.results += results

    def close(self):
        pass


def test_an_outbox_keeps_order_and_ids_over_segments_and_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "_SEGMENT_BYTES", 10)
    sink = FlakySink(takes=0)
    for takes, numbers in [(0, range(20)), (7, range(20, 25)), (15, ()), (99, range(25, 30))]:
        sink.takes = takes
        box = Outbox(tmp_path / "id", sink, "sink", Refusals(tmp_path / "refused.jsonl", "S", "sink"))
        box.start()
        for number in numbers:
            box.append(b"%d\n" % number)
        wait_until(lambda box=box: box.failure or not box.status()["waiting"])
        assert box.lines_since(18)[:2] == [b"18", b"19"]
        box.release(18)
        box.close()
    assert [(result.id, json.loads(result.payload)) for result in sink.results] == [
        (f"id-{number + 1}", number) for number in range(30)
    ]
    assert box.waiting_bytes == 0
    assert int(min(tmp_path.glob("id/*.jsonl")).stem) > 10
