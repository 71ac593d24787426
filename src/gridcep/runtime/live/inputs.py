"""The server's open sources."""

import hashlib
import select
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import LiveSource
from gridcep.connectors.live.schemes import open_source
from gridcep.connectors.live.wakeup import Wakeup
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import ProgramError
from gridcep.model.events import is_hidden
from gridcep.plan.basic import Source
from gridcep.plan.graph import Plan
from gridcep.runtime.live.outputs import Route
from gridcep.runtime.live.watermarks import Timing

_POLL_SECONDS = 0.01

Opener: TypeAlias = Callable[[Address, Source, ReadOptions, str], LiveSource]


@dataclass(frozen=True)
class Input:
    stream: str
    # Names its position. It leaves the host out, so that a broker may move.
    key: str
    label: str
    source: LiveSource

    def status(self) -> dict[str, Any]:
        return {"stream": self.stream, "address": self.label, "connected": self.source.connected}


def make_inputs(
    routes: Sequence[Route], plan: Plan, timing: Timing, instance: str, opener: Opener = open_source
) -> list[Input]:
    """They are not open yet."""
    inputs: list[Input] = []
    options = ReadOptions(plan.timezone, timing.date_order, timing.epoch_unit)
    alike: Counter[str] = Counter()
    for index, route in enumerate(routes):
        address = route.address
        source = (
            Source(name=route.stream, columns=()) if is_hidden(route.stream) else plan.source(route.stream)
        )
        if any(
            r.address == address and r.stream.casefold() == source.name.casefold() for r in routes[:index]
        ):
            raise ProgramError(f"{source.name} has the input {address} twice.")
        kind = address.scheme.removesuffix("s")
        identity = f"{source.name.casefold()} {kind} {address.path} {address.options.get('table', '')}"
        alike[identity] += 1
        key = hashlib.sha256(f"{instance} {identity} {alike[identity]}".encode()).hexdigest()[:16]
        # Every MQTT broker must take an id of up to 23 letters and digits.
        opened = opener(address, source, options, f"gridcep{key}")
        inputs.append(Input(source.name, key, str(address), opened))
    return inputs


class Waiter(Wakeup):
    """Sleeps until a source has something, or another thread or a signal handler rings it."""

    def wait(self, inputs: Sequence[Input], seconds: float) -> bool:
        """Says whether it slept, since nothing was ready yet."""
        descriptors = [each.source.fileno() for each in inputs]
        watched = [descriptor for descriptor in descriptors if descriptor is not None]
        if len(watched) < len(descriptors):
            seconds = min(seconds, _POLL_SECONDS)
        ready = select.select([self.fileno(), *watched], [], [], 0)[0]
        if self.fileno() in (ready or select.select([self.fileno(), *watched], [], [], seconds)[0]):
            self.clear()
        return not ready
