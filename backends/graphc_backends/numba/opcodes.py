"""The tables of 64-bit words that Python writes and the scheduler reads: plans, workspaces and the pool."""

# A plan is a list of instructions. Each is an opcode, followed by the fields that are numbered beneath it.
STOP = 0  # ends the plan, or a phase
GATE = 1  # ends the plan if the call has failed. What follows is the commit, which nothing interrupts.

LOOP = 2  # starts a loop. The register after its COUNTER holds the step's parity.
COUNTER, FIRST_STEP, LOOP_LENGTH = range(1, 4)

REPEAT = 3  # ends a step of a loop. Its first field is the COUNTER too.
LAST_STEP, INCREMENT, BODY, REPEAT_LENGTH = range(2, 6)

PHASE = 4  # threads run the instructions up to the next STOP on ranges of ROWS, cut at multiples of GRAIN
ROWS, GRAIN, TASKS, THREADS, PHASE_END, PHASE_LENGTH = range(1, 7)

# These are followed by their arguments, and then by patches, each of which adds a multiple of a register to one.
CALL = 5  # FUNCTION(arguments, begin, end, scratch), on UNITS of work for each row. It takes about CYCLES in all.
CALL_SLICED = 6  # as CALL, on at most SLICE units at a time. The clock ticks are added to the word at TIMER, if any.
CALL_BACK = 7  # as CALL_SLICED, in the caller's floating-point mode, and only if the call has not failed
CALL_PYTHON = 8  # as CALL_BACK, where FUNCTION is a Python object. It gets an array that starts with the arguments.
LEAVE = 9  # jumps to the position FUNCTION if the bool that its argument points to is false
FUNCTION, UNITS, SLICE, CYCLES, TIMER, ARGUMENT_COUNT, PATCH_COUNT, CALL_LENGTH = range(1, 9)
PATCHED, REGISTER, FACTOR, PATCH_LENGTH = range(4)

# A workspace belongs to a running call or to a worker. It starts with registers, which workers copy from the caller.
ARENA = 0  # the arena's address
CALLER = 1  # the address of the calling thread's workspace
THREAD, BEGIN = 2, 3  # which thread of the phase this is, and the first row of its task
FIRST_ARRAY = 4  # the addresses of large inputs and outputs
FIRST_LOOP = 32
REGISTERS = 96
BUDGET = 96  # estimated cycles until the thread next looks at the status and the clock
DEADLINE = 97  # when the thread next runs Python's signal handlers: a time in nanoseconds, 0 for unset, or NEVER
NEVER = 2**63 - 1
POOL = 98  # the pool's address
CALL_WORDS = 1024  # the arguments of the current instruction
SCRATCH = 8192  # memory for kernels

# Only the caller's workspace has these. Its failure records, one for each Failure, follow the scratch.
ENTRY_PLAN = 99  # the address of the plan to run. A worker has 0 here.
CALLER_MODE, CALL_WORDS_ARRAY = 100, 101  # a floating-point mode, and the Python object for CALL_PYTHON
SECONDS, NANOSECONDS = 102, 103  # a `struct timespec`
EXCEPTION = 104  # three words: the type, value and traceback of what Python raised
STATUS = 256  # 0, RAISED, or the address of the record of the first check that failed
RAISED = 1

# The pool starts with the addresses of these C functions.
C_FUNCTIONS = (
    *("PyThread_acquire_lock_timed", "PyThread_release_lock", "PyThread_get_thread_ident", "clock_gettime"),
    *("PyGILState_Ensure", "PyGILState_Release", "PyObject_CallOneArg", "Py_DecRef"),
    *("PyErr_CheckSignals", "PyErr_Occurred", "PyErr_Fetch"),
)
ACQUIRE, RELEASE, THREAD_ID, GET_TIME, TAKE_GIL, DROP_GIL, CALL_OBJECT, DECREF = range(8)
CHECK_SIGNALS, ERROR_OCCURRED, FETCH_ERROR = range(8, 11)
MAIN_THREAD, CLOCK_ID = 11, 12
BUSY = 32  # 1 while some caller is sharing a phase with the workers
PUBLISHED = 512  # that caller's registers as the phase starts, far from what else changes

# Then comes a block for each thread, the caller's first. Words that different threads write are two cache lines apart.
FIRST_THREAD, THREAD_WORDS = 1024, 48
OFFER, PLAN, POSITION = range(3)  # OFFER is how many of its tasks are left, plus OFFER_BASE times the phase's threads
OFFER_BASE = 1 << 32
DONE = 16  # how many tasks it has ever finished
ASLEEP, LOCK = 32, 33
MAX_THREADS = 1024
