"""The thresholds of lowering and fusion, for all backends. They change speed and rounding, never meaning."""

# What is stored, and what is computed again
MAX_INLINED_OPS = 40  # a larger expression is stored, or chains of shared values would grow without bound
MAX_RECOMPUTED_OPS = 4  # this many quick ops cost less than a store and a load
MAX_COMMIT_OPS = 120  # in one update's kernel; a longer one goes through fusion, which limits its size
LOCAL_BYTES = 128 * 1024  # for one kernel's locals, which live on a thread's stack
ARENA_ALIGNMENT = 256  # bytes: whole cache lines on a CPU, and what CUDA's allocator gives

# Fusion
MAX_KERNEL_OPS = 400  # keeps native compile time linear in the size of the graph
FUSION_WINDOW = 6  # how many recent kernels a sweep tries to join, which keeps fusion linear too
SMALL_SINGLE_ROW = 4096  # a single row wider than this is worth a kernel that threads can share

# Reductions
UNROLLED_TERMS = 4  # up to this many, as in pooling, are elementwise work, which can fuse
UNROLLED_OPS = 100  # the most that such unrolling may come to
SHORT_REDUCED_ROW = 32  # a shorter row wastes lanes, so it is merged with the reduced axis before it
SMALL_REDUCTION = 4096  # elements; so few are not worth keeping as rows for threads to share
LONG_SCATTER = 2**16  # rows from which a float32 scatter into a small table adds up in float64
LONGEST_FLOAT32_SCATTER = 2**20  # for any table, since a float32 sum stops counting at 2**24

# Thin matrix products
ELEMENTWISE_DEPTHS = range(1, 5)  # less work than it takes to set a Product up
DOT_PRODUCT_COLUMNS = range(1, 5)  # most lanes of a register tile would be idle
DOT_PRODUCT_DEPTH = 64  # from here, adding up the lanes of a dot product costs little
TRANSPOSED_COLUMNS = range(1, 10)  # the transposed product has longer rows, which fill vectors
