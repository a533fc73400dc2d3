"""The tables of 64-bit words that Python writes and the scheduler reads."""

# A plan is a list of instructions.
STOP = 0  # ends the plan, or a phase
LOOP = 1  # register, first value. The next register is kept at its parity.
REPEAT = 2  # register, last value, increment, start of the body
PHASE = 3  # rows, grain, tasks, threads, end. Up to its STOP, it is run on ranges of rows; `units` is per row.
GATE = 4  # status address. Ends the plan if a check has failed.
CALL = 5  # function, units, timer, word count, patch count, *words, *(word, register, factor)
CALL_BACK = 6  # as CALL, in the floating-point mode that the caller had
LEAVE = 7  # as CALL, with the position after a loop for a function. Goes there if the bool at its word is false.

# Each thread has a workspace: registers, room for a call's words, then scratch memory for kernels.
ARENA = 0  # the register with the arena's address
THREAD, BEGIN = 1, 2  # which thread this is, and the first row of its task
CALLER_MODE = 3
FIRST_ARRAY = 4  # those with the addresses of large inputs and outputs
FIRST_LOOP = 32
REGISTERS = 96
PUBLISHED = 512  # the caller's registers as a phase starts, on a page of their own
CALL_WORDS = 1024
SCRATCH = 8192

# The pool starts with the C functions that put a thread to sleep and wake it. Then it has a block for each thread,
# of which the first is the caller's. Words that different threads write are two cache lines apart.
ACQUIRE, RELEASE = range(2)
FIRST_THREAD, THREAD_WORDS = 16, 48
OFFER, PLAN, POSITION = range(3)  # OFFER is how many of its tasks are left, plus SEATS times the phase's threads
SEATS = 1 << 32
DONE = 16  # how many tasks it has ever finished
ASLEEP, LOCK, WORKSPACE = range(32, 35)
MAX_THREADS = 1024
