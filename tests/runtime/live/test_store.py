import errno
import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from gridcep.model.errors import DataError
from gridcep.model.state import encode
from gridcep.runtime.live import store
from gridcep.runtime.live.outbox import Outbox, count_waiting
from gridcep.runtime.live.refusals import Refusals
from gridcep.runtime.live.store import Store
from gridcep.state import log
from gridcep.state import store as checkpoints
from tests.crashes import crash_images
from tests.runtime.live.rig import at
from tests.services import wait_until


def append(opened, entry):
    opened.append(entry)
    opened.sync()


def save(opened, name):
    opened.save(encode({"name": name}), opened.position)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Checkpoints "two" and "three", each followed by a file of two entries."""
    monkeypatch.setattr(log, "SEGMENT_BYTES", 20)
    with closing(Store(tmp_path)) as written:
        for name in (b"one", b"two", b"three"):
            save(written, name)
            append(written, name + b" a")
            if name == b"three":
                monkeypatch.undo()
            append(written, name + b" b")
    return tmp_path


JOURNAL_2, JOURNAL_3 = (f"journal-{start:020}.log" for start in (26, 52))


def recover(folder):
    with closing(Store(folder)) as opened:
        saved = opened.load()
        return saved and saved.get("name", "released"), list(opened.entries())


def newest(folder, kind):
    return max(folder.glob(f"{kind}-*"))


def test_two_checkpoints_are_kept(folder):
    assert recover(folder) == (b"three", [b"three a", b"three b"])
    assert len(list(folder.glob("checkpoint-*"))) == len(list(folder.glob("journal-*"))) == 2


def test_any_cut_or_flipped_byte_falls_back_without_loss_and_says_so(folder, caplog):
    path = newest(folder, "checkpoint")
    sound = path.read_bytes()
    flipped = [sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :] for i in range(len(sound))]
    for damaged in [*flipped, *(sound[:i] for i in range(len(sound)))]:
        path.write_bytes(damaged)
        assert recover(folder) == (b"two", [b"two a", b"two b", b"three a", b"three b"])
    assert "is damaged. Falling back" in caplog.text


def test_the_sound_checkpoint_stays_the_fallback(folder):
    newest(folder, "checkpoint").write_bytes(b"")
    opened = Store(folder)
    opened.load()
    save(opened, b"four")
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
    path.write_bytes(sound + sound[:12])
    assert recover(folder) == (b"three", [b"three a", b"three b"])
    path.write_bytes(sound.replace(b"three b", b"three B"))
    with pytest.raises(DataError, match=f"damaged at byte {len(sound) // 2}"):
        recover(folder)
    path.write_bytes(sound.replace(b"three a", b"three A"))
    with pytest.raises(DataError, match="damaged at byte 0"):
        recover(folder)


def test_a_later_format_is_refused_and_not_taken_for_damage(folder, monkeypatch):
    monkeypatch.setattr(checkpoints, "VERSION", checkpoints.VERSION + 1)
    opened = Store(folder)
    save(opened, b"four")
    opened.close()
    monkeypatch.undo()
    with pytest.raises(DataError, match="checkpoint-0000000004 has format version"):
        recover(folder)


def test_a_deleted_journal_of_acknowledged_events_refuses_the_start(make_rig):
    rig = make_rig("CREATE STREAM S (ts TIMESTAMP, v BIGINT) TIME ts; CREATE STREAM Copy AS SELECT v FROM S;")
    for first in range(0, 800, 100):
        rig.send("S", *({"ts": at(0), "v": v} for v in range(first, first + 100)))
        if first == 200:
            rig.server.checkpoint()
    rig.crash()
    journal = newest(rig.settings.state, "journal")
    backup = journal.rename(rig.folder / "backup")
    for _ in range(2):
        with pytest.raises(DataError, match=f"{journal} is missing.*lose input"):
            rig.start()
    backup.rename(journal)
    assert rig.start().results("Copy") == [(v,) for v in range(800)]


TWO, THREE = [b"two a", b"two b"], [b"three a", b"three b"]


@pytest.mark.parametrize(
    ("deleted", "cost", "left"),
    [
        ([JOURNAL_3], "lose input", (b"three", [])),
        ([JOURNAL_2], "hold all input", (b"three", THREE)),
        (["checkpoint-0000000003"], "hold all input", (b"two", TWO + THREE)),
        (["checkpoint-0000000003", JOURNAL_3], "lose input", (b"two", TWO)),
        (["checkpoint-0000000003", JOURNAL_2], "lose input", (b"two", THREE)),
        (["acknowledged"], "without that check", (b"three", THREE)),
    ],
)
def test_a_missing_file_is_named_and_the_advice_works(folder, deleted, cost, left):
    for name in deleted:
        (folder / name).unlink()
    with pytest.raises(DataError, match=cost) as refusal:
        recover(folder)
    assert all(f"{folder / name} is missing" in str(refusal.value) for name in deleted)
    (folder / "acknowledged").write_bytes(b"")
    assert recover(folder) == left
    with closing(Store(folder)) as opened:
        opened.load()
        append(opened, b"more")
    assert recover(folder) == (left[0], [*left[1], b"more"])


@pytest.mark.parametrize("pattern", ["checkpoint-*", "*-*"])
def test_a_folder_without_its_checkpoints_is_not_taken_for_new(folder, pattern):
    for path in folder.glob(pattern):
        path.unlink()
    assert store.has_checkpoint(folder)
    with pytest.raises(DataError, match=r"checkpoint-0000000003 is missing.*use a new one"):
        recover(folder)


@pytest.mark.parametrize("name", [JOURNAL_2, JOURNAL_3])
def test_a_journal_that_is_cut_anywhere_is_refused(folder, name):
    newest(folder, "checkpoint").write_bytes(b"")
    for size in reversed(range((folder / name).stat().st_size)):
        os.truncate(folder / name, size)
        with pytest.raises(DataError, match=f"{name} is cut short.*lose input"):
            recover(folder)


def test_a_torn_record_of_lengths_refuses_nothing(folder, caplog):
    os.truncate(folder / "acknowledged", 20)
    assert recover(folder) == (b"three", THREE)
    assert "acknowledged is damaged" in caplog.text


@pytest.mark.parametrize("released", [False, True])
def test_no_crash_while_writing_causes_a_refusal(tmp_path, monkeypatch, released):
    folder, images = tmp_path / "state", []
    if released:
        shutil.copytree(Path(__file__).parent / "saved/version-1", folder)
    before = after = recover(folder)

    def with_image(act):
        def acting(*args, **options):
            images.append((shutil.copytree(folder, tmp_path / str(len(images))), [before, after]))
            return act(*args, **options)

        return acting

    with closing(Store(folder)) as opened, monkeypatch.context() as patch:
        opened.load()
        patch.setattr(log, "SEGMENT_BYTES", 20)
        for name in ("write", "pwrite", "fsync", "replace", "unlink"):
            patch.setattr(os, name, with_image(getattr(os, name)))
        for step in [b"entry"] * released + [b"1", b"entry", b"2", b"3", b"entry", b"entry", b"4"]:
            before, after = after, (after[0], [*after[1], step]) if step == b"entry" else (step, [])
            append(opened, step) if step == b"entry" else save(opened, step)
    assert len(images) > 30
    for image, allowed in images:
        assert recover(image) in allowed


def test_entries_are_written_again_after_a_sync_has_failed(folder, monkeypatch):
    def lose_them(_):
        path = newest(folder, "journal")
        path.write_bytes(path.read_bytes().replace(b"more", bytes(4)))
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with closing(Store(folder)) as opened:
        opened.load()
        opened.append(b"more")
        with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
            patch.setattr(os, "fdatasync", lose_them)
            opened.sync()
        opened.sync()
    assert recover(folder) == (b"three", [*THREE, b"more"])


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
    monkeypatch.setattr(log, "SEGMENT_BYTES", 40)
    sink = FlakySink(takes=0)
    for takes, numbers in [(0, range(20)), (7, range(20, 25)), (15, ()), (99, range(25, 30))]:
        sink.takes = takes
        box = Outbox(tmp_path / "id", sink, "sink", Refusals(tmp_path / "refused.jsonl", "S", "sink"))
        box.start()
        for number in numbers:
            box.append(b"%d\n" % number)
            box.sync()
        wait_until(lambda box=box: box.failure or not box.status()["waiting"])
        assert box.lines_since(18)[:2] == [b"18", b"19"]
        box.release(18)
        box.close()
    assert [(result.id, json.loads(result.payload)) for result in sink.results] == [
        (f"id-{number + 1}", number) for number in range(30)
    ]
    assert box.waiting_bytes == 0
    assert int(min(tmp_path.glob("id/*.log")).stem) > 200


def sent_from(folder, more=b""):
    sink = FlakySink(takes=99)
    with closing(Outbox(folder, sink, "sink", Refusals(folder / "refused", "S", "sink"))) as box:
        box.lines_since(9)
        box.start()
        box.append(more)
        wait_until(lambda: not box.waiting_bytes)
    return [(result.id, int(result.payload)) for result in sink.results]


def test_a_released_outbox_keeps_its_ids_wherever_a_crash_ends_its_import(tmp_path):
    (folder := tmp_path / "id").mkdir()
    for first, lines in [(2, b"3\n4\n5\n"), (5, b"6\n7\n8\n9\n1"), (9, b"")]:
        (folder / f"{first:020}.jsonl").write_bytes(lines)
    (folder / "sent").write_bytes((3).to_bytes(8, "little"))
    with crash_images(folder) as images:
        assert count_waiting(folder) == 6
    assert len(images) >= 6 and not list(folder.glob("*.jsonl"))
    for image in [*images, folder]:
        assert sent_from(image, b"10\n") == [(f"id-{number}", number) for number in range(4, 11)]


def test_the_ids_of_results_that_are_gone_are_not_used_again(tmp_path, caplog):
    assert sent_from(tmp_path / "id", b"1\n") == [("id-10", 1)]
    assert "Up to 9 results for sink are gone" in caplog.text
