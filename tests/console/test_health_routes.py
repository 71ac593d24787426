import pytest

from gridcep.cli.status import _mishaps
from gridcep.console import health
from tests.console.consoles import event, make_trouble, metrics, plain_server, post, running

ODD_NAME = 'a "slow"\\\nmeter'


def test_the_metrics_name_clocks_losses_and_failures_and_health_names_nothing(tmp_path, monkeypatch):
    with running(plain_server(tmp_path)) as client:
        before = metrics(client)
        assert (before["gridcep_health", "ok"], before["gridcep_query_stopped", "Dip"]) == (1, 0)
        make_trouble(client, monkeypatch, ODD_NAME)
        samples, answer = metrics(client), client.get("/healthz")
    assert (answer.status_code, answer.json()) == (200, {"status": "degraded"})
    assert [samples["gridcep_health", status] for status in ("ok", "degraded", "stalled")] == [0, 1, 0]
    assert samples["gridcep_devices", "Reading"] == 10
    assert [samples["gridcep_clock_faults", fault, "Reading"] for fault in ("ahead", "behind")] == [1, 1]
    assert samples["gridcep_device_offset_seconds", ODD_NAME, "Reading"] == pytest.approx(-7200, abs=5)
    assert samples["gridcep_device_offset_seconds", "fast", "Reading"] == pytest.approx(600, abs=5)
    assert samples["gridcep_query_late_total", "Tampering"] == 1
    assert samples["gridcep_query_dropped_total", "Dip"] > 0
    assert [samples["gridcep_query_stopped", name] for name in ("Dip", "Skips")] == [1, 0]
    assert [samples["gridcep_query_failed_keys", name] for name in ("Dip", "Skips")] == [0, 1]
    assert samples["gridcep_last_minute_events", "read"] == 44
    assert samples["gridcep_last_minute_events", "lost"] >= 2


def test_the_status_command_says_the_same_in_sentences(tmp_path, monkeypatch):
    with running(plain_server(tmp_path)) as client:
        make_trouble(client, monkeypatch, "slow")
        text = "\n".join(_mishaps(client.get("/status").json()))
    assert "Keys are set aside in Skips: meter = slow." in text
    assert "Dip has stopped. An internal error" in text
    assert "Late for Tampering: 1 event. LATENESS" in text
    assert "Clocks of Reading: 1 ahead, 1 behind. slow is " in text


def test_only_the_devices_that_are_furthest_off_get_a_series(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "_NAMED_DEVICES", 2)
    with running(plain_server(tmp_path)) as client:
        for second in range(4):
            post(client, *(event(second - 100 * max(0, n - 15), f"m{n}", 230) for n in range(20)))
        samples = metrics(client)
    assert samples["gridcep_clock_faults", "behind", "Reading"] == 4
    assert {key[1] for key in samples if key[0] == "gridcep_device_offset_seconds"} == {"m18", "m19"}
