"""What a program may not exceed. The manual lists these."""

PROGRAM_CHARACTERS = 2_000_000
TOKENS = 500_000
STATEMENTS = 10_000
# In one SELECT. Nested ones with several * would otherwise multiply them.
COLUMNS = 10_000
# Levels of the syntax tree. Passes over expressions recurse, and must stay inside Python's stack.
NESTING = 120
# Parts of an operand that BETWEEN or CASE repeats, times the repeats; and of one call of a macro.
EXPRESSION_SIZE = 20_000
# How many windows may hold one event, where each needs its own copy of it.
WINDOW_COPIES = 100
