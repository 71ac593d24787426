"""What each operator retains of its events. A column that it has not retained cannot be shown later."""

from gridcep.plan.match import Match
from gridcep.plan.stage import Stage
from gridcep.state.spelling import Speller, digest


def contents(stage: Stage, speller: Speller) -> tuple[tuple[str, ...], list[str]]:
    """Digests of what its snapshot lists by position, and of the rest. Whole input rows need no mention."""
    listed, named = list(map(speller.expr, stage.accumulated)), list(map(speller.column, stage.retained))
    if isinstance(stage, Match):
        listed, named = _of_match(stage, speller)
    return tuple(digest("slot", each) for each in listed), [digest("retained", each) for each in named]


def _of_match(stage: Match, speller: Speller) -> tuple[list[str], list[str]]:
    # The matcher lays these out, and it stands above the plan. Only plans with a pattern load it.
    from gridcep.matcher.cells import Layout
    from gridcep.matcher.measures import Measures
    from gridcep.matcher.program import compile_pattern
    from gridcep.matcher.tables import Tables

    program, layout = compile_pattern(stage.pattern, stage.place), Layout()
    measures = Measures(stage, program, layout)
    Tables(stage, program, layout)
    # The measures also decide which rows are retained.
    rows = digest(measures.before, measures.after, measures.reads_match_number, stage.prefilter is None)
    return list(map(speller.expr, layout.columns)), [rows]
