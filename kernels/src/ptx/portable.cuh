// Named wrappers of the PTX that sm_80 and later share.
#pragma once
#include "abi/abi.cuh"

constexpr unsigned kAllLanes = 0xffffffff;

INLINE int lane_id() { return threadIdx.x % 32; }
// Tells the compiler that all lanes have the same value.
template <class T> INLINE T uniform(T value) { return __shfl_sync(kAllLanes, value, 0); }
INLINE int warp_id() { return uniform(threadIdx.x / 32); }
__host__ __device__ constexpr int ceil_div(int a, int b) { return a / b + (a % b != 0); }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// On Hopper a kernel may start before the one in front of it ends. Every thread calls this before it
// writes anything, reads what that kernel writes, or exits. The kernel behind is let in only afterwards,
// so whatever lies two or more kernels back is complete from a kernel's first instruction.
// Pointers to data of earlier kernels must not be __restrict__, or their loads could move above the wait.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start without waiting for the previous one. The promise above then does not hold for the next
// kernel, which may read only constants before its own wait.
INLINE void let_next_kernel_in() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The block's dynamic shared memory. It starts on 1024 bytes in a kernel that has no static shared memory.
extern __shared__ __align__(1024) char dynamic_shared[];
template <class T> INLINE T* shared_as() { return reinterpret_cast<T*>(dynamic_shared); }

// A barrier of so many threads, in whole warps. Its name is from 1 to 15.
INLINE void sync_threads(int name, int threads) { asm volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

INLINE uint32_t shared_address(const void* p) { return static_cast<uint32_t>(__cvta_generic_to_shared(p)); }

INLINE void prefetch_l2(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

INLINE void prefetch_l1(const void* p) { asm volatile("prefetch.global.L1 [%0];" ::"l"(p)); }

INLINE int clamp(int x, int lo, int hi) { return min(max(x, lo), hi); }

// A warp brings a stretch into L2. Its start and length are multiples of 16.
INLINE void prefetch_stretch(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#else
    for (int i = 64 * lane_id(); i < bytes; i += 64 * 32) prefetch_l2(static_cast<const char*>(start) + i);
#endif
}

// Loads 16 bytes through the caches, or gives zeros without touching memory.
INLINE uint4 load_cached(const void* p, bool wanted) {
    uint4 v = {0, 0, 0, 0};
    if (wanted) asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
    return v;
}

// Stores 16 bytes in global memory. The compiler could not tell that of a pointer that it read from shared memory.
INLINE void store_global(void* p, uint4 v) { asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(p), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory"); }

INLINE uint64_t evict_first_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// load_cached for bytes that should not push others out of the caches.
INLINE uint4 load_last_time(const void* p, bool wanted) {
    uint4 v = {0, 0, 0, 0};
    if (wanted)
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p), "l"(evict_first_policy()));
    return v;
}

// Leaves 128 aligned bytes undefined, which spares L2 writing them back.
INLINE void discard_line(const void* p) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(p) : "memory"); }

// Starts copying 16 bytes to shared memory, or writing 16 zeros without reading.
INLINE void copy_async(uint32_t dst, const void* src, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(dst), "l"(src), "r"(wanted ? 16 : 0) : "memory");
}
// With a cache policy, ptxas 12.9 emits an illegal instruction if it finds a uniform term in dst. The build looks for that.
INLINE void copy_async(uint32_t dst, const void* src, bool wanted, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(dst), "l"(src), "r"(wanted ? 16 : 0), "l"(policy) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending> INLINE void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory"); }

// Loads four 8×8 matrices; lane i gives the address of row i mod 8 of matrix i / 8.
INLINE uint4 load_matrices(uint32_t address) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
    return v;
}

// Stores the transposes of four 8×8 matrices, addressed as in load_matrices.
INLINE void store_transposed(uint32_t address, const uint32_t (&m)[4]) {
#if __CUDA_ARCH__ >= 900
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(m[0]), "r"(m[1]),
                 "r"(m[2]), "r"(m[3])
                 : "memory");
#else
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t pair, row = __shfl_sync(kAllLanes, address, 8 * i + lane_id() / 4);
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(m[i]));
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(row + lane_id() % 4 * 4), "r"(pair) : "memory");
    }
#endif
}

// d += a·b for a 16×16 a and a 16×8 b. Lane 4g + q holds d's rows g (d[0], d[1]) and g + 8 (d[2], d[3]),
// in columns 2q and 2q + 1.
template <Type kType> INLINE void mma(float* d, uint4 a, uint32_t b0, uint32_t b1) {
#define MMA(type)                                                                                                   \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                             \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                       \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                   \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (kType == kBF16) MMA("bf16");
    else MMA("f16");
#undef MMA
}

// A copy whose source the compiler cannot see.
INLINE float opaque_copy(float from) {
    float to;
    asm volatile("mov.f32 %0, %1;" : "=f"(to) : "f"(from));
    return to;
}

// Unlike fminf and fmaxf, these keep a NaN.
INLINE float min_nan(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
INLINE float max_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float approximate_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE float approximate_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float warp_sum(float x) {
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
    return x;
}
INLINE float warp_max(float x) {
    for (int step = 16; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
    return x;
}
