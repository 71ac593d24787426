# The constants and records that the compiled modules share.
from gridcep.model.native cimport Byte, Hash, Int, Long

cdef extern from *:
    """
    #define GRIDCEP_NULL_CELL (INT64_MIN + 0x5A3C96E1D2B5LL)
    #ifdef __GNUC__
    #define GRIDCEP_PREFETCH(address) __builtin_prefetch(address)
    #else
    #define GRIDCEP_PREFETCH(address) ((void) (address))
    #endif
    """
    const Long NULL_CELL "GRIDCEP_NULL_CELL"
    void prefetch "GRIDCEP_PREFETCH" (const void* address) noexcept nogil

cdef enum:
    NONE = -1
    RELEASED = -2
    # As an attempt's end: it has matched no rows.
    EMPTY = -2
    # In a list of following states, as in program.py.
    ACCEPT = -1

# The operands of a pattern's conditions, as in registers.py.
cdef enum:
    ROW_SLOT, NUMBER_SLOT, FIRST_REGISTER

# The columns of a thread that is being stepped; its registers follow.
cdef enum:
    STATE, PATH, REGISTERS

# As in measures.py: the columns of a match, and the mark of a row outside it.
cdef enum:
    SLOT, NUMBER, LOW, START, END, HIGH, CAUSE
    OUTSIDE = -1

# In the place of a mark: threads differ.
cdef enum:
    SEVERAL = -2

# In the order of bytecode.Op.
cdef enum:
    MOVE, JUMP, JUMP_UNLESS, JUMP_IF_EQUAL, JUMP_IF_KNOWN, IS_NULL, NOT, AND, OR
    COMPARE_LONG, COMPARE_DOUBLE, COMPARE_TEXT, TO_DOUBLE, TO_LONG, IN_SET, CALL
    ADD_LONG, SUBTRACT_LONG, MULTIPLY_LONG, DIVIDE_LONG, MODULO_LONG, ABS_LONG
    ADD_DOUBLE, SUBTRACT_DOUBLE, MULTIPLY_DOUBLE, DIVIDE_DOUBLE, MODULO_DOUBLE, ABS_DOUBLE
    FLOOR, CEIL, ROUND, TRUNCATE, REAL

# In the order of bytecode._REAL.
cdef enum:
    FINITE, SQRT, CBRT, EXP, LN, LOG2, LOG10, SIN, COS, TAN, SINH, COSH, TANH, ASIN, ACOS, ATAN
    ATAN2, POWER, HYPOT, LOG

# The outcomes of a comparison, as bytecode.py combines them.
cdef enum:
    LESS = 1
    EQUAL = 2
    GREATER = 4
    UNORDERED = 8

# An operand from 0 up is a slot, and ~n is load n. An instruction whose target is NONE gives the result.
cdef struct Instruction:
    Int op, target, left, right, extra

cdef struct Load:
    Int slot, column, offset

# The mark is the machine's note of the variable that took the row.
cdef struct Link:
    Int previous, next, mark

cdef union Number:
    Long bits
    double value

# A state of the program. The spans are of Tables.targets and Tables.updates.
cdef struct Step:
    Int label, mark, condition, shareable, follow, follow_end, update, update_end

# The first thread of a shared list has the place of its moves; all others have NONE.
cdef struct Thread:
    Int state, next, moves

# What a step from a shared list gives, for one combination of verdicts.
cdef struct Move:
    Hash taken
    Int knowledge, following, work, accepted, mark, end_mark

cdef enum:
    UNTRIED, LEARNT, UNSHARED

# From row `start` of a match on, its rows have this mark.
cdef struct Run:
    Int mark, start, previous

# As in probes.py.
cdef struct Probe:
    Int entry, column, refutes

# The values of some rows in one column.
cdef enum:
    LEAST, GREATEST, HAS_NULL, SPAN_WIDTH

cdef struct Attempt:
    Long accepted_at, merged_at
    Hash reached
    Int row, end, older, younger, parent, members, threads, next_live

cdef struct Key:
    Long number, accept_time
    Int head, cursor, last, oldest, newest, live, behind, scanned, ahead, covered, accepted, end_mark
    Int seen, repeated
    Byte wide, listed, timed, floored, owned, failed, paused

# What the machine is to do: see rules.py.
cdef struct Rules:
    Long within, lookback, lookahead, before, after, shortest
    Int time_column, skip
    bint always_wide, never_wide, eager, numbered, one_row, shows_empty, shows_unmatched, anchored_at_end

# In the order of plan.match.SkipTo.
cdef enum:
    PAST_LAST_ROW = 1, TO_NEXT_ROW, TO_FIRST, TO_LAST

ctypedef Step[::1] Steps
ctypedef Step* StepRef
ctypedef Thread[::1] ThreadRecords
ctypedef Move[::1] Moves
ctypedef Move* MoveRef
ctypedef Probe[::1] ProbeRecords
ctypedef Probe* ProbeRef
ctypedef Run[::1] Runs
ctypedef Attempt[::1] AttemptRecords
ctypedef Attempt* AttemptRef
ctypedef Key[::1] Keys
ctypedef Key* KeyRef
ctypedef Byte[:, ::1] ByteTable
ctypedef Instruction[::1] Instructions
ctypedef Instruction* InstructionRef
ctypedef Load[::1] Loads
ctypedef Load* LoadRef
ctypedef Link[::1] Links
ctypedef Link* LinkRef
ctypedef Long* LongRef
