"""What each operator retains of its events. A column that it has not retained cannot be shown later."""

from gridcep.plan.alarm import Alarm
from gridcep.plan.context import ContextAggregate
from gridcep.plan.lookup import Lookup
from gridcep.plan.match import Match, Pattern, Variable
from gridcep.plan.screens import relevance
from gridcep.plan.situation import Situation
from gridcep.plan.stage import Stage
from gridcep.plan.window import Window
from gridcep.state.spelling import Speller, digest


def variables_of(stage: Stage) -> tuple[str, ...]:
    if isinstance(stage, Match):
        return tuple(dict.fromkeys(_variables(stage.pattern)))
    return tuple(step.name for step in stage.steps) if isinstance(stage, Situation) else ()


def contents(stage: Stage, speller: Speller) -> tuple[tuple[str, ...], list[str]]:
    """Digests of what its snapshot lists by position, and of the rest. Whole input rows need no mention."""
    listed, named = [], []
    if isinstance(stage, Window | ContextAggregate):
        listed = [speller.expr(aggregate.expr) for aggregate in stage.aggregates]
    elif isinstance(stage, Alarm):
        listed = [speller.expr(measure.expr) for measure in stage.measures]
        named = list(map(speller.column, stage.carried))
    elif isinstance(stage, Lookup):
        named = list(map(speller.column, stage.found))
    elif isinstance(stage, Match):
        listed, named = _of_match(stage, speller)
    return tuple(digest("slot", each) for each in listed), [digest("retained", each) for each in named]


def _of_match(stage: Match, speller: Speller) -> tuple[list[str], list[str]]:
    # Only plans with a pattern load the matcher.
    from gridcep.matcher.cells import Layout
    from gridcep.matcher.measures import Measures
    from gridcep.matcher.program import compile_pattern
    from gridcep.matcher.tables import Tables

    program, layout = compile_pattern(stage.pattern, stage.place), Layout()
    measures = Measures(stage, program, layout)
    Tables(stage, program, layout)
    # The measures also decide which rows are retained.
    rows = digest(measures.before, measures.after, measures.reads_match_number, relevance(stage) is None)
    return list(map(speller.expr, layout.columns)), [rows]


def _variables(pattern: Pattern) -> list[str]:
    if isinstance(pattern, Variable):
        return [pattern.name]
    parts = [pattern.part] if hasattr(pattern, "part") else getattr(pattern, "parts", ())
    return [name for part in parts for name in _variables(part)]
