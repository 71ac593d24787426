import errno
import random

import pyarrow as pa
import pytest

from gridcep.model.errors import DataError
from gridcep.model.events import SEQ, TIME
from gridcep.model.state import decode, encode
from gridcep.model.time import FOREVER
from gridcep.node.messages import Loss, Watermark
from gridcep.runtime.channels import Receipt, Receiver, Sender
from gridcep.runtime.device.durable import LARGEST_EVENT, DurableChannel
from gridcep.state.log import Log


def events(numbers):
    """Ten to a moment, and identical in pairs."""
    return pa.record_batch({TIME: [n // 10 for n in numbers], SEQ: [n // 2 for n in numbers]})


class Ends:
    def __init__(self, folder):
        self.folder = folder
        self.arrived = []
        self.receiver = Receiver("c", 1, self.arrived.append)
        self.outbound = DurableChannel(Sender("c", 1), Log(folder), (TIME, SEQ))
        self.saved = encode(self.outbound.snapshot())

    def restart(self):
        self.outbound.spool.close()
        self.outbound = DurableChannel(Sender("c", 1), Log(self.folder), (TIME, SEQ))
        self.outbound.restore(decode(self.saved))

    def carry(self, credit):
        self.outbound.receive(Receipt("c", 1, self.receiver.messages, credit))
        self.outbound.commit()
        for frame in self.outbound.frames():
            self.receiver.receive(frame)

    @property
    def batches(self):
        return [message for message in self.arrived if isinstance(message, pa.RecordBatch)]


@pytest.fixture
def ends(tmp_path):
    made = Ends(tmp_path)
    yield made
    made.outbound.spool.close()


@pytest.mark.parametrize("seed", range(5))
def test_work_that_is_repeated_in_another_order_and_other_batches_leaves_once(ends, seed):
    chance = random.Random(seed)
    for reach in (35, 90, 140, 200):
        for first in range(0, reach, 50):
            numbers = chance.sample(range(first, first + 50), 50)[: reach - first]
            while numbers:
                cut = chance.randint(1, 20)
                ends.outbound.send(events(numbers[:cut]))
                numbers = numbers[cut:]
                ends.carry(ends.receiver.events + chance.randint(0, 12))
            if first + 50 <= reach:
                ends.outbound.send(Watermark(first // 10 + 5))
        ends.outbound.write()
        ends.restart()
    ends.carry(FOREVER)
    assert pa.concat_batches(ends.batches).sort_by(SEQ) == events(range(200))
    watermark = 0
    for message in ends.arrived:
        watermark = message.time if isinstance(message, Watermark) else watermark
        assert isinstance(message, Watermark) or min(message.column(TIME).to_pylist()) >= watermark


def test_nothing_is_lost_or_doubled_by_a_full_disk(ends, monkeypatch):
    append, calls = Log.append, iter([False, True, False, True])

    def unreliably(*arguments, **options):
        if not next(calls):
            raise OSError(errno.ENOSPC, "No space left on device")
        append(*arguments, **options)

    monkeypatch.setattr(Log, "append", unreliably)
    ends.outbound.send(events(range(20)))
    for _ in range(2):
        with pytest.raises(OSError, match="No space"):
            ends.carry(15)
    ends.carry(15)
    monkeypatch.undo()
    ends.restart()
    ends.carry(FOREVER)
    assert ends.batches == [events(range(15)), events(range(15, 20))]


def test_an_event_too_large_for_a_frame_becomes_a_counted_loss(ends):
    batch = events([0, 10, 20]).append_column("text", pa.array(["a", "b" * LARGEST_EVENT, "c"]))
    ends.outbound.send(batch)
    ends.carry(FOREVER)
    assert ends.arrived == [batch.slice(0, 1), Loss(1, 1), batch.slice(2)]
    assert ends.outbound.too_large == 1


def test_a_spool_that_lacks_what_a_checkpoint_counts_on_is_refused(ends):
    ends.outbound.send(events(range(20)))
    ends.outbound.write()
    ends.saved = encode(ends.outbound.snapshot())
    (segment,) = ends.folder.iterdir()
    segment.write_bytes(segment.read_bytes()[:-1] + b"?")
    with pytest.raises(DataError, match=f"{segment} is damaged at byte 0"):
        ends.restart()
