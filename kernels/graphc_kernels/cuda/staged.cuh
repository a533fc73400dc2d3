// Products whose right operand stays on chip for a whole loop, in registers and shared memory.
//
// A worker (one thread, or one warp on the tensor cores) holds the weights in packs. A pack covers WIDE columns
// and DEEP words of depth, and takes 16 bytes in each thread.

template <class Word> struct alignas(16) Pack {
    Word at[16 / sizeof(Word)];
};

INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return fma(a, b, c); }

template <class T> struct Exact {
    typedef T Word;
    typedef T Number;
    static constexpr int LANES = 1, WIDE = 1, DEEP = 16 / sizeof(T), ROWS = 4, FEW_ROWS = 1, SUMS = 4, PER_WORD = 1;

    template <class Read> static INLINE Word word(Read read, int k) { return read(k); }
    static INLINE int column_of_word(int) { return 0; }
    static INLINE int depth_of_word(int i) { return i; }
    static INLINE int column_of_sum(int) { return 0; }
    static INLINE int row_of_sum(int i) { return i; }

    template <int COUNT, int PITCH, int EACH>
    static INLINE void accumulate(T (&sums)[EACH][SUMS], const Pack<T> (&weights)[EACH], const T* left) {
#pragma unroll
        for (int row = 0; row < COUNT; row++) {
            Pack<T> a = *(const Pack<T>*)(left + row * PITCH);
#pragma unroll
            for (int k = 0; k < DEEP; k++)
#pragma unroll
                for (int c = 0; c < EACH; c++) sums[c][row] = fused(a.at[k], weights[c].at[k], sums[c][row]);
        }
    }
};

#ifdef HAS_TENSOR_CORES
// The transposed product, so that the weights are the 16-row operand and only 8 rows of the batch fill the other.
template <bool BFLOAT16> struct TensorCore {
    typedef u32 Word;
    typedef float Number;
    static constexpr int LANES = 32, WIDE = 16, DEEP = 8, ROWS = 8, FEW_ROWS = 8, SUMS = 4, PER_WORD = 1 + BFLOAT16;

    template <class Read> static INLINE Word word(Read read, int k) {
        return BFLOAT16 ? to_bfloat16_pair(read(2 * k), read(2 * k + 1)) : to_tf32(read(k));
    }
    static INLINE int quad() { return thread() % 32 / 4; }
    static INLINE int column_of_word(int i) { return quad() + i % 2 * 8; }
    static INLINE int depth_of_word(int i) { return thread() % 4 + i / 2 * 4; }
    static INLINE int column_of_sum(int i) { return quad() + i / 2 * 8; }
    static INLINE int row_of_sum(int i) { return thread() % 4 * 2 + i % 2; }

    template <int COUNT, int PITCH, int EACH>
    static INLINE void accumulate(float (&sums)[EACH][SUMS], const Pack<u32> (&weights)[EACH], const u32* left) {
        left += quad() * PITCH + thread() % 4;
        u32 b0 = left[0], b1 = left[4];
#pragma unroll
        for (int c = 0; c < EACH; c++)
            BFLOAT16 ? mma_bfloat16(sums[c], weights[c].at, b0, b1) : mma_tf32(sums[c], weights[c].at, b0, b1);
    }
};
#endif

// Workers form a grid, ACROSS the columns and SPLITS down the depth. Each has EACH packs across and STEPS down,
// of which the first HELD are in registers.
template <class Unit, int DEPTH, int COLUMNS, int ACROSS, int EACH, int STEPS, int HELD> struct Staged {
    typedef typename Unit::Word Word;
    typedef typename Unit::Number Number;
    static constexpr int PACKED = 16 / sizeof(Word), SPLITS = THREADS / Unit::LANES / ACROSS;
    static constexpr int WORDS = SPLITS * STEPS * Unit::DEEP, PITCH = WORDS + PACKED;  // padded to miss bank conflicts
    static constexpr int WIDTH = ACROSS * EACH * Unit::WIDE;

    Pack<Word> held[HELD ? HELD : 1][EACH] = {};
    Pack<Word>* stored;

    static INLINE int split() { return thread() / Unit::LANES / ACROSS; }
    static INLINE int column(int c) { return (c * ACROSS + thread() / Unit::LANES % ACROSS) * Unit::WIDE; }
    static INLINE int depth(int step) { return (step * SPLITS + split()) * Unit::DEEP; }

    template <class Right> static INLINE Pack<Word> pack(Right right, int step, int c) {
        Pack<Word> result;
#pragma unroll
        for (int i = 0; i < PACKED; i++) {
            int j = column(c) + Unit::column_of_word(i);
            auto read = [&](int k) { return k < DEPTH && j < COLUMNS ? right(k, j) : (Number)0; };
            result.at[i] = Unit::word(read, depth(step) + Unit::depth_of_word(i));
        }
        return result;
    }

    // A thread reads back only what it stored, so this needs no barrier.
    template <class Right> INLINE void load(char* room, Right right) {
        stored = (Pack<Word>*)room + thread();
        // Packs are shifted in: registers have no run-time index, and unrolled, all these loads would spill.
#pragma unroll 2
        for (int step = 0; step < HELD; step++)
#pragma unroll
            for (int c = 0; c < EACH; c++) {
#pragma unroll
                for (int i = 1; i < HELD; i++) held[i - 1][c] = held[i][c];
                held[HELD ? HELD - 1 : 0][c] = pack(right, step, c);
            }
#pragma unroll 2
        for (int step = HELD; step < STEPS; step++)
#pragma unroll
            for (int c = 0; c < EACH; c++) stored[((step - HELD) * EACH + c) * THREADS] = pack(right, step, c);
    }

    template <class Left, class Out> INLINE void multiply(char* scratch, i64 first, i64 last, Left left, Out out) {
        Word* tile = (Word*)scratch;
        Number* partial = (Number*)(tile + Unit::ROWS * PITCH);
        for (i64 start = first; start < last; start += Unit::ROWS) {
            int count = least<i64>(last - start, Unit::ROWS);
            fill(tile, start, count, left);
            block_barrier();
            if (Unit::FEW_ROWS < Unit::ROWS && count <= Unit::FEW_ROWS) sum<Unit::FEW_ROWS>(tile, partial);
            else sum<Unit::ROWS>(tile, partial);
            block_barrier();
            for (int i = thread(); i < count * COLUMNS; i += THREADS) {
                int row = i / COLUMNS, j = i % COLUMNS;
                Number total = 0;
#pragma unroll 8
                for (int s = 0; s < SPLITS; s++) total += partial[(s * Unit::ROWS + row) * WIDTH + j];
                out(start + row, j, total);
            }
        }
    }

    // Rows past `count` keep whatever they held: their sums are not used.
    template <class Left> static INLINE void fill(Word* tile, i64 start, int count, Left left) {
        constexpr int ALL = (Unit::ROWS * WORDS + THREADS - 1) / THREADS, MOST = 64 / sizeof(Word) / Unit::PER_WORD;
        constexpr int AT_ONCE = ALL < MOST ? ALL : MOST;  // loads in flight together
#pragma unroll 1
        for (int base = thread(); base < count * WORDS; base += AT_ONCE * THREADS) {
            Word words[AT_ONCE];
#pragma unroll
            for (int n = 0; n < AT_ONCE; n++) {
                int i = base + n * THREADS, row = i / WORDS;
                auto read = [&](int k) { return k < DEPTH && row < count ? left(start + row, k) : (Number)0; };
                words[n] = Unit::word(read, i % WORDS);
            }
#pragma unroll
            for (int n = 0; n < AT_ONCE; n++) {
                int i = base + n * THREADS;
                if (i < count * WORDS) tile[i / WORDS * PITCH + i % WORDS] = words[n];
            }
        }
    }

    template <int COUNT> INLINE void sum(const Word* tile, Number* partial) const {
        Number sums[EACH][Unit::SUMS] = {};
#pragma unroll
        for (int step = 0; step < HELD; step++)
            Unit::template accumulate<COUNT, PITCH>(sums, held[step], tile + depth(step));
#pragma unroll 2
        for (int step = HELD; step < STEPS; step++) {
            Pack<Word> weights[EACH];
#pragma unroll
            for (int c = 0; c < EACH; c++) weights[c] = stored[((step - HELD) * EACH + c) * THREADS];
            Unit::template accumulate<COUNT, PITCH>(sums, weights, tile + depth(step));
        }
#pragma unroll
        for (int c = 0; c < EACH; c++)
#pragma unroll
            for (int i = 0; i < Unit::SUMS; i++) {
                int row = Unit::row_of_sum(i), j = column(c) + Unit::column_of_sum(i);
                if (row < COUNT) partial[(split() * Unit::ROWS + row) * WIDTH + j] = sums[c][i];
            }
    }
};
