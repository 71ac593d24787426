import random
from collections import Counter

import pyarrow as pa
import pytest

from gridcep.model.events import PORT, SEQ, TIME
from gridcep.model.expr import Column, Named
from gridcep.model.types import BIGINT, TEXT
from gridcep.operators.silence import SilenceOperator
from gridcep.plan.basic import Source
from gridcep.plan.silence import Silence
from tests.harness import drive
from tests.reference.situations import silences

STREAM = Source(name="Heartbeat", columns=(pa.field("key", TEXT), pa.field("at", BIGINT)))
ROSTER = Source(name="Roster", columns=(pa.field("key", TEXT),), is_table=True)


def stage_of(duration, *, roster, since=None):
    return Silence(
        inputs=(ROSTER, STREAM) if roster else (STREAM,),
        partition_by=("key",),
        duration=duration,
        measures=(Named("at", Column(BIGINT, "at")),),
        since=since,
    )


def batch_of(stage, heard, roster=None):
    rows = [{TIME: time, PORT: 0, SEQ: n, "key": key} for n, (time, key) in enumerate(roster or [])]
    rows += [{TIME: time, PORT: 1, SEQ: n, "key": key, "at": time} for n, (time, key) in enumerate(heard)]
    rows.sort(key=lambda row: (row[TIME], row[PORT]))
    return pa.RecordBatch.from_pylist(rows, schema=stage.input_schema)


@pytest.mark.parametrize("kind", ["no roster", "roster", "stated start"])
def test_agrees_with_the_reference(kind):
    total = 0
    for seed in range(60):
        chance = random.Random(seed)
        heard = sorted((chance.randint(5, 40), chance.choice("abcd")) for _ in range(chance.randint(0, 20)))
        roster = sorted((chance.choice([0, 0, 12, 30]), chance.choice("abce")) for _ in range(5))
        roster = None if kind == "no roster" else roster
        since = chance.randint(0, 15) if kind == "stated start" else None
        stage, until = stage_of(chance.randint(1, 9), roster=roster, since=since), chance.choice([40, 60])
        batch = batch_of(stage, heard, roster)
        rows = drive(lambda stage=stage: SilenceOperator(stage), batch, seed=seed, until=until)
        found = [(row[TIME], row["key"], row["at"]) for row in rows]
        assert Counter(found) == Counter(silences(heard, stage.duration, until, roster, since)), seed
        total += len(found)
    assert total > 100


def test_holds_one_timer_for_each_key_and_sheds_the_oldest():
    stage = stage_of(100, roster=False)
    operator = SilenceOperator(stage)
    operator.push(batch_of(stage, [(time, "abc"[time % 3]) for time in range(30)]))
    assert (operator.held(), operator.deadline()) == (3, 127)
    assert operator.shed(1) == 1
    assert operator.advance(200)[0].column("key").to_pylist() == ["b", "c"]
    assert dict(operator.progress()) == {"heard": 30, "fell silent": 2}


def test_only_events_of_expected_keys_are_useful():
    stage = stage_of(5, roster=True)
    operator = SilenceOperator(stage)
    operator.push(batch_of(stage, [], [(0, "a")]))
    assert operator.usefulness(batch_of(stage, [(1, "a"), (2, "b")])).tolist() == [1, 0]
