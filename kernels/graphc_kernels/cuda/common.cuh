// What generated kernels are written in.

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T most(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T* aligned(T* start) { return (T*)__builtin_assume_aligned(start, 16); }

// From float to int. NaN becomes 0.
template <class Int, class Float> INLINE Int saturated(Float x) {
    constexpr Int top = (Int)(~0ull >> (65 - 8 * sizeof(Int)));
    return x != x ? 0 : x >= (Float)top ? top : x <= -(Float)top ? -top - 1 : (Int)x;
}

// One step of a reduction. NaN wins a maximum or a minimum, and integers wrap.
struct Add {
    template <class T> static INLINE T of(T a, T b) { return a + b; }
    static INLINE i32 of(i32 a, i32 b) { return (u32)a + (u32)b; }
    static INLINE i64 of(i64 a, i64 b) { return (u64)a + (u64)b; }
};
struct Maximum {
    template <class T> static INLINE T of(T a, T b) { return b > a || b != b ? b : a; }
};
struct Minimum {
    template <class T> static INLINE T of(T a, T b) { return b < a || b != b ? b : a; }
};

// The status numbers. Only the first check that fails is recorded: later ones may be its consequence.
enum { FAILURE, VALUE, LIMIT, STALLED };

template <class T> INLINE T checked(T x, bool ok, i64 limit, i64* status, i64 failure) {
    if (ok) return x;
    if (claim(status + FAILURE, failure)) status[VALUE] = x, status[LIMIT] = limit;
    return 0;
}

// The threads that share a row. All groups of a block move in step, whether or not they have a row.
struct ThreadGroup {
    int lanes, lane, index, count;

    // As many lanes as `rows` leave for each, between two powers of two.
    INLINE ThreadGroup(i64 rows, int fewest_lanes, int most_lanes) {
        int row_bits = 32 - leading_zeros((u32)least<i64>(most<i64>(rows, 1), THREADS) - 1);
        lanes = most(fewest_lanes, least(THREADS >> row_bits, most_lanes));
        int bits = lowest_bit(lanes);
        lane = thread() & (lanes - 1), index = thread() >> bits, count = THREADS >> bits;
    }

    INLINE void barrier() const { lanes > 32 ? block_barrier() : warp_barrier(); }

    // Every lane gets the result.
    template <class Combine, class T> INLINE T reduce(T x) const {
        for (int distance = least(lanes, 32) / 2; distance; distance /= 2) x = Combine::of(x, shuffle_xor(x, distance));
        if (lanes <= 32) return x;
        T* of_warps = (T*)shared_memory();
        block_barrier();  // the reduction before this one has been read
        if (lane % 32 == 0) of_warps[thread() / 32] = x;
        block_barrier();
        of_warps += index * (lanes / 32);
        x = of_warps[0];
        for (int warp = 1; warp < lanes / 32; warp++) x = Combine::of(x, of_warps[warp]);
        return x;
    }
};

// The blocks that share rows of a loop. They must all be resident.
struct BlockGroup {
    u32 *counter, expected;
    i64* status;

    // False if the other blocks did not arrive in time. This one must then return.
    INLINE bool barrier(int group_size) {
        block_barrier();
        expected += group_size;
        bool complete = true;
        if (thread() == 0) {
            arrive(counter);
            for (int spins = 0; complete && (i32)(arrivals(counter) - expected) < 0; spins++) complete = spins < MOST_SPINS;
            if (!complete) status[STALLED] = 1;
        }
        return block_barrier_all(complete);
    }
};

// Of every PERIOD columns, each block of a group owns EACH. This gives its `i`th, or -1.
template <int PERIOD, int EACH> INLINE int owned_column(int rank, int i) {
    int within = rank * EACH + i % EACH;
    return within < PERIOD ? i / EACH * PERIOD + within : -1;
}
