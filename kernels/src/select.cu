// Routing as a kernel of its own.
#include "select.cuh"

KERNEL __launch_bounds__(256) select_experts(const __grid_constant__ SelectParams p) {
    const int token = blockIdx.x * (blockDim.x / 32) + warp_id();
    uint32_t *own = shared_as<uint32_t>() + warp_id() * p.words_per_warp, *slots = own + 128, *candidates = slots + 2 * p.top_k;
    const Tables tables = {reinterpret_cast<int*>(slots),        reinterpret_cast<float*>(slots + p.top_k), reinterpret_cast<uint4*>(own),
                           reinterpret_cast<float*>(candidates), candidates + p.widest,                     candidates + 2 * p.widest};
    const RouterConstants constants(p);
    wait_for_previous_kernel();
    if (token < p.slots.tokens) select_token<true>(p, constants, token, tables, true, [](int, int) {});
}
