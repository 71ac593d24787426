import pytest

from tests.runtime.device.fleet import Fleet, driven
from tests.services import mosquitto, serve  # noqa: F401


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    yield from driven(Fleet(tmp_path), monkeypatch)
