import errno
import os
import random
import threading
from contextlib import closing

import pytest

from gridcep.model.errors import DataError
from gridcep.state import log
from gridcep.state.log import Log


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 40)


def filled(folder, count=9):
    """Three records of 16 bytes in each segment."""
    with closing(Log(folder)) as made:
        for number in range(count):
            made.append([b"record %d" % number], durably=True)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("seed", range(5))
def test_it_does_what_a_list_does(tmp_path, seed):
    chance, kept, start, opened = random.Random(seed), [], 0, Log(tmp_path / "a/b", "x-")
    for _ in range(80):
        offsets = [start, *(end for end, _ in kept)]
        index = chance.randrange(len(offsets))
        match chance.randrange(8):
            case 0:
                opened.close()
                opened = Log(opened.folder, "x-")
            case 1:
                opened.release(start := offsets[index])
                kept = kept[index:]
            case 2:
                opened.move_end(offsets[index])
                kept = kept[:index]
            case 3:
                opened.sync()
            case _:
                records = [chance.randbytes(chance.randint(1, 30)) for _ in range(chance.randrange(3))]
                opened.append(records, durably=chance.random() < 0.5)
                for record in records:
                    kept.append(((kept[-1][0] if kept else start) + 8 + len(record), record))
        assert list(opened.read(start)) == list(Log(opened.folder, "x-").read(start)) == kept
    opened.close()
    assert opened.starts[0] > 0


def test_a_torn_end_is_left_alone_by_a_reader_and_replaced_by_a_writer(tmp_path):
    last = filled(tmp_path, 5)[-1]
    sound = last.read_bytes()
    for torn in [*(sound[:size] for size in range(16, 32)), sound[:16] + bytes(99)]:
        last.write_bytes(torn)
        with closing(Log(tmp_path)) as opened:
            assert (opened.end, last.read_bytes()) == (64, torn)
            opened.append([b"new"])
        assert [record for _, record in Log(tmp_path).read(48)] == [b"record 3", b"new"]


def test_a_gap_is_refused_with_the_name_of_a_file(tmp_path):
    first, second, third, _ = filled(tmp_path)
    for harm, message in [
        (lambda: third.write_bytes(third.read_bytes().replace(b"7", b"?")), f"{third} is damaged at byte 16"),
        (second.unlink, f"{first} is cut short, or the file after it is missing"),
        (first.unlink, f"A file before {third} is missing"),
    ]:
        harm()
        with pytest.raises(DataError, match=message):
            list(Log(tmp_path).read(0))


def test_it_goes_on_beyond_a_gap(tmp_path):
    filled(tmp_path, 4)
    with closing(Log(tmp_path)) as opened:
        opened.move_end(1000)
        opened.append([b"far"])
    assert list(Log(tmp_path).read(1000)) == [(1011, b"far")]


def test_no_room_for_a_new_segment_fails_no_append(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with closing(Log(tmp_path)) as opened:
        opened.append([b"first"])
        monkeypatch.setattr("gridcep.state.disk.sync_path", refuse)
        for _ in range(3):
            opened.append([bytes(50)], durably=True)
    assert len(list(Log(tmp_path).read(0))) == 4


def test_another_thread_may_sync_and_read(tmp_path):
    opened, seen = Log(tmp_path), []

    def follow():
        offset = 0
        while len(seen) < 300:
            opened.sync()
            for end, record in opened.read(offset):
                seen.append(int(record))
                offset = end
            opened.release(offset)

    follower = threading.Thread(target=follow)
    follower.start()
    for number in range(300):
        opened.append([b"%d" % number], durably=number % 7 == 0)
    follower.join()
    opened.close()
    assert seen == list(range(300))
