from benchmarks import storm


def test_a_short_storm_keeps_every_alert_simulated_and_on_the_real_clock(monkeypatch):
    monkeypatch.setattr(storm, "CALM_SECONDS", 1)
    monkeypatch.setattr(storm, "STORM_SECONDS", 1)
    monkeypatch.setattr(storm, "EVENT_MS", 10.0)
    tables = storm.storm()
    alerts = storm.all_matches(tables)["Urgent"]
    assert storm.simulate(tables).results["Urgent"] == storm.on_real_clock(tables).results["Urgent"] == alerts
    assert alerts
