"""Every driver finds its state again: that of the first release, under other ids, and after an edit."""

import json
import tarfile
from collections import Counter
from functools import cache

import pytest

import gridcep
from tests.state.drivers import DRIVERS, first_part, second_part
from tests.state.rig import HERE, PLAIN, SQL, drop_pass, later_results, salt_ids
from tests.state.test_edits import HARMLESS

SAMPLES = ["by-hash", "by-name"]


def steady_kind(driver):
    return "devices" if driver in ("devices", "gateway") else "serve"


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    """What a driver that never stopped gives."""

    @cache
    def results(driver, sql):
        kind = DRIVERS[steady_kind(driver)]
        return second_part(first_part(kind(tmp_path_factory.mktemp("steady"), sql)))

    return results


def unpack(sample, folder):
    with tarfile.open(HERE / "saved" / f"{sample}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("driver", DRIVERS)
def test_a_saved_folder_goes_on_under_other_ids(tmp_path, caplog, steady, monkeypatch, driver, sample):
    expected = steady(driver, SQL)
    unpack(sample, tmp_path)
    salt_ids(monkeypatch)
    assert second_part(DRIVERS[driver](tmp_path / driver, SQL)) == expected != []
    assert "afresh" not in caplog.text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_saved_engine_goes_on_under_other_ids(tmp_path, monkeypatch, sample):
    unpack(sample, tmp_path)
    salt_ids(monkeypatch)
    engine = gridcep.Engine(SQL, snapshot=(tmp_path / "engine.snapshot").read_bytes())
    assert later_results(engine) == json.loads((tmp_path / "engine.json").read_text())


def test_a_released_snapshot_under_other_rules_reports_what_it_cannot_find(tmp_path):
    unpack("by-hash", tmp_path)
    sql = SQL.replace("FOR 30 SECONDS", "FOR 31 SECONDS")
    with pytest.warns(UserWarning, match="afresh: Silent, Reasons"):
        gridcep.Engine(sql, snapshot=(tmp_path / "engine.snapshot").read_bytes())


def all_edits(sql):
    for name in ("qos", "select items", "variables", "columns", "declarations"):
        sql = HARMLESS[name](sql)
    return sql


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_restart_with_harmless_edits_keeps_state(tmp_path, caplog, driver):
    def later(driver):
        before = Counter(driver.results())
        return Counter(second_part(driver)) - before

    edited = all_edits(PLAIN)
    first_part(DRIVERS[driver](tmp_path / "edited", PLAIN)).crash()
    expected = later(first_part(DRIVERS[steady_kind(driver)](tmp_path / "steady", edited)))
    assert later(DRIVERS[driver](tmp_path / "edited", edited)) == expected != {}
    assert "afresh" not in caplog.text


@pytest.mark.parametrize("driver", ["devices", "gateway"])
def test_devices_go_on_at_once_with_other_variables(tmp_path, steady, driver):
    unpack("by-name", tmp_path)
    assert second_part(DRIVERS[driver](tmp_path / driver, HARMLESS["variables"](SQL))) == steady(driver, SQL)


@pytest.mark.parametrize("without", ["fuse_selects", "drop_identities"])
def test_a_placement_fits_the_plan_of_another_planner(tmp_path, steady, monkeypatch, without):
    expected = steady("devices", SQL)
    unpack("by-name", tmp_path / "saved")
    (tmp_path / "saved/devices/placed.json").rename(tmp_path / "placed.json")
    drop_pass(monkeypatch, without)
    assert second_part(first_part(DRIVERS["devices"](tmp_path, SQL))) == expected
