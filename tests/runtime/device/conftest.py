import pytest

from gridcep.runtime.device import exchange
from tests.runtime.device.fleet import Fleet
from tests.services import mosquitto, serve  # noqa: F401


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    made = Fleet(tmp_path)
    monkeypatch.setattr(exchange, "time", made)
    # No test with it loses power.
    monkeypatch.setattr("gridcep.runtime.live.disk.AppendFile.sync", lambda _: None)
    yield made
    made.close()
