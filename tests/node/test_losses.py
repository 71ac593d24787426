import pyarrow as pa
import pytest

from gridcep.model.events import TIME
from gridcep.model.time import SECOND
from gridcep.node import losses
from gridcep.node.losses import Fallout
from gridcep.node.messages import Loss
from tests.events import Harnessed, at, plan_of

STREAM = "CREATE STREAM A (ts TIMESTAMP, v BIGINT) TIME ts;"


def fallout(select):
    return Fallout(next(stage for stage in plan_of(STREAM + select).stages if stage.needs_order))


def span(earliest, latest, falsifies=True):
    return Loss(earliest * SECOND, latest * SECOND, falsifies)


def results(*seconds):
    return [pa.record_batch({TIME: [second * SECOND for second in seconds]})]


def test_doubt_travels_through_consuming_matches_until_they_pause():
    consuming = fallout("SELECT a.v FROM SEQUENCE (A a, A b) WITHIN 1 SECOND CONSUME")
    assert consuming.of_loss(span(10, 10, False)) == span(10, 12)
    assert consuming.of_results(results(5, 12, 14, 17)) == [span(12, 16)]
    assert consuming.of_results(results(18)) == []


def test_without_consumption_a_loss_reaches_one_horizon():
    plain = fallout("SELECT a.v FROM SEQUENCE (A a, A b) WITHIN 1 SECOND")
    assert plain.of_loss(span(10, 10, False)) == span(10, 11)
    assert plain.of_results(results(11)) == []


def test_a_lost_row_could_have_lengthened_an_earlier_match():
    greedy = fallout("""SELECT * FROM A MATCH_RECOGNIZE (MEASURES count(*) AS n AFTER MATCH SKIP TO NEXT ROW
                        PATTERN (X+) WITHIN 1 SECOND DEFINE X AS v > 0)""")
    assert greedy.of_loss(span(10, 10, False)) == span(9, 11)


def marked(select, pushes):
    run = Harnessed("CREATE STREAM E (ts TIMESTAMP, k TEXT, v BIGINT) TIME ts; CREATE STREAM Q AS " + select)
    for rows in pushes:
        run.push("E", [{"ts": at(second), "k": key, "v": value} for second, key, value in rows])
        run.runtime.run()
    assert run.runtime.shed
    return {tuple(row.values()) for row in run.results["Q"]}


@pytest.mark.parametrize(
    "source",
    [
        "SEQUENCE (E a WHERE v = 1, E b WHERE v = 2) PARTITION BY k WITHIN 1 MINUTE",
        """E MATCH_RECOGNIZE (PARTITION BY k MEASURES A.v AS v PATTERN (A X*? B) WITHIN 1 MINUTE
           DEFINE A AS v = 1, B AS v = 2)""",
    ],
)
def test_only_the_keys_that_lost_something_are_uncertain(source):
    pushes = [
        *([(second, "busy", 1)] for second in range(20)),
        [(20, "calm", 1)],
        [(21, "calm", 2)],
        [(22, "busy", 2)],
    ]
    bound = " QOS memory <= 12 EVENTS ON OVERLOAD SHED"
    assert marked(f"SELECT k AS meter FROM {source}{bound}", pushes) == {("calm", False), ("busy", True)}
    # Without the key in the results, none can be told from another.
    assert marked(f"SELECT upper(k) FROM {source}{bound}", pushes) == {("CALM", True), ("BUSY", True)}


def test_doubts_about_keys_end_and_are_bounded(monkeypatch):
    monkeypatch.setattr(losses, "_MOST_KEYS", 3000)
    doubts = losses.Doubts()

    def covered(key, time):
        return doubts.cover(pa.record_batch({"k": [key], TIME: [time]}))[0]

    for time in range(20):
        doubts.add(time, time + 1, pa.record_batch({"k": range(500 * time, 500 * time + 500)}))
        doubts.forget_before(time)
    assert [covered(9999, 20), covered(9999, 21), covered(0, 20)] == [True, False, False]
    assert losses.Doubts(doubts.spans).cover(pa.record_batch({TIME: [20]}))[0]
    doubts.add(20, 20, pa.record_batch({"k": range(-3001, 0)}))
    assert covered(0, 20)
