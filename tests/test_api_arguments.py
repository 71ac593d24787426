import pytest

import gridcep

SQL = "CREATE STREAM S (ts TIMESTAMP, v DOUBLE); SELECT v FROM S"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gridcep.query(SQL, S=[], select=3), "select must be a query's name, not int"),
        (lambda: gridcep.query(SQL, S=[], timezone=None), "by its name"),
        (lambda: gridcep.query(SQL, S=5), "Cannot read events"),
        (lambda: gridcep.Engine(SQL, snapshot="text"), "snapshot must be the bytes"),
        (lambda: gridcep.Engine(SQL, tables={1: []}), "keys of tables"),
        (lambda: gridcep.Engine(SQL, on_reject=1), "on_reject must be a function"),
        (lambda: gridcep.Engine(SQL).push(3, {}), "stream must be text"),
        (lambda: gridcep.Engine(SQL).push("S", 5), "Cannot read events"),
        (lambda: gridcep.Engine(SQL).subscribe("result", 3), "callback must be a function"),
        (lambda: gridcep.Engine(SQL).advance(None), "time must be a datetime"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, message):
    with pytest.raises(gridcep.Error, match=message):
        call()
