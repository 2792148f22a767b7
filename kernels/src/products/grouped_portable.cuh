// Grouped products on the tensor cores of sm_80 and later, one product a launch. An item is 256 weight rows
// by up to 128 slots. All eight warps copy and multiply, and the ring fits the 99 KB of shared memory of the smallest GPUs.
// Packed weights do not go through the ring: each warp decodes its two tiles straight from memory.
#pragma once
#include "epilogue/update.cuh"
#include "formats/packed.cuh"

constexpr int kRows = kPortableTileRows, kColumns = kPortableTileSlots, kHalfStep = kStepCols / 2, kStages = 3, kWarps = kPortableThreads / 32;
static_assert(kWarps == 8 && kRows == 32 * kWarps && kColumns % 64 == 0);
constexpr int kRingRows = Format::kPacked ? 0 : kRows;

// Weight rows, then input rows. The swizzle spreads any eight consecutive rows over all the banks.
struct Stage {
    uint4 chunks[kRingRows + kColumns][kHalfStep / 8];

    INLINE uint32_t at(int row, int chunk) const { return shared_address(&chunks[row][chunk ^ (row / 2 % 4)]); }
};

struct Shared {
    Stage stages[kStages];
    Staging staging[kWarps];
    Item<kColumns> item;
    Codebook<Format> codebook;
};
static_assert(sizeof(Shared) <= kPortableBytes);

template <class F> INLINE void compute_item(const Product& p, Shared& s) {
    const Item<kColumns>& item = s.item;
    const int warp = warp_id(), lane = lane_id(), columns = item.columns, cols = item.cols, halves = 2 * ceil_div(cols, kStepCols);

    // Each thread copies one chunk of every 64th row. Rows that the item lacks are left stale: they
    // reach only sums that are never written.
    constexpr int kPasses = (kRingRows + kColumns) / 64;
    const char* sources[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; i++) {
        const int row = 64 * i + threadIdx.x / 4;
        if (64 * i < kRingRows) {
            const Matrix& m = *item.matrix[64 * i / (kRows / 2)];
            const int channel = item.first_channel + (p.second ? row % (kRows / 2) : row);
            sources[i] = channel < item.rows ? m.data + channel * m.pitch : nullptr;
        } else {
            sources[i] = row - kRingRows < columns ? item.in[row - kRingRows] : nullptr;
        }
    }
    auto fetch = [&](int half) {
        const int chunk = threadIdx.x % 4, col = half * kHalfStep + 8 * chunk;
#pragma unroll
        for (int i = 0; i < kPasses; i++)
            if (half < halves && sources[i])
                copy_async(s.stages[half % kStages].at(64 * i + threadIdx.x / 4, chunk), sources[i] + (col < cols ? 2u * col : 0), col < cols);
        commit_copies();
    };

    Sums<kColumns> sums = {};
    const int h = lane / 8 % 2, g = lane % 8;
    const int first_row = p.second ? 16 * warp + 8 * h + g : 32 * warp + 16 * h + g, second_row = first_row + (p.second ? kRows / 2 : 8);
    const char* tiles[2];
#pragma unroll
    for (int i = 0; i < 2 && F::kPacked; i++) {
        const int channel = item.first_channel + (p.second ? 16 * warp : 32 * warp + 16 * i);
        tiles[i] = item.data[i] + min(channel, item.rows - 1) / 16 * item.pitch;
    }

    for (int half = 0; half < kStages - 1; half++) fetch(half);
#pragma unroll 1
    for (int step = 0; step < halves / 2; step++) {
        Fragments a[2];
        if constexpr (F::kPacked) {
            using U = Unit<F>;
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int next = (step + 4) / U::kSteps;
                if (step % U::kSteps == 0 && next * U::kColumns < cols) prefetch_stretch(tiles[i] + int64_t(next) * U::kBytes, U::kBytes);
                a[i] = U::decode(tiles[i], step, s.codebook.bytes());
            }
        }
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
            const int half = 2 * step + k / 2;
            wait_copies<kStages - 2>();
            __syncthreads();  // this half has landed, and the one before it has been read
            fetch(half + kStages - 1);
            const Stage& stage = s.stages[half % kStages];
#pragma unroll
            for (int i = 0; i < 4 && !F::kPacked; i++)
                a[i / 2].operands[k + i % 2] = load_matrices(stage.at(i / 2 ? second_row : first_row, i % 2 * 2 + lane / 16));
#pragma unroll
            for (int base = 0; base < kColumns; base += 32) {
                if (base >= columns) break;
#pragma unroll
                for (int column = base; column < base + 32; column += 8) {
                    const uint4 b = load_matrices(stage.at(kRingRows + column + g, lane / 8));
#pragma unroll
                    for (int i = 0; i < 2; i++) {
                        mma<F::kOperand>(&sums[i][column / 2], a[i].operands[k], b.x, b.y);
                        mma<F::kOperand>(&sums[i][column / 2], a[i].operands[k + 1], b.z, b.w);
                    }
                }
            }
        }
    }
    add_update(p, item, sums, warp);
    write_item(p, item, sums, warp, s.staging[warp]);
}

KERNEL __launch_bounds__(kPortableThreads, 1) grouped(const __grid_constant__ GroupedParams p) {
    Shared& s = *shared_as<Shared>();
    s.codebook.load(p.products[p.begin].codebook);
    for_each_item(p, s.item, [&](const Product& product) { compute_item<Format>(product, s); });
}
