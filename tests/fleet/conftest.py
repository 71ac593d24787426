from tests.runtime.live.conftest import make_rig  # noqa: F401
from tests.services import kafka, mosquitto, serve  # noqa: F401
