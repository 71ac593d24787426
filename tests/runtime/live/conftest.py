import pytest

from tests.runtime.live.rig import Rig
from tests.services import kafka, mosquitto, serve  # noqa: F401


@pytest.fixture
def make_rig(tmp_path):
    made = []

    def make(sql, **settings):
        made.append(Rig(tmp_path, sql, **settings))
        return made[-1].start()

    yield make
    for rig in made:
        rig.crash()
