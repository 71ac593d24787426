"""What a live input needs of the hosts on which it is subscribed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import LiveSource
from gridcep.connectors.live.wakeup import Wakeup
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import Error
from gridcep.plan.basic import Source
from gridcep.runtime.cluster.live.soundings import Sounding


@dataclass(frozen=True)
class Subscription:
    """The arguments of `open_source`."""

    address: Address
    source: Source
    spelling: ReadOptions
    client_id: str


class Reach(Protocol):
    """The way to the hosts on which nodes run. `machines` and `sound` wait, and any thread may call them."""

    def hosts(self) -> Mapping[str, str]:
        """For each node that is alive."""

    def nearest(self, stream: str) -> str:
        """The host that takes over from a stream's first producer."""

    def machines(self, hosts: Sequence[str]) -> dict[str, str]:
        """For those that answer, what `soundings.machine_id` gives."""

    def sound(
        self, hosts: Sequence[str], address: Address, token: str, leave: bool
    ) -> list[Sounding | Error | None]:
        """What `soundings.sound` gives or raises on each."""

    def subscribe(
        self, wanted: Subscription, home: Callable[[], str | None], wakeup: Wakeup, checked: bool
    ) -> LiveSource:
        """It follows its home, and waits while it has none. If `checked`, opening it raises what is wrong."""
