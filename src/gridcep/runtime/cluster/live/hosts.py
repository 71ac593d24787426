"""What a live input needs of the hosts on which it is subscribed."""

import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import msgspec

from gridcep.connectors.live.address import Address
from gridcep.connectors.live.contract import Delivery, LiveSource
from gridcep.connectors.live.wakeup import Wakeup
from gridcep.formats.options import ReadOptions
from gridcep.model.errors import Error
from gridcep.plan.basic import Source
from gridcep.runtime.cluster.live.soundings import Sounding


@dataclass(frozen=True)
class Subscription:
    """The arguments of `open_source`; the input that it is part of; and the producer for which it reads."""

    address: Address
    source: Source
    spelling: ReadOptions
    client_id: str
    key: str
    node: str
    # The first producer's partitions and positions have their plain names.
    is_first: bool = True

    @property
    def stream(self) -> str:
        return self.source.name.casefold()

    def partition(self, own: str) -> str:
        return own if self.is_first else "/".join(filter(None, (self.node, own)))

    def labelled(self, got: Delivery) -> Delivery:
        messages = [msgspec.structs.replace(m, partition=self.partition(m.partition)) for m in got.messages]
        caught_up = {self.partition(name): done for name, done in got.caught_up.items()}
        return replace(got, messages=messages, caught_up=caught_up)


# The source follows its home, and waits while it has none. If it is checked, what is wrong is raised.
Subscribe: TypeAlias = Callable[[Subscription, Callable[[], str | None], Wakeup, bool], LiveSource]


def input_key(client_id: str) -> str:
    return client_id.removeprefix("gridcep")


def position_key(node: str, *own: str | int) -> str:
    return "@" + json.dumps([node, *own])


class Actor(Protocol):
    """An object in another process. It may be sent to a third."""

    def call(self, method: str, *arguments: object) -> Future[Any]:
        """Its future raises what the method raises, or Outage if the process is lost."""

    def kill(self) -> None: ...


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

    def own_host(self) -> str:
        """The driver's."""

    def spawn(self, kind: type, host: str, *arguments: object, threads: int = 1) -> Actor: ...

    def worker(self, name: str) -> Actor: ...
