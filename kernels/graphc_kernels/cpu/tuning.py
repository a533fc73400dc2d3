"""The tuning constants of the CPU's kernels, and of the plans that share them among threads.

Those that Numba compiles into the scheduler are in scheduler.py, and the thread autotuner has its own.
"""

# Matrix products, in BLIS's terms. NR follows the processor (`Tiling.nr`), and NC is a task's share of the columns.
MR = 6  # rows of the register tile: its sums take three quarters of the vector registers
KC = 128  # a KC x NR micro-panel of B stays in L1
MC = 96  # rows that share a pass over a B that is packed already; they stay in L2
MC_UNPACKED = 768  # where B is packed on the way: more rows, since each block of them packs it again
KC_ROUNDED = 2048  # the depth of A that is rounded to bfloat16 at once, so that it fits the scratch memory
PACK_A_FROM_STRIDE = 256  # bytes; steps this far apart crowd a few cache sets, so a transposed A is packed
PACK_B_ABOVE_STRIDE = 256  # bytes; a B with rows this close is as compact as its packed copy
ONE_ROW_STREAMS = 8  # rows or columns of B that a product of one row reads side by side, to hide latency
FEW_ROWS = 96  # up to this many each, threads do better to pack B for themselves, as they go

# Row and column kernels
SHORT_STRIDES = range(2, 9)  # whole vectors and shuffles are quicker than a gather
PREFETCH_BYTES = 2048  # how far ahead a sweep prefetches: the hardware stops at the end of each page
NARROW_ROW = 8  # rows up to this wide would leave most lanes idle, so each gets a lane
NARROW_ROW_OPS = 800  # the most that unrolling such a row may come to, for the sake of compile time
ROW_BLOCK = 4  # rows whose reductions overlap. With AVX-512, softmax and layer norm take 5 to 55% longer without
ROW_BLOCK_WIDTH = 256  # a longer row hides its reduction's latency by itself
ROW_BLOCK_BYTES = 24 * 1024  # the locals of a block of rows must stay in L1
LONGEST_FLOAT32_SUM = 2048  # up to here, a partial sum in each lane keeps float32 accurate enough
COLUMNS_PER_UNIT = 32  # threads that share a reduction by columns each write whole cache lines
WIDEST_LOCAL_SUM = 2048  # such a row of sums fits L1, and is kept on the stack, away from other threads

# Sharing work among threads
MIN_TASK_CYCLES = 6_000  # less than this is not worth handing to another thread
TASK_CYCLES = 150_000  # tasks of about this size balance well, and keep a phase's rows in cache
CACHED_BYTES = 768 * 1024  # what stays in a core's own cache
TILES_PER_TASK = 8  # register tiles of rows that repay reading, and perhaps packing, all the weights
TILES_PER_TASK_IN_LOOP = 3  # fewer, since the weights are packed already and the other way needs barriers
GRAIN = 16  # tasks start at multiples of this many units, so that they share no cache line
GRAIN_FROM_UNITS = 256  # for each thread; with fewer, that rounding would unbalance the tasks
PRIVATE_GAP_BYTES = 4096  # a page keeps one core's prefetcher from taking lines that another is writing
MOST_OVERTAKEN = 4  # items that a later one may pass to join a phase; their inputs stay alive meanwhile
SPLIT_FROM_TERMS = 256  # for each thread; a shorter reduction does not repay adding up partial results
SPLIT_RESULT_ELEMENTS = 40_000  # at most, since each piece has a copy of the result
SPLIT_PIECES = 16  # at most, since their total is unrolled

# Calls
SHORT_STEP_CYCLES = 8_000_000  # a shorter step may be faster on one thread, so the autotuner tries both plans
COPIED_BYTES = 32 * 1024  # a smaller array is quicker to copy than to take the address of

# Estimates that decide how often a long call can be interrupted
SLICE_CYCLES = 250_000_000  # a longer kernel runs in slices of about this much, between which Ctrl-C can stop it
SCALAR_STEP_CYCLES = 1000  # at most: a step of a scalar loop waits for the one before, which its cost ignores
HOST_CALL_CYCLES = 250_000  # it may take any time, so the scheduler should look at the clock after a few
