// Named wrappers of the PTX that only the kernels for FP8 activations use.
#pragma once
#include "ptx/hopper.cuh"

// Describes rows without swizzling: each 8 rows take 1024 bytes, as eight pieces of 8 rows by 16 bytes.
// Adding n moves it by 16n bytes.
INLINE uint64_t unswizzled_operand_at(uint32_t address) { return uint64_t(1024 >> 4) << 32 | 128 >> 4 << 16 | (address & 0x3ffff) >> 4; }

// Orders ordinary accesses to global memory before those of the copy engine.
INLINE void fence_global_async_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Transposes an 8×8 matrix of 16-bit values, of which lane 4g + q holds columns 2q and 2q + 1 of row g.
INLINE uint32_t transpose_pairs(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Picks four of a table's eight bytes by the four low nibbles of `which`. Unlike __byte_perm, it does not mask them.
INLINE uint32_t look_up_bytes(uint2 table, uint32_t which) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(which) : "r"(table.x), "r"(table.y));
    return which;
}

// A barrier at which one warpgroup waits until another has arrived.
INLINE void wait_for_warpgroup(int name) { asm volatile("barrier.sync %0, 256;" ::"r"(name) : "memory"); }
INLINE void arrive_as_warpgroup(int name) { asm volatile("barrier.arrive %0, 256;" ::"r"(name) : "memory"); }

// Makes a barrier's phase wait for so many more bytes of bulk copies, without arriving.
INLINE void expect_bytes(Barrier& barrier, int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

INLINE uint32_t pack_e4m3(float a, float b, float c, float d) {
    uint32_t four;
    asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\ncvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
        : "=r"(four)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return four;
}

// Good to 2^-11.
INLINE float approximate_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// A store to global memory that takes no branch.
INLINE void store_if(bool wanted, void* to, uint4 v) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %0, 0;\n@wanted st.global.v4.u32 [%1], {%2,%3,%4,%5};\n}" ::"r"(uint32_t(wanted)), "l"(to), "r"(v.x), "r"(v.y),
                 "r"(v.z), "r"(v.w)
                 : "memory");
}
