"""The option `format` of a source, and those that go with it."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.registry import REGISTRY_OPTIONS
from gridcep.connectors.text import read_text
from gridcep.formats.options import ReadOptions, separator_named
from gridcep.formats.payloads.contract import PayloadFormat
from gridcep.formats.payloads.raw import Raw
from gridcep.formats.payloads.registered import Registered, Schema
from gridcep.model.errors import ProgramError, needing_extra
from gridcep.plan.basic import Source

_OPTIONS: Mapping[str, tuple[str, ...]] = {
    "json": (),
    "raw": (),
    "csv": ("columns", "separator", "decimal", "encoding"),
    "influx": ("precision",),
    "sparkplug": (),
    "avro": ("schema", *REGISTRY_OPTIONS),
    "protobuf": ("schema", "message", *REGISTRY_OPTIONS),
}
_OF_LINES = ("json", "raw", "csv", "influx")


def format_of(address: Address, options: ReadOptions) -> tuple[str, Address, ReadOptions]:
    """The format's name, the address that is left for the transport, and the options with those for CSV."""
    name = address.choice("format", _OF_LINES if address.scheme == "file" else tuple(_OPTIONS))
    rest = {key: value for key, value in address.options.items() if key not in ("format", *_OPTIONS[name])}
    given: dict[str, Any] = {key: address.options[key] for key in _OPTIONS["csv"] if key in address.options}
    if "separator" in given:
        given["separator"] = separator_named(given["separator"])
    return name, replace(address, options=rest), replace(options, **given)


def open_payload_format(
    address: Address, name: str, source: Source, kept: MutableMapping[Any, Any]
) -> PayloadFormat:
    """What the format writes into `kept` must be made durable with the messages that it has decoded."""
    if name == "raw":
        return Raw()
    if name == "influx":
        with needing_extra("influx", "Line protocol"):
            from gridcep.formats.payloads.influx import Influx
        precision = "precision" in address.options and address.choice("precision", ("ns", "us", "ms", "s"))
        return Influx(precision or None, source.time_column)
    if name == "sparkplug":
        if not address.scheme.startswith("mqtt"):
            raise ProgramError(f"{address}: Sparkplug needs the topics of MQTT.")
        with needing_extra("protobuf", "Sparkplug"):
            from gridcep.formats.payloads.sparkplug import Sparkplug
        return Sparkplug(kept, source.time_column)
    if ("schema" in address.options) == ("registry" in address.options):
        raise ProgramError(f"{address}: format={name} needs either schema=FILE or registry=URL.")
    path = address.existing_file("schema")
    try:
        return _avro(path) if name == "avro" else _protobuf(path, address.options.get("message"))
    except (ValueError, OSError) as error:
        raise ProgramError(f"{path}: {error}.") from None


def _avro(path: str | None) -> PayloadFormat:
    with needing_extra("avro", "Avro"):
        from gridcep.formats.payloads.avro import Avro
    return Registered(Avro) if path is None else Avro(Schema(read_text(path)))


def _protobuf(path: str | None, message: str | None) -> PayloadFormat:
    with needing_extra("protobuf", "Protobuf"):
        import grpc_tools  # noqa: F401 (the compiler, which may be needed only once messages come)

        from gridcep.formats.payloads.protobuf import IndexedProtobuf, Protobuf, last_file_of, message_of
    if path is None:
        return Registered(lambda schema: IndexedProtobuf(last_file_of(_compiled_texts(schema))))
    descriptors = _compiled(Path(path).resolve()) if path.endswith(".proto") else Path(path).read_bytes()
    return Protobuf(message_of(last_file_of(descriptors), message))


def _compiled_texts(schema: Schema) -> bytes:
    with tempfile.TemporaryDirectory(prefix="gridcep-") as name:
        folder = Path(name).resolve()
        for file, text in {**schema.references, "registered.proto": schema.text}.items():
            if not (path := (folder / file).resolve()).is_relative_to(folder):
                raise ValueError(f'it imports "{file}"')
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            except OSError as error:
                raise ValueError(str(error)) from None
        return _compiled(folder / "registered.proto")


def _compiled(path: Path) -> bytes:
    """In a process of its own, since the compiler prints its errors itself."""
    with tempfile.TemporaryDirectory(prefix="gridcep-") as folder:
        output = Path(folder, "descriptors")
        arguments = [f"-I{path.parent}", "--include_imports", f"--descriptor_set_out={output}", str(path)]
        done = subprocess.run(
            [sys.executable, "-P", "-m", "grpc_tools.protoc", *arguments], capture_output=True, check=False
        )
        if done.returncode:
            raise ValueError(done.stderr.decode(errors="replace").strip().partition("\n")[0].rstrip("."))
        return output.read_bytes()
