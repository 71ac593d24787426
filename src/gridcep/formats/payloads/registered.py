"""Confluent's framing: a zero byte and the four bytes of a schema's id, before Avro or Protobuf."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from gridcep.formats.messages import Decoded, Messages
from gridcep.formats.payloads.contract import PayloadFormat

_FRAME = 5
_UNFRAMED = "the message does not begin with a zero byte and a schema's id, as a registry's clients write it"


@dataclass(frozen=True)
class Schema:
    text: str
    # Those that it refers to, by name; each after those that it needs itself.
    references: dict[str, str] = field(default_factory=dict)


class Registered:
    def __init__(self, build: Callable[[Schema], PayloadFormat]) -> None:
        """`build` raises ValueError for a schema that it cannot use."""
        self._build = build
        # By id: a format, or why there is none.
        self._known: dict[int, PayloadFormat | str] = {}

    def missing(self, payloads: Sequence[bytes]) -> set[int]:
        """The ids to `learn` before these are decoded."""
        ids = map(_id_of, {payload[:_FRAME] for payload in payloads})
        return {each for each in ids if each is not None and each not in self._known}

    def learn(self, number: int, schema: Schema | None) -> None:
        try:
            self._known[number] = self._build(schema) if schema else f"the registry has no schema {number}"
        except ValueError as error:
            self._known[number] = f"the registry's schema {number} cannot be used: {error}"

    def forget_failures(self) -> None:
        self._known = {number: known for number, known in self._known.items() if not isinstance(known, str)}

    def decode(self, messages: Messages, clock: int) -> Iterator[Decoded]:
        start = 0
        for frame, run in groupby(messages.payloads, lambda payload: payload[:_FRAME]):
            payloads, number = list(run), _id_of(frame)
            known = _UNFRAMED if number is None else self._known[number]
            if isinstance(known, str):
                yield Decoded(
                    faults=[(index, known, payload) for index, payload in enumerate(payloads, start)]
                )
            else:
                bare = Messages([payload[_FRAME:] for payload in payloads])
                yield from (part.shifted(start) for part in known.decode(bare, clock))
            start += len(payloads)


def _id_of(frame: bytes) -> int | None:
    return int.from_bytes(frame) if len(frame) == _FRAME and not frame[0] else None
