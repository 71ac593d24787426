"""Drives one operator as a node would, cutting its input at random and restoring it from snapshots."""

import random

import pyarrow as pa

from gridcep.model import state
from gridcep.model.events import TIME


def drive(make_operator, batch, *, seed=None, until=None):
    """The results for an ordered batch, as dicts. With a seed: random cuts, watermarks and restores."""
    chance = random.Random(seed)
    operator = make_operator()
    times = batch.column(TIME).to_pylist()
    results = []
    promised = operator.watermark()

    def collect(batches):
        nonlocal promised
        for result in batches:
            assert all(time >= promised for time in result.column(TIME).to_pylist()), (
                "a result broke the watermark"
            )
            results.append(result)
        assert operator.watermark() >= promised, "the watermark went back"
        promised = operator.watermark()

    start = 0
    while start < len(times):
        size = len(times) if seed is None else chance.choice([1, 1, 2, 3, 7, len(times)])
        collect(operator.push(batch.slice(start, size)))
        start += size
        if start < len(times) and chance.random() < 0.5:
            collect(operator.advance(chance.randint(times[start - 1], times[start])))
        if seed is not None and chance.random() < 0.3:
            saved = state.encode(operator.snapshot())
            operator = make_operator()
            operator.restore(state.decode(saved))
    if times or until is not None:
        collect(operator.advance(max([*times[-1:], *([] if until is None else [until])])))
    collect(operator.finish())
    return pa.Table.from_batches(results).to_pylist() if results else []
