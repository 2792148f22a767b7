// Named wrappers of the PTX that only sm_90a has.
#pragma once
#include "ptx.cuh"

struct Barrier {
    uint64_t state;

    INLINE void init(int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory"); }
    INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    // One arrival, once the whole warp is here.
    INLINE void arrive_as_warp() {
        __syncwarp();
        if (lane_id() == 0) arrive();
    }
    INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // One arrival, once this thread's copy_async calls have landed.
    INLINE void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory"); }
    // Waits for the end of the given phase, counted from 0. Phase -1 is over from the start.
    INLINE void wait(uint32_t phase) {
        asm volatile("{\n.reg .pred over;\nagain:\nmbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n@!over bra again;\n}" ::"r"(shared_address(this)),
                     "r"(phase & 1)
                     : "memory");
    }
};

// Orders ordinary accesses to shared memory before those of the copy engine and the tensor cores.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A tensor map in global memory may have been rewritten since this multiprocessor last read that address.
INLINE void acquire_tensor_map(const void* map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

INLINE uint64_t evict_normal_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

INLINE void copy_box(void* dst, const void* map, int col, int row, Barrier& landed, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
                     shared_address(dst)),
                 "l"(map), "r"(col), "r"(row), "r"(shared_address(&landed)), "l"(policy)
                 : "memory");
}

// Counters that carry data between blocks.
INLINE void increment_release(int* counter) { asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory"); }
INLINE int load_acquire(const int* counter) {
    int value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

template <int kRegisters> INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters)); }
template <int kRegisters> INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters)); }

// Describes rows of 128 swizzled bytes, in groups of 8 that start group_bytes apart. Adding n moves it by 16n bytes.
INLINE uint64_t operand_at(uint32_t address, uint32_t group_bytes) {
    return uint64_t(1) << 62 | uint64_t(group_bytes >> 4) << 32 | 1 << 16 | (address & 0x3ffff) >> 4;
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"); }
// Keeps the compiler from moving a use of an accumulator across a wait.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// d = a·bᵀ, or d += a·bᵀ, for a 64×16 a and a kColumns×16 b in shared memory. Each warp of the
// warpgroup gets 16 rows, laid out as mma gives them, 8 columns after the other.
template <Type kType, int kColumns> INLINE void wgmma(float* d, uint64_t a, uint64_t b, int accumulate);

// The instruction lists every register, so each width extends the lists of the one before it.
#define WG_EIGHT(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3]), "+f"(d[n + 4]), "+f"(d[n + 5]), "+f"(d[n + 6]), "+f"(d[n + 7])
#define WG_SUMS_16 WG_EIGHT(0)
#define WG_SUMS_32 WG_SUMS_16, WG_EIGHT(8)
#define WG_SUMS_48 WG_SUMS_32, WG_EIGHT(16)
#define WG_SUMS_64 WG_SUMS_48, WG_EIGHT(24)
#define WG_SUMS_80 WG_SUMS_64, WG_EIGHT(32)
#define WG_SUMS_96 WG_SUMS_80, WG_EIGHT(40)
#define WG_SUMS_112 WG_SUMS_96, WG_EIGHT(48)
#define WG_SUMS_128 WG_SUMS_112, WG_EIGHT(56)
#define WG_SUMS_144 WG_SUMS_128, WG_EIGHT(64)
#define WG_SUMS_160 WG_SUMS_144, WG_EIGHT(72)
#define WG_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WG_NAMES_32 WG_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WG_NAMES_48 WG_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WG_NAMES_64 WG_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WG_NAMES_80 WG_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WG_NAMES_96 WG_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WG_NAMES_112 WG_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WG_NAMES_128 WG_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define WG_NAMES_144 WG_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WG_NAMES_160 WG_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WG_TYPE(kType, type, n, a_name, b_name, accumulate_name)                                                      \
    template <> INLINE void wgmma<kType, n>(float* d, uint64_t a, uint64_t b, int accumulate) {                       \
        asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #accumulate_name ", 0;\n"                               \
                     "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" WG_NAMES_##n "}, %" #a_name \
                     ", %" #b_name ", add, 1, 1, 0, 0;\n}"                                                            \
                     : WG_SUMS_##n                                                                                    \
                     : "l"(a), "l"(b), "r"(accumulate));                                                              \
    }
#define WG_WIDTH(...) WG_TYPE(kBF16, "bf16", __VA_ARGS__) WG_TYPE(kF16, "f16", __VA_ARGS__)
WG_WIDTH(16, 8, 9, 10)
WG_WIDTH(32, 16, 17, 18)
WG_WIDTH(48, 24, 25, 26)
WG_WIDTH(64, 32, 33, 34)
WG_WIDTH(80, 40, 41, 42)
WG_WIDTH(96, 48, 49, 50)
WG_WIDTH(112, 56, 57, 58)
WG_WIDTH(128, 64, 65, 66)
WG_WIDTH(144, 72, 73, 74)
WG_WIDTH(160, 80, 81, 82)
