"""State folders written by earlier versions must still open, and go on as if nothing had happened.

`python -m tests.runtime.live.test_saved_state` writes the folder of the present format version, and beside
it the results that this version goes on to give.
"""

import re
import shutil
import tempfile
from pathlib import Path

import pytest

from gridcep.cli.live_options import table_readers
from gridcep.formats.options import ReadOptions
from gridcep.state.store import VERSION
from tests.crashes import crash_images
from tests.runtime.live.rig import Rig, at, route
from tests.runtime.live.test_live_server import COPY, take, taken
from tests.services import read_lines, wait_until

SAVED = Path(__file__).parent / "saved"


def open_rig(folder):
    sql = (SAVED / "app.sql").read_text()
    return Rig(folder, sql, tables=table_readers([f"Meters={SAVED / 'Meters.csv'}"], ReadOptions())).start()


def play(rig, seconds):
    for second in seconds:
        meter = f"m{second % 3}"
        rig.send("Reading", {"ts": at(second), "id": second, "meter": meter, "volts": 195 + second * 7 % 40})
        if second % 7 == 0:
            rig.send("Cover", {"ts": at(second), "meter": meter})


def first_part(rig):
    """Leaves a checkpoint with open state of every kind, and a journal with steps and a change."""
    play(rig, range(25))
    rig.server.checkpoint()
    play(rig, range(25, 28))
    rig.put("CREATE STREAM Added AS SELECT ts FROM Cover")
    play(rig, range(28, 33))


def second_part(rig):
    written = len(read_lines(rig.folder / "out.jsonl"))
    rig.send("Reading", {"ts": at(32), "id": 32, "meter": "m0", "volts": 0})
    play(rig, range(33, 90))
    rig.go_to(120)
    rig.crash()
    return sorted(map(str, read_lines(rig.folder / "out.jsonl")[written:]))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("fall_back", [False, True])
def test_a_saved_state_folder_goes_on_as_under_the_version_that_saved_it(
    tmp_path, caplog, version, fall_back
):
    caplog.set_level("INFO")
    expected = (SAVED / f"version-{version}.txt").read_text().splitlines()
    for name in re.findall(r"CREATE STREAM (\w+) AS", (SAVED / "app.sql").read_text()):
        assert any(f"'{name}'" in row for row in expected), name

    shutil.copytree(SAVED / f"version-{version}", tmp_path / "restored/state")
    if fall_back:
        max(tmp_path.glob("restored/state/checkpoint-*")).write_bytes(b"")
    assert second_part(open_rig(tmp_path / "restored")) == expected
    assert "afresh" not in caplog.text and "reset" not in caplog.text
    assert re.search("Journal entries after its checkpoint: [1-9]", caplog.text)


def test_released_results_that_wait_keep_their_ids_wherever_a_crash_ends_the_first_start(tmp_path, caplog):
    """The first release wrote the folder, with three results in its journal, and then sent these."""
    expected = read_lines(SAVED / "version-1-outbox.jsonl")

    def start(folder):
        return Rig(folder, COPY, outputs=[route("Copy", f"python:{take.__module__}:take")]).start()

    taken[:] = ["away"]
    with crash_images(shutil.copytree(SAVED / "version-1-outbox", tmp_path / "state")) as images:
        rig = start(tmp_path)
        rig.server.checkpoint()
    rig.crash()
    assert len(images) > 8 and not [
        *tmp_path.glob("state/journal-??????????"),
        *tmp_path.glob("state/*/*/*.jsonl"),
    ]
    for image in [*images, tmp_path / "state"]:
        taken.clear()
        rig = start(image.parent)
        rig.send("S", {"ts": at(4), "v": 7})
        wait_until(lambda: len(taken) >= len(expected), step=0.002)
        rig.crash()
        assert taken == expected
    assert "damaged" not in caplog.text


def save():
    with tempfile.TemporaryDirectory() as folder:
        rig = open_rig(Path(folder))
        first_part(rig)
        rig.crash()
        target = SAVED / f"version-{VERSION}"
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(rig.settings.state, target, ignore=shutil.ignore_patterns("lock"))
        target.with_suffix(".txt").write_text("".join(f"{row}\n" for row in second_part(rig.start())))


if __name__ == "__main__":
    save()
