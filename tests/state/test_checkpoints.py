import random
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

from gridcep.model.errors import DataError
from gridcep.model.state import Frozen, encode
from gridcep.state import log
from gridcep.state.capture import Capture
from gridcep.state.store import Checkpoints


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 2_000)


def part(name):
    return pa.record_batch({"v": [name] * 100})


def save(checkpoints, kept, new):
    for name in new:
        checkpoints.write(name, part(name))
    checkpoints.commit(encode({"names": [*kept, *new]}), 0, [*kept, *new])
    checkpoints.prune()


def loaded(folder):
    with closing(Checkpoints(folder)) as checkpoints:
        names = checkpoints.load()["names"]
        assert all(checkpoints.read(name) == part(name) for name in names)
        return names


def test_a_part_is_shared_by_later_checkpoints_and_dead_ones_leave_the_disk(tmp_path):
    chance, checkpoints, names = random.Random(1), Checkpoints(tmp_path), list(range(10))
    save(checkpoints, [], names)
    size = sum(path.stat().st_size for path in tmp_path.glob("parts-*"))
    save(checkpoints, names, [])
    assert sum(path.stat().st_size for path in tmp_path.glob("parts-*")) == size
    for name in range(10, 90):
        # The first part never changes, which must not keep all that follows it.
        before, kept = names, [0, *chance.sample(names[1:], 8)]
        save(checkpoints, kept, [name])
        names = [*kept, name]
        assert loaded(tmp_path) == names
        assert sum(path.stat().st_size for path in tmp_path.glob("parts-*")) < 4 * size
        if name % 10 == 0:
            checkpoints.close()
            (checkpoints := Checkpoints(tmp_path)).load()
    checkpoints.close()
    max(tmp_path.glob("checkpoint-*")).write_bytes(b"")
    assert loaded(tmp_path) == before


def test_a_damaged_part_falls_back_or_is_refused_with_its_file(tmp_path, caplog):
    with closing(Checkpoints(tmp_path)) as checkpoints:
        save(checkpoints, [], [1, 2])
        save(checkpoints, [1], [3])
    first, last = sorted(tmp_path.glob("parts-*"))
    last.write_bytes(last.read_bytes()[:-9])
    assert loaded(tmp_path) == [1, 2] and f"{last} is damaged" in caplog.text
    # Another part comes to lie where the lost one was.
    with closing(Checkpoints(tmp_path)) as checkpoints:
        checkpoints.load()
        checkpoints.write(4, part(4))
    assert loaded(tmp_path) == [1, 2]
    first.write_bytes(first.read_bytes().replace(b"\x01\0\0\0\0\0\0\0" * 2, bytes(16)))
    with pytest.raises(DataError, match=f"No checkpoint .* {first} is damaged at byte 0"):
        loaded(tmp_path)


def test_a_detached_state_is_of_the_moment_at_which_it_was_captured():
    numbers, ids, queued = np.arange(3), {1: 2, 3: None}, Frozen([["events", part(1)]])
    state = {
        "own": [numbers, pa.array(numbers), {"rows": pa.record_batch({"v": numbers})}, ids],
        "queue": queued,
    }
    expected = encode(state)
    detached = Capture(None).finish(lambda: state).detached()
    numbers[:], ids[1] = 9, 9
    assert encode(detached) == expected != encode(state)
    assert detached["queue"] is queued
