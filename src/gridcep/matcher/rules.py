"""How the machine is to run one pattern."""

from dataclasses import dataclass

from gridcep.matcher.measures import Measures
from gridcep.matcher.program import Program
from gridcep.matcher.tables import Tables
from gridcep.plan.match import Match, RowsPerMatch, SkipTo

_FEW_STATES = 32


@dataclass(frozen=True)
class Rules:
    """As in records.pxd. Wide and narrow are explained in machine.py."""

    # 0 for no limit.
    within: int
    # Rows to keep before the oldest attempt, and rows to wait for before one is looked at.
    lookback: int
    lookahead: int
    # Rows around a match that its measures read.
    before: int
    after: int
    shortest: int
    time_column: int
    skip: int
    always_wide: bool
    never_wide: bool
    # Whether a match may leave before the attempts at earlier rows are settled.
    eager: bool
    numbered: bool
    one_row: bool
    shows_empty: bool
    shows_unmatched: bool
    anchored_at_end: bool


def choose_rules(stage: Match, program: Program, tables: Tables, measures: Measures) -> Rules:
    # An attempt that reads its match number must wait until all earlier ones are settled.
    never_wide = tables.reads_match_number
    numbered = never_wide or measures.reads_match_number
    shows_unmatched = stage.rows is RowsPerMatch.ALL_WITH_UNMATCHED
    every_start = stage.skip is SkipTo.NEXT_ROW
    # A wide key knows that no match lies hidden in the rows it has seen, so the watermark need not wait for
    # an attempt that stays open for long. That is worth having where attempts are sure to merge.
    has_gap = any(
        state in follow and label not in tables.conditions
        for state, (label, follow) in enumerate(zip(program.labels, program.follows, strict=True))
    )
    merges = not tables.has_registers and program.at_end <= _FEW_STATES
    # A row without a predecessor is then the partition's first.
    anchored_at_start = program.start != program.start_of_partition
    return Rules(
        within=stage.within or 0,
        lookback=max(tables.lookback, measures.before, anchored_at_start),
        lookahead=max(tables.lookahead, measures.after),
        before=measures.before,
        after=measures.after,
        shortest=max(1, program.shortest),
        time_column=measures.time_column,
        skip=stage.skip.value,
        always_wide=not never_wide and (every_start or (merges and (has_gap or stage.within is not None))),
        never_wide=never_wide,
        eager=every_start and not numbered and not shows_unmatched,
        numbered=numbered,
        one_row=stage.rows is RowsPerMatch.ONE,
        shows_empty=stage.rows is not RowsPerMatch.ALL_OMIT_EMPTY,
        shows_unmatched=shows_unmatched,
        anchored_at_end=program.is_anchored_at_end,
    )
