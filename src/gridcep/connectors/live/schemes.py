"""From an address to its source or sink. A client library is imported only when its scheme is used."""

from gridcep.connectors.live import custom
from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import LiveSink, LiveSource
from gridcep.connectors.live.stdout import StandardOutputSink
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import ProgramError, needing_extra, suggestion
from gridcep.plan.basic import Source

_SOURCE_SCHEMES = ("mqtt", "mqtts", "kafka", "kafkas", "sqlite", "replay", "python")
_WITH_FORMATS = ("mqtt", "mqtts", "kafka", "kafkas", "file")
_SINK_SCHEMES = ("mqtt", "mqtts", "kafka", "kafkas", "http", "https", "python")


def open_source(address: Address, source: Source, options: ReadOptions, client_id: str) -> LiveSource:
    """`client_id` is the same each time that this input is read with this state folder."""
    if "format" not in address.options or address.scheme not in _WITH_FORMATS:
        return _open_transport(address, source, options, client_id)
    from gridcep.connectors.live.decoded import DecodedSource, Decoder
    from gridcep.connectors.live.formats import format_of

    name, bare, options = format_of(address, options)
    transport = _open_transport(bare, source, options, client_id, name)
    if name == "json" or (name == "csv" and address.scheme == "file"):
        return transport
    return DecodedSource(transport, address, Decoder(address, name, source, options))


def _open_transport(
    address: Address, source: Source, options: ReadOptions, client_id: str, format: str | None = None
) -> LiveSource:
    match address.scheme:
        case "mqtt" | "mqtts":
            with needing_extra("mqtt", "MQTT"):
                from gridcep.connectors.live.mqtt import MqttSource
            return MqttSource(address, client_id)
        case "kafka" | "kafkas":
            with needing_extra("kafka", "Kafka"):
                from gridcep.connectors.live.kafka import KafkaSource
            return KafkaSource(address, client_id)
        case "file":
            from gridcep.connectors.live.tail import TailSource

            return TailSource(address, source, options, format)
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
            with needing_extra("mqtt", "MQTT"):
                from gridcep.connectors.live.mqtt import MqttSink
            return MqttSink(address, stream)
        case "kafka" | "kafkas":
            with needing_extra("kafka", "Kafka"):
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


def _unknown(address: Address, known: tuple[str, ...]) -> ProgramError:
    hint = suggestion(address.scheme, known) or f" Use a path or one of: {', '.join(known)}."
    return ProgramError(f'The scheme "{address.scheme}" cannot be used here.{hint}')
