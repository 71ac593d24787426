"""How the nodes of a placement change their rules at one point of all streams. No clock and no I/O.

Each node gets the new rules from its operator. Only fingerprints and counts travel.
1. The nodes tell a leader what they offer. Once all offer the same, it orders a pause.
2. A paused node holds its input back, and reports how many messages each of its channels has had.
3. When the counts match and all units are idle, nothing is on its way. The leader switches, then the rest.

A pause is in the journal before it is reported, and only the leader ends it. The leader gives up a pause that
makes no progress, and tries again later. Any message may be lost or repeated.
"""

import secrets
from collections.abc import Iterator
from typing import Protocol

import msgspec

# In seconds.
_REPEAT, _STALE, _PATIENCE, _LONGEST_REST = 1.0, 5.0, 5.0, 120.0


class Offer(msgspec.Struct, frozen=True):
    fingerprint: int
    # The tables that have other rows, in lower case.
    tables: tuple[str, ...] = ()


class Pause(msgspec.Struct, tag="pause"):
    # Unique to one try. 0 ends a pause.
    attempt: int = 0
    offer: Offer | None = None


class Standing(msgspec.Struct, tag="standing"):
    """From a node to the leader."""

    nodes: list[str]
    generation: int
    offer: Offer
    wants_change: bool
    # Why it cannot pause now.
    obstacle: str | None
    attempt: int
    # Once it has paused and is idle: by channel, the messages that it has sent and received.
    sent: dict[str, int] | None
    received: dict[str, int]


class Order(msgspec.Struct, tag="order"):
    generation: int
    # What that generation began with.
    agreed: Offer | None
    pause: Pause
    # An attempt of the receiver's that is over.
    release: int
    # By node, why a change waits. None if no node wants one.
    obstacles: dict[str, str] | None


class Member(Protocol):
    @property
    def pause(self) -> Pause: ...

    def standing(self) -> Standing: ...

    def set_pause(self, pause: Pause) -> None:
        """Takes effect with the next step, unless the node does not offer that."""

    def switch(self, offer: Offer) -> None:
        """Durably, to the next generation."""


class Agreement:
    """`nodes` begins with the leader. `agreed` is the offer with which this generation began."""

    def __init__(self, member: Member, nodes: list[str], here: list[str], agreed: Offer | None) -> None:
        self.obstacles: dict[str, str] | None = None
        self._member, self._nodes, self._agreed, self._leads = member, nodes, agreed, nodes[0] in here
        self._standings: dict[str, tuple[Standing, float]] = {}
        self._told: dict[str, tuple[Standing | Order, float]] = {}
        self._heard_at = self._moved_at = self._retry_at = -_STALE
        self._progress: object = None
        self._rest, self._must_switch = _PATIENCE, False

    def receive(self, origin: str, message: Standing | Order, now: float) -> None:
        member = self._member
        if isinstance(message, Standing):
            if self._leads and origin in message.nodes:
                self._standings[origin] = message, now
        elif origin == self._nodes[0] and not self._leads:
            generation, attempt = member.standing().generation, member.pause.attempt
            self.obstacles, self._heard_at = message.obstacles, now
            if message.generation == generation + 1 and attempt and message.agreed == member.pause.offer:
                self._must_switch = True
            elif message.generation == generation and attempt and message.release == attempt:
                member.set_pause(Pause())
            elif message.generation == generation and message.pause.attempt and not attempt:
                member.set_pause(message.pause)

    def messages(self, now: float) -> Iterator[tuple[str, Standing | Order]]:
        """What is to be sent now, and to whom. Nothing while no change is wanted."""
        if self._must_switch:
            self._switch()
        own = self._member.standing()
        self._standings = {node: heard for node, heard in self._standings.items() if now - heard[1] < _STALE}
        if not (
            own.wants_change or own.attempt or self._standings or self._told or self.obstacles is not None
        ):
            return
        if self._leads:
            fresh = [standing for standing, _ in self._standings.values()]
            by_node = {node: standing for standing in (*fresh, own) for node in standing.nodes}
            self._lead(own, [by_node.get(node) for node in self._nodes], now)
            is_active = self.obstacles is not None or any(each.attempt for each in fresh)
            due: dict[str, Standing | Order] = dict(self._orders(by_node))
        else:
            self.obstacles = self.obstacles if now - self._heard_at < _STALE else None
            is_active = own.wants_change or bool(own.attempt) or self.obstacles is not None
            due = {self._nodes[0]: own}
        for node, message in due.items():
            told, told_at = self._told.get(node, (None, -_STALE))
            if (is_active or told is not None) and (message != told or now - told_at >= _REPEAT):
                self._told[node] = message, now
                yield node, message
        if not is_active:
            self._told.clear()

    def _lead(self, own: Standing, standings: list[Standing | None], now: float) -> None:
        member = self._member
        present = [each for each in standings if each is not None and each.generation == own.generation]
        if not (own.attempt or any(each.wants_change for each in present)):
            self.obstacles = None
            return
        is_disputed = len({each.offer.fingerprint for each in present}) > 1
        obstacles = (_obstacle(each, own, is_disputed=is_disputed) for each in standings)
        self.obstacles = {node: cause for node, cause in zip(self._nodes, obstacles, strict=True) if cause}
        if not own.attempt:
            self._moved_at = now
            if not self.obstacles and now >= self._retry_at:
                tables = tuple(sorted({table for each in present for table in each.offer.tables}))
                member.set_pause(Pause(secrets.randbits(62) + 1, Offer(own.offer.fingerprint, tables)))
            return
        idle = [each for each in present if each.attempt == own.attempt and each.sent is not None]
        sent = {name: count for each in idle for name, count in (each.sent or {}).items()}
        received = {name: count for each in present for name, count in each.received.items()}
        if len(idle) == len(standings) and sent == received:
            self._switch()
        elif (progress := (len(idle), received)) != self._progress:
            self._progress, self._moved_at = progress, now
        elif now - self._moved_at > _PATIENCE:
            self._retry_at, self._moved_at = now + self._rest, now
            self._rest = min(2 * self._rest, _LONGEST_REST)
            member.set_pause(Pause())

    def _orders(self, by_node: dict[str, Standing]) -> Iterator[tuple[str, Order]]:
        own, pause = self._member.standing(), self._member.pause
        for node in self._nodes:
            standing = by_node.get(node)
            if node not in own.nodes and (standing is None or node == standing.nodes[0]):
                release = 0 if standing is None or standing.attempt == pause.attempt else standing.attempt
                yield node, Order(own.generation, self._agreed, pause, release, self.obstacles)

    def _switch(self) -> None:
        self._agreed = offer = self._member.pause.offer
        assert offer is not None
        self._rest, self._retry_at, self._must_switch, self.obstacles = _PATIENCE, 0, False, None
        self._member.switch(offer)


def _obstacle(standing: Standing | None, leader: Standing, *, is_disputed: bool) -> str | None:
    if standing is None or standing.generation != leader.generation:
        return "does not answer"
    if is_disputed and not standing.wants_change:
        return "has not been given the new rules"
    if leader.wants_change and standing.offer.fingerprint != leader.offer.fingerprint:
        return "has been given other rules"
    return standing.obstacle
