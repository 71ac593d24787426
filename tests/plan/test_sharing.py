import random
from collections import defaultdict

import pyarrow as pa
import pytest

from gridcep.compute.functions import call
from gridcep.model.events import SEQ, TIME
from gridcep.model.expr import Column, Literal, Named
from gridcep.model.types import BIGINT, DOUBLE, TEXT
from gridcep.plan.basic import Select, Source
from gridcep.plan.context import Throttle
from gridcep.plan.graph import Plan, Query
from gridcep.plan.sharing import SharedFilter, share_scans
from gridcep.runtime.embedded import Runtime

METER, VOLTS, CODE = Column(TEXT, "meter"), Column(DOUBLE, "volts"), Column(BIGINT, "code")
SOURCE = Source(name="s", columns=tuple(pa.field(c.name, c.type) for c in (METER, VOLTS, CODE)))
VALUES = {
    METER: [*"abcdefgh", None],
    VOLTS: [-0.0, 0.0, 1.0, 2.5, 3.0, 7.0, float("nan"), float("inf"), None],
    CODE: [*range(8), None],
}


def plan_of(conditions):
    filters = [Select(inputs=(SOURCE,), columns=(Named("code", CODE),), where=each) for each in conditions]
    stages = [Throttle(inputs=(stage,), keys=(), pause=2) for stage in filters]
    return Plan((SOURCE,), tuple(Query(f"q{n}", stage, 1) for n, stage in enumerate(stages)))


def run(plan, columns):
    results = defaultdict(list)
    runtime = Runtime(plan, lambda query, batch: results[query.name].extend(batch.column("code").to_pylist()))
    order = list(range(len(columns["code"])))
    runtime.push("s", pa.record_batch({**columns, TIME: order, SEQ: order}, schema=SOURCE.schema))
    runtime.finish()
    return results, runtime


def random_condition(chance, subjects, depth=0):
    if depth < 2 and chance.random() < 0.5:
        parts = [random_condition(chance, subjects, depth + 1) for _ in range(2)]
        return call(chance.choice(["and", "and", "or"]), parts)
    subject = chance.choice(subjects)
    constants = [Literal(subject.type, value) for value in chance.choices(VALUES[subject], k=3)]
    function = chance.choice(["=", "=", "<", "<=", ">", ">=", "<>", "in"])
    sides = [subject, *constants] if function == "in" else chance.sample([subject, constants[0]], 2)
    return call("not", [call(function, sides)]) if chance.random() < 0.1 else call(function, sides)


@pytest.mark.parametrize("seed", range(15))
def test_sharing_changes_no_answer_and_no_id(seed):
    chance = random.Random(seed)
    subjects = chance.sample(list(VALUES), chance.randint(1, 3))
    plan = plan_of([random_condition(chance, subjects) for _ in range(50)])
    columns = {subject.name: chance.choices(values, k=300) for subject, values in VALUES.items()}
    shared = share_scans(plan)
    assert any(isinstance(stage, SharedFilter) for stage in shared.stages)
    assert [query.stage.id for query in shared.queries] == [query.stage.id for query in plan.queries]
    assert run(shared, columns)[0] == run(plan, columns)[0]


def test_an_event_meets_few_of_many_filters():
    plan = plan_of([call("=", [CODE, Literal(BIGINT, code)]) for code in range(200)])
    results, runtime = run(
        share_scans(plan), {"meter": ["a"] * 200, "volts": [1.0] * 200, "code": range(200)}
    )
    assert results == {f"q{code}": [code] for code in range(200)}
    assert sum(unit["received"] for unit in runtime.status()["units"].values()) < 25 * 200


def test_a_few_filters_are_left_alone():
    plan = plan_of([call("=", [CODE, Literal(BIGINT, code)]) for code in range(3)])
    assert share_scans(plan) is plan
