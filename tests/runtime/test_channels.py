import random

import pyarrow as pa
import pytest

from gridcep.model.errors import DataError
from gridcep.model.events import SEQ, TIME
from gridcep.model.state import decode, encode
from gridcep.model.time import FOREVER
from gridcep.node.limits import Limits
from gridcep.node.messages import End, Loss, Watermark
from gridcep.node.scheduler import Node
from gridcep.plan.basic import Source
from gridcep.runtime.channels import Data, Receiver, Sender, pack, unpack


def events(first, count):
    numbers = list(range(first, first + count))
    return pa.record_batch({TIME: numbers, SEQ: numbers})


class Collector(list):
    lossy = False

    def room(self):
        return FOREVER

    def send(self, message):
        if isinstance(message, pa.RecordBatch):
            self.extend(message.column(SEQ).to_pylist())


@pytest.mark.parametrize("memory", [None, 4, 64])
@pytest.mark.parametrize("seed", range(5))
def test_a_transport_that_loses_repeats_and_reorders_changes_nothing(seed, memory):
    chance, node, arrived = random.Random(seed), Node("there"), Collector()
    unit = node.add("unit", Source(name="S", columns=()), Limits(memory=memory, queue=20), [0])
    unit.connect("out", arrived)
    sender, receiver, on_the_way = Sender("c", 1), Receiver("c", 1, unit.in_channels[0]), []
    for _ in range(20_000):
        if count := min(sender.room(), chance.randint(1, 9), 300 - sender.events):
            sender.send(events(sender.events, count))
        if chance.random() < 0.1:
            sender.replay()
        for frame in filter(None, (sender.frame(most=2), receiver.receipt())):
            on_the_way += [pack([frame])] * chance.choice([0, 1, 1, 2])
        chance.shuffle(on_the_way)
        while on_the_way and chance.random() < 0.6:
            (frame,) = unpack(on_the_way.pop())
            (receiver if isinstance(frame, Data) else sender).receive(frame)
        assert unit.queued <= min(memory or 20, 20)
        while chance.random() < 0.5 and (work := node.begin()):
            node.complete(work)
        if len(arrived) == 300 and not sender.unacknowledged:
            break
    assert arrived == list(range(300))
    assert not sender.unacknowledged


@pytest.mark.parametrize(
    ("keys", "falsifies", "travels"),
    [(["a", "b"], True, True), (["a"], False, False), (["a" * 40_000], True, False), ([[1]], True, False)],
)
def test_a_loss_takes_a_rules_keys_along_if_they_are_few(keys, falsifies, travels):
    arrived, sender, keys = [], Sender("c", 1, credit=FOREVER), pa.record_batch({"k": keys})
    sender.send(Loss(1, 2, falsifies, keys))
    Receiver("c", 1, arrived.append).receive(*unpack(pack([sender.frame()])))
    assert arrived[0].keys == (keys if travels else None)


def test_a_restored_sender_repeats_only_what_was_not_acknowledged():
    arrived, sender = [], Sender("c", 1, credit=FOREVER)
    receiver = Receiver("c", 1, arrived.append)
    sender.send(Watermark(5))
    receiver.receive(sender.frame())
    sender.receive(receiver.receipt())
    sender.send(Loss(1, 2, True))
    sender.send(End())
    sender.frame()
    restored = Sender("c", 1)
    restored.restore(decode(encode(sender.snapshot())))
    frame = restored.frame()
    receiver.receive(frame)
    assert (frame.first, arrived) == (1, [Watermark(5), Loss(1, 2, True), End()])


def test_another_epoch_is_fenced_off():
    arrived, old = [], Sender("c", 1, credit=FOREVER)
    old.send(events(0, 3))
    Receiver("c", 2, arrived.append).receive(old.frame())
    assert arrived == []


@pytest.mark.parametrize("packet", [b"", b"gridcep channel 3\n\x90", pack([]) + b"x"])
def test_a_foreign_packet_is_refused(packet):
    with pytest.raises(DataError, match="channel packet"):
        unpack(packet)
