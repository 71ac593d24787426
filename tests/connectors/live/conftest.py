from tests.services import kafka, mosquitto, serve  # noqa: F401
