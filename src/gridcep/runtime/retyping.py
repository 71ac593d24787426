"""Changes the inferred type of just those columns where a query makes no sense otherwise."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import pyarrow as pa

from gridcep.model.errors import ProgramError
from gridcep.model.types import NULL, TEXT, TIMESTAMP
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


def retyped(schemas: Schemas, types: Types) -> Schemas:
    return {
        name: pa.schema([(each.name, types.get((name, each.name), each.type)) for each in schema])
        for name, schema in schemas.items()
    }


def types_that_compile(compile_with: Callable[[Schemas], Plan], schemas: Schemas, fallbacks: Types) -> Types:
    """`fallbacks` says what columns could be read as instead."""

    def attempt(types: Types) -> Plan | ProgramError:
        try:
            return compile_with(retyped(schemas, types))
        except ProgramError as error:
            return error

    if isinstance(refusal := attempt({}), Plan):
        return {}
    if not 0 < len(fallbacks) <= _MOST_FALLBACKS:
        raise refusal
    taken = {key: kind for key, kind in fallbacks.items() if kind != TEXT}
    outcome = attempt(taken) if taken else refusal
    # Numbers with words among them are text if that gets the query further, as with state = 'on'.
    for column in [*(key for key in fallbacks if key not in taken)] * 2:
        if isinstance(outcome, ProgramError) and column not in taken:
            other = attempt({**taken, column: TEXT})
            if isinstance(other, Plan) or _position(other) > _position(outcome):
                taken, outcome = {**taken, column: TEXT}, other
    if isinstance(outcome, ProgramError) and outcome.place == refusal.place:
        raise refusal
    # Each column goes back to its own type unless the query then fails where it did not.
    for column in list(taken):
        fewer = {key: kind for key, kind in taken.items() if key != column}
        other = attempt(fewer)
        if isinstance(other, Plan) or (isinstance(outcome, ProgramError) and other.place == outcome.place):
            taken, outcome = fewer, other
    if isinstance(outcome, ProgramError):
        raise outcome
    return taken


def _position(error: ProgramError) -> tuple[int, int]:
    return error.line or 0, error.column or 0
