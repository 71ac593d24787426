import pytest

from gridcep.matcher.program import ACCEPT, compile_pattern
from gridcep.model.errors import Place, ProgramError
from gridcep.plan.pattern import Concatenation, Permutation, Quantified, Variable
from tests.matcher.builders import chain

A = Variable("A")


def after_first(text):
    program = compile_pattern(chain(text))
    follow = program.follows[program.start[0]]
    return ["end" if state == ACCEPT else program.variables[program.labels[state]] for state in follow]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("A+ B", ["A", "B"]), ("A+? B", ["B", "A"]), ("A B* C?", ["B", "C", "end"]), ("A B*?", ["end"])],
)
def test_successors_are_in_order_of_preference(text, expected):
    assert after_first(text) == expected


def test_a_permutation_of_variables_has_a_state_per_subset_not_per_order():
    program = compile_pattern(Permutation(tuple(map(Variable, "ABCDEFGHIJ"))))
    assert (len(program.labels), program.shortest) == (10 * 2**9, 10)


@pytest.mark.parametrize(
    "pattern",
    [
        Quantified(A, 10**18, None),
        Quantified(A, 0, 10**18),
        Quantified(Quantified(Quantified(Concatenation(()), 1000, 1000), 1000, 1000), 1000, 1000),
        Quantified(Quantified(A, 0, 1), 5000, 5000),
        Permutation((A,) * 14),
        Permutation((A,) * 2000),
        Permutation((Quantified(A, 1, None),) * 12),
    ],
)
def test_a_pattern_that_unrolls_too_far_is_refused(pattern):
    with pytest.raises(ProgramError, match=r"^app\.sql:3: "):
        compile_pattern(pattern, Place("app.sql", 3))
