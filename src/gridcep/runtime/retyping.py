"""Reads inferred text as numbers or times in just those columns where a query makes no sense otherwise."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import pyarrow as pa

from gridcep.model.errors import ProgramError
from gridcep.model.types import NULL, TIMESTAMP
from gridcep.plan.graph import Plan

Schemas: TypeAlias = Mapping[str, pa.Schema]
# By input and column.
Types: TypeAlias = Mapping[tuple[str, str], pa.DataType]

# Each costs a compilation of the program or two.
_MOST_FALLBACKS = 100
# Stands for whichever column may yet turn out to be the time.
_ANY_TIME = pa.field("?", TIMESTAMP)


def holds_for_any_types(
    refusal: ProgramError, compile_with: Callable[[Schemas], Plan], schemas: Schemas
) -> bool:
    """Whether the program is refused just the same with columns of type NULL, which fits everywhere."""
    blank = {
        name: pa.schema(
            [*(each if each.type == TIMESTAMP else each.with_type(NULL) for each in schema), _ANY_TIME]
        )
        for name, schema in schemas.items()
    }
    try:
        compile_with(blank)
    except ProgramError as error:
        # Only the first sentence counts, since the advice after it may list the columns.
        return error.place == refusal.place and error.message.split(". ")[0] == refusal.message.split(". ")[0]
    return False


def compile_retyped(compile_with: Callable[[Schemas], Plan], schemas: Schemas, fallbacks: Types) -> Plan:
    """`fallbacks` says what text columns could be read as instead."""

    def attempt(types: Types) -> Plan | ProgramError:
        retyped = {
            name: pa.schema([(each.name, types.get((name, each.name), each.type)) for each in schema])
            for name, schema in schemas.items()
        }
        try:
            return compile_with(retyped)
        except ProgramError as error:
            return error

    if isinstance(refusal := attempt({}), Plan):
        return refusal
    if not 0 < len(fallbacks) <= _MOST_FALLBACKS:
        raise refusal
    taken, outcome = fallbacks, attempt(fallbacks)
    if isinstance(outcome, ProgramError) and outcome.place == refusal.place:
        raise refusal
    # Each column goes back to text unless the query then fails where it did not.
    for column in fallbacks:
        fewer = {key: kind for key, kind in taken.items() if key != column}
        other = attempt(fewer)
        if isinstance(other, Plan) or (isinstance(outcome, ProgramError) and other.place == outcome.place):
            taken, outcome = fewer, other
    if isinstance(outcome, ProgramError):
        raise outcome
    return outcome
