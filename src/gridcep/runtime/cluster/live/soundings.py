"""Finds out whether a machine has the broker or file that a URL means there, and which one it is."""

import ipaddress
import os
import socket
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gridcep.connectors.live.address import Address
from gridcep.model.errors import DataError

_HEAD_BYTES = 16 * 1024
_ANSWER_SECONDS = 3.0


@dataclass(frozen=True)
class Sounding:
    # A file's first bytes, or the id of a Kafka cluster.
    identity: bytes = b""
    # False for a file that holds no event yet.
    is_telling: bool = True
    # An MQTT broker has no id. It is known by a session that another machine has just left there.
    has_token: bool = False

    def is_source_of(self, earlier: "Sounding") -> bool:
        """Whether the `earlier` one, which is telling, was of the same file or broker."""
        length = min(len(self.identity), len(earlier.identity)) if self.is_telling else 0
        return self.has_token or (length > 0 and self.identity[:length] == earlier.identity[:length])


def means_this_machine(address: Address) -> bool:
    if address.scheme == "file":
        return True
    hosts = [
        Address(address.scheme, "", host).host_and_port(0)[0] for host in address.hosts.split(",") if host
    ]
    return address.scheme.startswith(("mqtt", "kafka")) and all(map(_is_loopback, hosts))


def machine_id() -> str:
    """Containers on one host count apart, if each has its own loopback."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/net').readlink()} {Path('/proc/self/ns/mnt').readlink()}"
    except OSError:
        return socket.gethostname()


def sound(address: Address, token: str, leave_token: bool, folder: str) -> Sounding | None:
    """None if nothing is there."""
    with suppress(OSError):
        os.chdir(folder)
    if address.scheme == "file":
        return _sound_file(Path(address.path))
    if address.scheme.startswith("mqtt"):
        return _sound_mqtt(address, token, leave_token)
    return _sound_kafka(address)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def _sound_file(path: Path) -> Sounding | None:
    if not path.exists():
        return None
    if not path.is_file():
        raise DataError(f"{path} is not a regular file.")
    try:
        with path.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    lines = sum(bool(line.strip()) for line in head.split(b"\n")[:-1])
    headers = path.suffix.lower() in (".csv", ".tsv")
    return Sounding(head, is_telling=lines > headers or len(head) == _HEAD_BYTES)


def _sound_mqtt(address: Address, token: str, leave_token: bool) -> Sounding | None:
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties

    from gridcep.connectors.live.mqtt_link import Link

    link, give_up_at = Link(address, token), time.monotonic() + _ANSWER_SECONDS
    try:
        link.dial()
    except (ssl.SSLError, ValueError) as error:
        raise DataError(f"{address}: {error}.") from None
    except OSError:
        return None
    while link.answer is None and link.fileno() is not None and time.monotonic() < give_up_at:
        if link.readable(0.05):
            link.client.loop_read()
    ending = Properties(PacketTypes.DISCONNECT)  # type: ignore[no-untyped-call]
    ending.SessionExpiryInterval = 600 if leave_token else 0
    link.client.disconnect(properties=ending if link.version_5 else None)
    if link.answer is not None and link.answer.is_failure:
        raise DataError(f"{address}: the broker refused the connection ({link.answer}).")
    return None if link.answer is None else Sounding(has_token=link.session_present)


def _sound_kafka(address: Address) -> Sounding | None:
    import confluent_kafka as kafka

    from gridcep.connectors.live.kafka import client_settings

    try:
        found = kafka.Producer(client_settings(address)).list_topics(timeout=_ANSWER_SECONDS)
    except kafka.KafkaException:
        return None
    return Sounding(f"{found.cluster_id}\n".encode())
