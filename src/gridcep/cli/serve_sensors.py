"""The flags with which a server controls sensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gridcep.cli.live_options import routes
from gridcep.model.errors import ProgramError
from gridcep.model.topology import Topology
from gridcep.runtime.live.contract import MakeEngine
from gridcep.runtime.live.server import Server, embedded_engine
from gridcep.runtime.live.settings import Settings

if TYPE_CHECKING:
    from gridcep.runtime.live.supervision import Supervision

TopologyFile = Annotated[
    Path | None,
    typer.Option("--topology", metavar="FILE", help="The network, and the sources known at the start."),
]
Sensors = Annotated[
    str | None,
    typer.Option("--sensors", metavar="URL", help="Where sources advertise themselves and confirm commands."),
]
Commands = Annotated[
    str | None,
    typer.Option("--commands", metavar="URL", help="Where commands to sources go. Given with --sensors."),
]


@dataclass(frozen=True)
class SensorFlags:
    sensors: str | None
    commands: str | None

    def __post_init__(self) -> None:
        if (self.sensors is None) != (self.commands is None):
            raise ProgramError("To control sensors, give both --sensors URL and --commands URL.")

    @property
    def given(self) -> bool:
        return self.sensors is not None

    def server(
        self,
        settings: Settings,
        topology: Topology | None,
        make_engine: MakeEngine = embedded_engine,
        build: Callable[..., Server] = Server,
    ) -> Server:
        """The rules of `settings` must be `supervised` if the flags are `given`."""
        if not self.given:
            if topology is not None and "sensors" in topology.sections:
                raise ProgramError(
                    "To control these sensors, give --sensors URL and --commands URL.",
                    topology.sections["sensors"].key_place,
                )
            return build(settings, make_engine)
        settings, supervision = self.supervised(settings, topology)
        return build(settings, supervision.engine_maker(make_engine), supervision)

    def supervised(self, settings: Settings, topology: Topology | None) -> tuple[Settings, "Supervision"]:
        from gridcep.connectors.sensors import read_sensors
        from gridcep.quality.models import Setup
        from gridcep.runtime.live.supervision import COMMANDS, SENSORS, Supervision

        supervision = Supervision((topology and read_sensors(topology)) or Setup())
        supervision.check(settings.rules.compile())
        inputs = [*settings.inputs, *routes("--sensors", [f"{SENSORS}={self.sensors}"])]
        outputs = [*settings.outputs, *routes("--commands", [f"{COMMANDS}={self.commands}"])]
        return replace(settings, inputs=inputs, outputs=outputs), supervision


def read_topology(path: Path | None) -> Topology | None:
    if path is None:
        return None
    from gridcep.connectors.topology.network import load_topology

    return load_topology(path)
