// The kernels for FP8 activations and MXFP4 weights. Each block's power of two goes into the E4M3 values of its codes,
// so the sums need no scaling. The values are exact in blocks down to 2^-14 of the matrix's largest.
#include "formats/types/mxfp4_nibbles.cuh"
#include "products/fp8_operands.cuh"

struct Weights {
    using U = Unit<Format>;
    static constexpr bool kScaledRows = false;
    // The largest block's header is 253. Its largest magnitude, 6, becomes 384.
    static constexpr int kLargestHeader = 253;
    static constexpr float kSumFactor = 0x1p-6f;

    uint2 magnitudes[256];  // for each header, the eight magnitudes in E4M3

    // All threads call this, and a barrier must follow.
    INLINE void init() {
        if (threadIdx.x >= 256) return;
        const float one = ldexpf(1 / kSumFactor, int(threadIdx.x) - kLargestHeader);
        auto four = [&](float a, float b, float c, float d) { return pack_e4m3(a * one, b * one, c * one, d * one); };
        magnitudes[threadIdx.x] = {four(0, 0.5f, 1, 1.5f), four(2, 3, 4, 6)};
    }

    INLINE Operands operands(const char* step) const {
        Operands a;
#pragma unroll
        for (int unit = 0; unit < 2; unit++) {
            const char* from = step + unit * U::kBytes;
            uint32_t words[4];
            U::load_plane<4>(words, from);
#pragma unroll
            for (int block = 0; block < 2; block++) {
                uint32_t values[4];
#pragma unroll
                for (int h = 0; h < 2; h++) {
                    const uint32_t header = U::header(from, row_of_pair(lane_id(), h), 0).u16(0);
                    // One instruction picks the block's byte and makes it an offset.
                    const uint2 table = *reinterpret_cast<const uint2*>(reinterpret_cast<const char*>(magnitudes) + __dp4a(header, 8u << 8 * block, 0u));
#pragma unroll
                    for (int i = 0; i < 2; i++) {
                        const uint32_t word = words[2 * block + i];
                        values[2 * i + h] = masked_or(word << 4 * h, 0x80808080, look_up_bytes(table, (word & 0x77777777) >> 16 * h));
                    }
                }
                a.of[2 * unit + block] = {values[0], values[1], values[2], values[3]};
            }
        }
        return a;
    }
};

#include "products/grouped_fp8.cuh"
