import pyarrow as pa

from gridcep.model.events import TIME
from gridcep.model.time import SECOND
from gridcep.node.losses import Fallout
from gridcep.node.messages import Loss
from tests.events import plan_of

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
