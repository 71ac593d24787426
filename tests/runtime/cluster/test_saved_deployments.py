"""State folders that an earlier `deploy` wrote must still open, and go on as if nothing had happened.

`python -m tests.runtime.cluster.test_saved_deployments FOLDER` writes those of the present version there.
"""

import os
import re
import shutil
import sys
import tempfile
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import gridcep
from gridcep.cli import deploy_files
from gridcep.cli.file_options import FileFlags
from gridcep.cli.live_options import table_readers
from gridcep.cli.results import Destinations
from gridcep.connectors.files import input as file_input
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import ProgramError
from gridcep.model.state import encode
from gridcep.runtime.cluster.control import read_status
from gridcep.runtime.cluster.files import readers
from gridcep.runtime.cluster.files.ledger import Ledger
from gridcep.runtime.cluster.live.server import ClusterServer, EngineMaker
from gridcep.runtime.cluster.opening import LOCAL, Site
from tests.crashes import crash_images
from tests.runtime.cluster import rig
from tests.runtime.live import test_saved_state as served
from tests.runtime.live.rig import Rig
from tests.services import read_lines
from tests.state.rig import salt_ids

SAVED = Path(__file__).resolve().parent / "saved"
# The fingerprint of a run holds each file's path, size and time of change.
TRADES, CHANGED_AT = Path("trades.csv"), 1_767_225_600


@pytest.fixture(autouse=True)
def unmeasured(monkeypatch):
    """Or the replicas would depend on how fast this machine is."""
    monkeypatch.setattr("gridcep.runtime.cluster.live.server.Adaptation.look", lambda self, now: None)


class Deployed(Rig):
    """The rules of serve's saved folders, which keep state of every kind, in replicas."""

    def __init__(self, folder, workers=5):
        tables = table_readers([f"Meters={served.SAVED / 'Meters.csv'}"], ReadOptions())
        super().__init__(folder, (served.SAVED / "app.sql").read_text(), tables=tables)
        maker = EngineMaker(*rig.site(workers=workers))
        self.server = ClusterServer(self.settings, maker, None, lambda: self.now)
        self.server.maker = maker
        self.server.__enter__()


@pytest.mark.parametrize(
    ("version", "workers", "fall_back"),
    [
        *((f"version-{number}", *how) for number in (1, 2) for how in [(5, False), (5, True), (2, False)]),
        ("version-3", 2, False),
    ],
)
def test_a_saved_live_deployment_goes_on_as_under_the_version_that_saved_it(
    tmp_path, caplog, version, workers, fall_back
):
    caplog.set_level("INFO")
    # Those of the first release go on as its server did.
    results = SAVED / version / "live.txt" if version == "version-3" else served.SAVED / "version-1.txt"
    expected = results.read_text().splitlines()
    state = shutil.copytree(SAVED / version / "live", tmp_path / "restored/state")
    before = read_status(state)
    assert not before["running"]
    if fall_back:
        max(state.glob("checkpoint-*")).write_bytes(b"")
    restored = Deployed(state.parent, workers)
    units = restored.status()["engine"]["units"]
    replicas = [name for name in units if name.startswith("Suspected.situation")]
    if workers == 2:
        assert replicas == ["Suspected.situation"]
    else:
        assert units.keys() >= before["units"].keys() and len(replicas) > 1
    assert served.second_part(restored) == expected
    assert "afresh" not in caplog.text and "reset" not in caplog.text
    assert re.search("Journal entries after its checkpoint: [1-9]", caplog.text)


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_serve_goes_on_from_a_released_deployment(tmp_path, version):
    shutil.copytree(SAVED / version / "live", tmp_path / "state")
    expected = (served.SAVED / "version-1.txt").read_text().splitlines()
    assert served.second_part(served.open_rig(tmp_path)) == expected


def test_a_deployment_goes_on_from_a_released_folder_of_serve(tmp_path):
    shutil.copytree(served.SAVED / "version-1", tmp_path / "state")
    expected = (served.SAVED / "version-1.txt").read_text().splitlines()
    assert served.second_part(Deployed(tmp_path)) == expected


def test_serve_refuses_the_state_of_a_device_and_leaves_it_alone(tmp_path):
    state = shutil.copytree(SAVED.parents[1] / "device/saved/version-1/hub", tmp_path / "state")
    before = {path: path.read_bytes() for path in state.iterdir() if path.is_file()}
    with pytest.raises(ProgramError, match="Use one of its own"):
        served.open_rig(tmp_path)
    assert {path: path.read_bytes() for path in before} == before


def run_over_files(state, **arrangements):
    """In the current folder."""
    sql, topology = (SAVED / "app.sql").read_text(), (SAVED / "topology.yaml").read_text()
    shutil.copyfile(SAVED / TRADES, TRADES)
    os.utime(TRADES, (CHANGED_AT, CHANGED_AT))
    with closing(Ledger(state)) as ledger:
        return rig.deployed(sql, {"Trade": TRADES}, *rig.site(topology), ledger=ledger, **arrangements)


@pytest.mark.parametrize(("version", "done"), [("version-1", 197), ("version-2", 131), ("version-3", 225)])
def test_a_saved_run_over_files_goes_on_from_its_checkpoint(tmp_path, monkeypatch, caplog, version, done):
    salt_ids(monkeypatch)
    monkeypatch.chdir(tmp_path)
    results, rejects, _, run = run_over_files(shutil.copytree(SAVED / version / "files", tmp_path / "state"))
    assert f"Going on from the checkpoint, after {done} events" in caplog.text
    assert results == rig.embedded((SAVED / "app.sql").read_text(), {"Trade": TRADES})
    assert {query for query, _ in results} == {"Speculation", "SpeculativeCustomer"}
    assert ([reject.place.line for reject in rejects], run.rows) == ([52, 352], 398)


def test_a_crash_anywhere_in_the_import_of_a_run_over_files_loses_nothing(tmp_path):
    def contents(folder):
        with closing(Ledger(folder)) as ledger:
            return encode(ledger.peek()), list(ledger.commits())

    with crash_images(shutil.copytree(SAVED / "version-1/files", tmp_path / "state")) as images:
        whole = contents(tmp_path / "state")
    assert len(whole[1]) > 1 and len(images) > 5 and not list(tmp_path.glob("state/run-*"))
    assert all(contents(image) == whole for image in images)


@pytest.mark.parametrize("victim", [None, "worker-2"])
def test_a_released_run_with_several_readers_keeps_its_numbering(tmp_path, monkeypatch, caplog, victim):
    monkeypatch.chdir(tmp_path)
    head, *lines = (SAVED / TRADES).read_text().splitlines(keepends=True)
    for number in range(3):
        Path(f"{number}.csv").write_text(head + "".join(lines[number::3]))
        os.utime(f"{number}.csv", (CHANGED_AT, CHANGED_AT))
    sql, paths, (pool, placer) = (SAVED / "divided.sql").read_text(), {"Trade": "*.csv"}, rig.site()
    pool.doom |= {40: victim} if victim else {}
    with closing(Ledger(shutil.copytree(SAVED / "version-2/divided", tmp_path / "state"))) as ledger:
        results, rejects, _, run = rig.deployed(sql, paths, pool, placer, ledger=ledger, checkpoint_seconds=0)
    assert "Going on from the checkpoint" in caplog.text
    assert results == rig.embedded(sql, paths)
    assert (len(rejects), run.rows, run.recoveries) == (2, 398, bool(victim))


def test_a_released_run_of_queries_that_are_planned_otherwise_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(SAVED / TRADES, TRADES)
    os.utime(TRADES, (CHANGED_AT, CHANGED_AT))
    app, state = SAVED / "pinned.sql", shutil.copytree(SAVED / "version-2/pinned", tmp_path / "state")
    monkeypatch.setattr(deploy_files, "open_site", lambda *_, **__: nullcontext(Site(*rig.site())))
    monkeypatch.setattr(deploy_files, "isolate_this_process", lambda: None)
    written = Destinations(outputs=["Minutes=minutes.jsonl", "Peaks=peaks.jsonl"])
    orders = deploy_files.FileOrders(
        app, [str(TRADES)], None, FileFlags(), "UTC", written, None, False, state, 9
    )
    deploy_files.deploy_files(SimpleNamespace(address=LOCAL, topology=None, workers=4), orders)
    assert "Going on from the checkpoint" in caplog.text
    with pytest.warns(UserWarning, match="set aside"):
        expected = gridcep.query(app, Trade=TRADES)["peak"].to_pylist()
    assert [row["peak"] for row in read_lines(Path("peaks.jsonl"))] == expected != []


def save(target):
    def stop_halfway(run):
        if run.checkpoints > 2:
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        live = Deployed(Path())
        served.first_part(live)
        live.crash()
        patch.setattr(file_input, "BLOCK_BYTES", 2_048)
        patch.setattr(file_input, "_SMALL_BYTES", 0)
        patch.setattr(readers, "_ROWS_PER_READ", 1)
        with suppress(KeyboardInterrupt):
            run_over_files(Path("files"), checkpoint_seconds=0, on_progress=stop_halfway)
        for state, name in (("state", "live"), ("files", "files")):
            shutil.copytree(state, target / name, ignore=shutil.ignore_patterns("lock"))
        steady = served.open_rig(Path("steady"))
        served.first_part(steady)
        (target / "live.txt").write_text("".join(f"{row}\n" for row in served.second_part(steady)))


if __name__ == "__main__":
    save(Path(sys.argv[1]).resolve())
