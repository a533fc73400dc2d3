"""The tuning constants of the GPU's kernels and launches. They are estimates: none has been measured on a GPU."""

# Launches
THREADS_PER_PROCESSOR = 1024  # enough to hide memory latency; reductions are split until there are so many
BLOCKS_PER_PROCESSOR = 16  # enough to balance the load; beyond it, blocks get longer shares
TINY_PRODUCT = 64  # weights, up to which a generated kernel does better than cuBLAS's tiles
LONGEST_GRAPH = 50_000  # launches; beyond it a graph would take more memory than the data, so they are made afresh
LAUNCHES_PER_CHECK = 1024  # of those made afresh, between two readings of the status, each of which waits for the GPU

# Horizontal fusion
MOST_HELD_KERNELS = 32  # a kernel that is held back keeps its inputs alive
KERNELS_PER_LAUNCH = 16  # each block finds its kernel by a chain of comparisons
OPS_PER_LAUNCH = 400  # bounds compile time and the number of arguments

# Row and column kernels
SHARED_BYTES_OF_A_ROW = 32 * 1024  # larger locals go to the arena, so that two blocks fit a processor
SHARED_BYTES_OF_MANY_ROWS = 16 * 1024  # a block takes fewer rows at once before it takes more than this
LONGEST_FLOAT32_SUM = 128  # terms that one lane adds up accurately enough in float32
LONG_ROW = 16384  # a single row longer than this repays the extra launches of a split reduction
ROWS_PER_REDUCED_CHUNK = 16  # at least, or writing partial results would be most of the work
ROWS_PER_SCATTERED_CHUNK = 128  # at least, since each chunk clears a table of its own
MOST_SCATTERED_CHUNKS = 256  # bounds the memory of those tables
SCATTERED_COLUMNS = 128  # for each warp: four to a lane repay looking through the indices

# Persistent kernels
PERSISTENT_OPS = 1200  # a longer body is slow to compile, and launches are a small part of its time
LEAST_PERIOD = 16  # fewer columns than this cannot usefully be divided among blocks
PACKS_IN_REGISTERS = 32  # weights take 128 of a thread's 255 registers, and leave the rest for the step

# The choice of tier, from published rates, in cycles of one processor
LAUNCH_CYCLES = 4000  # for a kernel inside a CUDA graph
BARRIER_CYCLES = 2000  # for a block group's barrier, which goes through L2
OPS_PER_CYCLE = 32  # elementwise work is bound by memory
FLOPS_PER_CYCLE = 192  # three quarters of the float32 peak, for cuBLAS or weights on chip
UNSTAGED_FLOPS_PER_CYCLE = 24  # for a generated product that loads both operands
