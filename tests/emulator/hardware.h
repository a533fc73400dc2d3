// hardware.cuh for the host. Each thread is a fiber of runtime.cpp.

#define KERNEL(name, blocks_per_processor)                                            \
    static void name##_body(const name##_arguments& w);                               \
    extern "C" void name(const void* w) { name##_body(*(const name##_arguments*)w); } \
    extern "C" const int name##_bytes = sizeof(name##_arguments);                     \
    static void name##_body(const name##_arguments& w)
#define INLINE inline

extern "C" {
extern int emulated_thread, emulated_block;
extern char* emulated_shared_memory;
bool block_barrier_all(bool vote);
// Meets the other threads of the warp, and gives what each has brought: 32 bytes for each lane.
const char* warp_exchange(const void* mine, int size);
void emulated_pause();
void emulated_mma(float* c, const u32* a, u32 b0, u32 b1, bool bfloat16);

#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(asinh)
UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(sqrt) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
UNARY(cbrt) UNARY(erfc) UNARY(lgamma) UNARY(tgamma) UNARY(j0) UNARY(j1) UNARY(y0) UNARY(y1) UNARY(logb)
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(tanh)
BINARY(atan2) BINARY(pow) BINARY(fmod) BINARY(copysign) BINARY(hypot) BINARY(nextafter) BINARY(fdim)
float fmaf(float, float, float);
double fma(double, double, double);
}

#define shared_memory() emulated_shared_memory
#define thread() (+emulated_thread)
#define block() (+emulated_block)

inline void block_barrier() { block_barrier_all(true); }
inline void warp_barrier() { warp_exchange(0, 0); }
inline u32 ballot(bool vote) {
    const char* votes = warp_exchange(&vote, 1);
    u32 bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= (u32)votes[32 * lane] << lane;
    return bits;
}
template <class T> inline T shuffle_xor(T x, int distance) {
    return *(const T*)(warp_exchange(&x, sizeof x) + 32 * (thread() % 32 ^ distance));
}

inline int lowest_bit(u32 bits) { return __builtin_ffs(bits) - 1; }
inline int leading_zeros(u32 bits) { return bits ? __builtin_clz(bits) : 32; }
inline i32 bitcast(float x) { return __builtin_bit_cast(i32, x); }
inline i64 bitcast(double x) { return __builtin_bit_cast(i64, x); }
inline float bitcast(i32 x) { return __builtin_bit_cast(float, x); }
inline double bitcast(i64 x) { return __builtin_bit_cast(double, x); }

inline bool claim(i64* word, i64 value) { return *word == 0 && (*word = value); }
inline void arrive(u32* counter) { ++*counter; }
inline u32 arrivals(u32* counter) {
    u32 count = *counter;
    emulated_pause();
    return count;
}
constexpr int MOST_SPINS = 100;

#define HAS_TENSOR_CORES
inline u32 to_tf32(float x) { return x != x ? 0x7fffe000 : (bitcast(x) + 0x1000u) & ~0x1fffu; }
inline u32 to_bfloat16(float x) { return x != x ? 0x7fff : (bitcast(x) + 0x7fffu + (bitcast(x) >> 16 & 1)) >> 16; }
inline u32 to_bfloat16_pair(float low, float high) { return to_bfloat16(low) | to_bfloat16(high) << 16; }
inline void mma_tf32(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { emulated_mma(c, a, b0, b1, false); }
inline void mma_bfloat16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { emulated_mma(c, a, b0, b1, true); }
