import pytest

from gridcep.cli.file_options import FileFlags
from gridcep.model.errors import ProgramError


def test_a_flag_for_one_input_wins_over_one_for_all():
    flags = FileFlags(
        {"date_order": ["b=MDY", "dmy"], "separator": ["A=tab"], "columns": ["B=x, y"], "sort_memory": ["2"]}
    )
    a, b = flags.read_options(["A", "B"], "Europe/Paris").values()
    assert (a.date_order, a.separator, a.columns, a.sort_memory) == ("dmy", "\t", None, 2 << 20)
    assert (b.date_order, b.separator, b.columns, b.timezone) == ("mdy", None, ("x", "y"), "Europe/Paris")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"decimal": ["event=,"]}, 'Did you mean "events"'),
        ({"epoch_unit": ["days"]}, '"s" or "ms"'),
        ({"encoding": ["rot13"]}, "no encoding"),
        ({"separator": [";;"]}, "one ASCII character"),
        ({"sort_memory": ["lots"]}, "megabytes"),
    ],
)
def test_bad_flags_are_usage_errors(flags, message):
    with pytest.raises(ProgramError, match=message):
        FileFlags(flags).read_options(["events"])
