// Named wrappers of the PTX that only sm_90a has.
#pragma once
#include "ptx/portable.cuh"

// Clusters have two blocks here, and are called pairs.
INLINE int rank_in_cluster() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}
// The address of the same place in the shared memory of one of the cluster's blocks.
INLINE uint32_t address_in_block(const void* p, int rank) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(p)), "r"(rank));
    return address;
}
// A barrier of all the threads of a cluster.
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory"); }

struct Barrier {
    uint64_t state;

    INLINE void init(int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory"); }
    INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    // One arrival, once the whole warp is here.
    INLINE void arrive_as_warp() {
        __syncwarp();
        if (lane_id() == 0) arrive();
    }
    // The same, at this barrier in both blocks of a pair.
    INLINE void arrive_in_pair() {
        __syncwarp();
        if (lane_id() < 2) asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, lane_id() % 2)) : "memory");
    }
    INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // One arrival, once this thread's copy_async calls have landed.
    INLINE void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory"); }
    // Tells a whole warp whether the given phase is over.
    INLINE bool passed(uint32_t phase) {
        uint32_t over;
        asm volatile("{\n.reg .pred over;\nmbarrier.test_wait.parity.shared.b64 over, [%1], %2;\nselp.u32 %0, 1, 0, over;\n}"
                     : "=r"(over)
                     : "r"(shared_address(this)), "r"(phase & 1)
                     : "memory");
        return __all_sync(kAllLanes, over);
    }
    // Waits for the end of the given phase, counted from 0. Phase -1 is over from the start.
    INLINE void wait(uint32_t phase) {
        asm volatile("{\n.reg .pred over;\nagain:\nmbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n@!over bra again;\n}" ::"r"(shared_address(this)),
                     "r"(phase & 1)
                     : "memory");
    }
};

// Orders ordinary accesses to shared memory before those of the copy engine and the tensor cores.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier of so many warps.
template <int kName, int kWarps> INLINE void sync_warps() { asm volatile("barrier.sync %0, %1;" ::"n"(kName), "n"(32 * kWarps) : "memory"); }

// wait_for_previous_kernel, for a kernel that lets the next one in later.
INLINE void wait_alone_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// A tensor map in global memory may have been rewritten by the host since this multiprocessor last read that address.
INLINE void acquire_tensor_map(const void* map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;\n prefetch.tensormap [%0];" ::"l"(map) : "memory");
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

// The same, to that place and that barrier in both blocks of a pair.
INLINE void copy_box_to_pair(void* dst, const void* map, int col, int row, Barrier& landed, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(
                     shared_address(dst)),
                 "l"(map), "r"(col), "r"(row), "r"(shared_address(&landed)), "h"(uint16_t(3)), "l"(policy)
                 : "memory");
}

// Writes a word in the shared memory of one of the cluster's blocks, and arrives at that block's barrier with it.
INLINE void send_word(int rank, int* word, int value, Barrier& landed) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%2], 4;\n st.async.shared::cluster.mbarrier::complete_tx::bytes.s32 [%0], %1, [%2];" ::"r"(
                     address_in_block(word, rank)),
                 "r"(value), "r"(address_in_block(&landed, rank))
                 : "memory");
}

INLINE void copy_stretch(void* dst, const void* src, int bytes, Barrier& landed, uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(dst)),
                 "l"(src), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
                 : "memory");
}

INLINE uint32_t pack_e4m3(float low, float high) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

// Counters that carry data between blocks.
INLINE void increment_release(void* counter) { asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory"); }
INLINE int load_acquire(const void* counter) {
    int value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

// For words that need no ordering with other data, because a reader can tell from the word itself that it has arrived.
INLINE void store_relaxed(uint32_t* word, uint32_t value) { asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory"); }
INLINE uint4 load_relaxed(const uint32_t* words) {
    uint4 v;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(words) : "memory");
    return v;
}

template <int kRegisters> INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters)); }
template <int kRegisters> INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters)); }
