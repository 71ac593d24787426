"""One live input, subscribed on each machine among its stream's producers that has a source of its own.

To the server it is one source, whose partitions are the machines. The first producer's partitions and
positions have their plain names, and those of any other start with its node.
"""

import hashlib
import json
import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from threading import Event, Thread

from gridcep.connectors.live.contract import Delivery, LiveSource, Messages, Outage, Position
from gridcep.connectors.live.wakeup import Wakeup
from gridcep.model.errors import Error
from gridcep.runtime.cluster.live.hosts import Reach, Subscribe, Subscription, position_key
from gridcep.runtime.cluster.live.soundings import Sounding, means_this_machine

_log = logging.getLogger(__name__)

# Events of a source that is found too late may be late. A broker, though, logs each visit.
_SCOUT_SECONDS, _BROKER_SCOUT_SECONDS = 0.5, 2.0
_CLOSE_SECONDS = 5.0
_HOSTS_SECONDS = 0.1
# How long time waits for a subscription that has never brought anything to connect.
_GRACE_SECONDS = 30.0


@dataclass(eq=False)
class _Member:
    wanted: Subscription
    # Subscribed without asking whether anything is there, and waited for.
    is_required: bool
    # The scout sets these four.
    is_chosen: bool = False
    twin_of: "_Member | None" = None
    # It has something that cannot be told from the others' sources yet, such as a file without events.
    is_awaited: bool = False
    complaint: str = ""
    source: LiveSource | None = None
    position: Position = field(default_factory=dict)
    home: str | None = None
    # Whether its home is only the nearest host, which may be another machine with another source.
    is_roaming: bool = False
    # Whether it has ever brought a message; and what the saved position says of that.
    is_heard: bool = False
    noted: bool | None = None
    grace_ends: float = 0.0
    found_at: float = field(default_factory=time.monotonic)

    @property
    def holds_time(self) -> bool:
        """A machine that has never had anything to say may well have no part in the stream."""
        assert self.source is not None
        if self.source.connected:
            self.grace_ends = 0.0
        awaited = self.home is not None and time.monotonic() < self.grace_ends
        return self.is_required or self.is_heard or self.source.connected or awaited

    @property
    def node(self) -> str:
        return self.wanted.node

    @property
    def is_first(self) -> bool:
        return self.wanted.is_first


class MergedSource:
    def __init__(
        self,
        wanted: Subscription,
        reach: Reach,
        subscribe: Subscribe,
        producers: Sequence[str],
        named: Sequence[str | None],
    ) -> None:
        self._wanted, self._reach, self._subscribe = wanted, reach, subscribe
        address, first = wanted.address, producers[0]
        self._is_local = means_this_machine(address) or not address.hosts
        self._named = [node for node in named if node is not None]
        required = list(dict.fromkeys(node or first for node in named))
        if not self._is_local:
            required = required[:1]
        elif None in named and means_this_machine(address):
            required = self._named
        sought = producers if None in named and means_this_machine(address) else ()
        nodes = [node for node in producers if node in required or node in sought]
        self._members = [_Member(_on(wanted, node), node in required) for node in nodes]
        self._awake: list[_Member] = []
        self._hosts: Mapping[str, str] = {}
        self._machines: dict[str, str] = {}
        self._hosts_due = 0.0
        self._closing = Event()
        self._scouting = Thread(target=self._keep_scouting, name="gridcep-scout", daemon=True)

    @property
    def connected(self) -> bool:
        sources = [member.source for member in self._awake if member.source and member.holds_time]
        return all(source.connected for source in sources) if sources else self._is_file

    @property
    def awaited(self) -> list[str]:
        """The producers for which time waits. One whose file stays empty is given up after a while."""
        now = time.monotonic()
        for member in self._members:
            if not member.is_awaited:
                member.found_at = now
        found = (m for m in self._members if m.is_awaited and now < m.found_at + _GRACE_SECONDS)
        chosen = (m for m in self._members if m.is_chosen and (m.source is None or m.holds_time))
        return [member.node for member in (*found, *chosen)]

    @property
    def _is_file(self) -> bool:
        return self._wanted.address.scheme == "file"

    def open(self, position: Position) -> None:
        self._restore(position)
        self._hosts = self._reach.hosts()
        self._wakeup = Wakeup()
        if self._is_local:
            self._machines = self._reach.machines(sorted(set(self._hosts.values())))
        machines = {self._machines.get(self._hosts.get(member.node, "")) for member in self._members}
        if len(machines) == 1:
            self._members[0].is_required = True
        for member in self._members:
            if (member.is_required or member.position or member.noted is not None) and not self._pair(member):
                member.is_chosen = True
        self._find_homes()
        self._scout()
        self._wake(checked=True)
        if not self._awake:
            _log.warning("%s is on no producer's machine yet. Waiting for it.", self._wanted.address)
        self._scouting.start()

    def fileno(self) -> int | None:
        return self._wakeup.fileno()

    def poll(self) -> Delivery:
        self._wakeup.clear()
        # Read first: the scout clears it only after it has chosen the member.
        caught_up = {member.wanted.partition(""): True for member in self._members if member.is_awaited}
        if time.monotonic() >= self._hosts_due:
            self._find_homes()
        self._wake(checked=False)
        messages, progress, deliveries = list[Messages](), Position(), []
        for member in self._awake:
            assert member.source is not None
            deliveries.append(got := member.wanted.labelled(member.source.poll()))
            member.position.update(got.progress)
            member.is_heard |= bool(got.messages)
            messages += got.messages
            progress |= {
                key if member.is_first else position_key(member.node, key): at
                for key, at in got.progress.items()
            }
            if len(self._members) > 1 and member.noted != member.is_heard:
                member.noted = progress[position_key(member.node)] = member.is_heard
            if member.holds_time:
                caught_up |= got.caught_up
        return Delivery(
            messages,
            progress,
            caught_up or {"": self._is_file},
            sum(got.redelivered for got in deliveries),
            any(got.more for got in deliveries),
            max((got.age for got in deliveries), default=0),
        )

    def acknowledge(self) -> None:
        for member in self._awake:
            assert member.source is not None
            member.source.acknowledge()

    def close(self) -> None:
        self._closing.set()
        self._scouting.join(_CLOSE_SECONDS)
        for member in self._awake:
            assert member.source is not None
            member.source.close()
        self._wakeup.close()

    def _restore(self, position: Position) -> None:
        members = {member.node: member for member in self._members}
        plain: Position = {}
        for key, value in position.items():
            if not (isinstance(key, str) and key.startswith("@[")):
                plain[key] = value
                continue
            node, *own = json.loads(key[1:])
            if node in members and own:
                members[node].position[own[0]] = value
            elif node in members:
                members[node].is_heard = members[node].noted = value
        if (first := self._members[0]).is_first:
            first.position = plain
            first.is_heard = bool(plain) if first.noted is None else first.noted

    def _wake(self, *, checked: bool) -> None:
        for member in [each for each in self._members if each.is_chosen and each.source is None]:
            self._find_homes()
            wanted = member.wanted
            is_checked = checked and (member.is_required or not self._awake)
            source = self._subscribe(wanted, _home_of(member), self._wakeup, is_checked)
            source.open(member.position)
            member.source, member.grace_ends = source, time.monotonic() + _GRACE_SECONDS
            self._awake.append(member)
            _log.info("%s reads %s for %s.", member.node, wanted.address, wanted.source.name)

    def _find_homes(self) -> None:
        """A lost node's subscription goes where the same source is within reach, or else waits for it."""
        self._hosts, self._hosts_due = self._reach.hosts(), time.monotonic() + _HOSTS_SECONDS
        chosen = [member for member in self._members if member.is_chosen]
        # With one source in all, nothing shows that the nearest node's is another.
        may_roam = not self._is_local or (len(chosen) == 1 and not self._named)
        for member in chosen:
            machine = None if member.is_roaming else self._machines.get(member.home or "")
            twins = (each.node for each in self._members if member in (each, each.twin_of))
            homes = [self._hosts[node] for node in (member.node, *twins) if node in self._hosts]
            homes += [
                host for host in self._hosts.values() if machine and self._machines.get(host) == machine
            ]
            member.is_roaming = not homes and may_roam and (member.is_first or not self._is_local)
            if member.is_roaming:
                homes = [self._reach.nearest(self._wanted.source.name)]
            if not homes and member.home is not None:
                _log.warning("%s is lost, and with it %s. Waiting for it.", member.node, self._wanted.address)
            member.home = homes[0] if homes else None

    def _pair(self, member: _Member) -> bool:
        """Whether its machine is subscribed already."""
        machine = self._machines.get(self._hosts.get(member.node, ""))
        for other in self._members if machine else ():
            home = other.home or self._hosts.get(other.node, "")
            if other.is_chosen and self._machines.get(home) == machine:
                member.twin_of, member.is_awaited = None if other.is_roaming else other, False
                return True
        return False

    def _keep_scouting(self) -> None:
        pause = _SCOUT_SECONDS if self._is_file else _BROKER_SCOUT_SECONDS
        while not (all(m.is_chosen or m.twin_of for m in self._members) or self._closing.wait(pause)):
            self._scout()

    def _scout(self) -> None:
        """Chooses the producers whose machines have come to have a source that nobody reads yet."""
        hosts, address = self._hosts, self._wanted.address
        undecided = [member for member in self._members if not (member.is_chosen or member.twin_of)]
        unknown = {hosts[m.node] for m in undecided if m.node in hosts} - self._machines.keys()
        self._machines |= self._reach.machines(sorted(unknown))
        sought: dict[str, _Member] = {}
        for member in undecided:
            if (machine := self._machines.get(hosts.get(member.node, ""))) is None:
                member.is_awaited = False
            elif not self._pair(member):
                sought.setdefault(machine, member)
        found = self._reach.sound([hosts[m.node] for m in sought.values()], address, _token(), False)
        # Time must wait for all that were found together, before the first of them is read.
        for member, sounding in zip(sought.values(), found, strict=True):
            member.is_awaited = isinstance(sounding, Sounding)
        for member, sounding in zip(sought.values(), found, strict=True):
            if isinstance(sounding, Sounding) and sounding.is_telling:
                self._judge(member, hosts[member.node])
            elif isinstance(sounding, Error) and not isinstance(sounding, Outage):
                self._heed(member, sounding)

    def _judge(self, member: _Member, host: str) -> None:
        address, token = self._wanted.address, _token()
        (own,) = self._reach.sound([host], address, token, True)
        if not (isinstance(own, Sounding) and own.is_telling):
            return
        homes = {each: each.home or self._hosts.get(each.node) for each in self._members if each.is_chosen}
        others = {each: home for each, home in homes.items() if home is not None}
        theirs = self._reach.sound(list(others.values()), address, token, False)
        alike = (
            m for m, s in zip(others, theirs, strict=True) if isinstance(s, Sounding) and s.is_source_of(own)
        )
        member.twin_of = next(alike, None)
        member.is_chosen, member.is_awaited = member.twin_of is None, False

    def _heed(self, member: _Member, error: Error) -> None:
        """A mistake in the URL must not pass for a machine that lacks the source."""
        if member.is_first:
            member.is_chosen = member.is_required = True
        elif member.complaint != error.message:
            member.complaint = error.message
            _log.warning("Not subscribed on %s: %s", member.node, error.message)


def _on(wanted: Subscription, node: str) -> Subscription:
    if node == wanted.node:
        return wanted
    digest = hashlib.sha256(f"{wanted.client_id} {node}".encode()).hexdigest()
    return replace(wanted, client_id=f"gridcep{digest[:16]}", node=node, is_first=False)


def _home_of(member: _Member) -> Callable[[], str | None]:
    return lambda: member.home


def _token() -> str:
    return f"gridcep{secrets.token_hex(8)}"
