from tests.services import mosquitto, serve  # noqa: F401
