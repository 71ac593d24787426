import pytest

from benchmarks import fleet
from benchmarks.fleet_traffic import faulty_fleet
from tests.services import find_mosquitto


@pytest.mark.slow
def test_a_tiny_faulty_fleet_gives_the_alerts_of_run_and_its_clocks_are_named():
    pytest.importorskip("paho.mqtt", reason="missing service: paho-mqtt is not installed")
    if find_mosquitto() is None:
        pytest.skip("missing service: mosquitto is not installed")
    traffic = faulty_fleet(devices=200, rate=400, rounds=4)
    figures = fleet.tamper(traffic, None)
    tampered = sum(event.kind == "bad_voltage" for event in traffic.events)
    assert figures["alerts_found"] == figures["alerts_of_run"] == tampered > 0
    assert figures["alerts_extra"] == figures["alerts_repeated"] == figures["late"] == 0
    assert figures["clocks_named_rightly"] == figures["fast_clocks"] + figures["slow_clocks"] == 4


def test_missing_extra_and_repeated_results_are_told_apart():
    a, b, c = ({"meter": meter, "seen": "2026-01-01T00:00:00Z"} for meter in "abc")
    respelled = {"meter": "a", "seen": "2026-01-01T00:00:00.000+00:00", "_id": "1"}
    counts = fleet.agreement("alerts", [a, respelled, respelled, c], [a, b])
    assert counts == {"alerts_of_run": 2, "alerts_found": 1, "alerts_extra": 1, "alerts_repeated": 2}
