"""From an address to its source or sink. A client library is imported only when its scheme is used."""

from collections.abc import Iterator
from contextlib import contextmanager

from gridcep.connectors.live import custom
from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import LiveSink, LiveSource
from gridcep.connectors.live.stdout import StandardOutputSink
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import ProgramError, missing_extra, suggestion
from gridcep.plan.basic import Source

_SOURCE_SCHEMES = ("mqtt", "mqtts", "kafka", "kafkas", "sqlite", "replay", "python")
_SINK_SCHEMES = ("mqtt", "mqtts", "kafka", "kafkas", "http", "https", "python")


def open_source(address: Address, source: Source, options: ReadOptions, client_id: str) -> LiveSource:
    """`client_id` is the same each time that this input is read with this state folder."""
    match address.scheme:
        case "mqtt" | "mqtts":
            with _needing("mqtt", "MQTT"):
                from gridcep.connectors.live.mqtt import MqttSource
            return MqttSource(address, client_id)
        case "kafka" | "kafkas":
            with _needing("kafka", "Kafka"):
                from gridcep.connectors.live.kafka import KafkaSource
            return KafkaSource(address, client_id)
        case "file":
            from gridcep.connectors.live.tail import TailSource

            return TailSource(address, source, options)
        case "sqlite":
            from gridcep.connectors.live.database import SqliteSource

            return SqliteSource(address)
        case "replay":
            from gridcep.connectors.live.replay import ReplaySource

            return ReplaySource(address, source, options)
        case "python":
            return custom.ReaderSource(custom.load(address), str(address))
        case "http" | "https":
            raise ProgramError(f"Events come by HTTP as POST /streams/{source.name}/events. Use --http.")
    raise _unknown(address, _SOURCE_SCHEMES)


def open_sink(address: Address, stream: str) -> LiveSink:
    """Does not connect yet. Regular files are not sinks of this kind: they take results exactly once."""
    match address.scheme:
        case "mqtt" | "mqtts":
            with _needing("mqtt", "MQTT"):
                from gridcep.connectors.live.mqtt import MqttSink
            return MqttSink(address, stream)
        case "kafka" | "kafkas":
            with _needing("kafka", "Kafka"):
                from gridcep.connectors.live.kafka import KafkaSink
            return KafkaSink(address, stream)
        case "http" | "https":
            from gridcep.connectors.live.webhook import WebhookSink

            return WebhookSink(address, stream)
        case "python":
            return custom.WriterSink(custom.load(address), str(address))
        case "file":
            return StandardOutputSink()
    raise _unknown(address, _SINK_SCHEMES)


@contextmanager
def _needing(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise missing_extra(extra, purpose) from None


def _unknown(address: Address, known: tuple[str, ...]) -> ProgramError:
    hint = suggestion(address.scheme, known) or f" Use a path or one of: {', '.join(known)}."
    return ProgramError(f'The scheme "{address.scheme}" cannot be used here.{hint}')
