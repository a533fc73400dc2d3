// Everything that a kernel needs from the hardware. The rest of the text is plain C++, and includes nothing.

#define KERNEL(name, blocks_per_processor) \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_processor) name(const name##_arguments w)
#define INLINE __device__ __forceinline__

extern __shared__ __align__(16) char dynamic_shared_memory[];

INLINE char* shared_memory() { return dynamic_shared_memory; }
INLINE int thread() { return threadIdx.x; }
INLINE int block() { return blockIdx.x; }

// Every thread of the block, or of the warp, must reach these together.
INLINE void block_barrier() { __syncthreads(); }
INLINE bool block_barrier_all(bool vote) { return __syncthreads_and(vote); }
INLINE void warp_barrier() { __syncwarp(); }
INLINE u32 ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }
template <class T> INLINE T shuffle_xor(T x, int distance) { return __shfl_xor_sync(0xffffffffu, x, distance); }

INLINE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
INLINE int leading_zeros(u32 bits) { return __clz(bits); }
INLINE i32 bitcast(float x) { return __float_as_int(x); }
INLINE i64 bitcast(double x) { return __double_as_longlong(x); }
INLINE float bitcast(i32 x) { return __int_as_float(x); }
INLINE double bitcast(i64 x) { return __longlong_as_double(x); }

// Sets a word that holds 0. True for the one thread that did.
INLINE bool claim(i64* word, i64 value) { return atomicCAS((u64*)word, 0ull, (u64)value) == 0; }

// What was written before `arrive` is visible after an `arrivals` that counts it.
INLINE void arrive(u32* counter) { asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counter) : "memory"); }
INLINE u32 arrivals(u32* counter) {
    u32 count;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}
constexpr int MOST_SPINS = 1 << 24;  // each is a trip to the L2 cache, so this is some seconds

#if __CUDA_ARCH__ >= 800
INLINE u32 to_tf32(float x) {
    u32 word;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
    return word;
}
INLINE u32 to_bfloat16_pair(float low, float high) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

// c (16 x 8) += a (16 x 8 words) times b (8 words x 8), each spread over the warp.
#define MMA(shape, type)                                                                  \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "          \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
INLINE void mma_tf32(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA("m16n8k8", "tf32"); }
INLINE void mma_bfloat16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA("m16n8k16", "bf16"); }
#define HAS_TENSOR_CORES
#endif
