import pytest

from tests.runtime.device.fleet import driven
from tests.runtime.gateway.mixed import Mixed


@pytest.fixture
def mixed(tmp_path, monkeypatch):
    yield from driven(Mixed(tmp_path), monkeypatch)
