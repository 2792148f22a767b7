// Grouped products on the tensor cores of sm_80 and later, one product a launch. An item is 256 weight rows
// by up to 128 slots. All eight warps copy and multiply, and the ring fits the 99 KB of the smallest parts.
#include "epilogue.cuh"

constexpr int kRows = 256, kColumns = 128, kStep = 32, kStages = 3, kWarps = 8;

// Weight rows, then input rows. The swizzle spreads any eight consecutive rows over all the banks.
struct Stage {
    uint4 chunks[kRows + kColumns][kStep / 8];

    INLINE uint32_t at(int row, int chunk) const { return shared_address(&chunks[row][chunk ^ (row / 2 % 4)]); }
};

struct Shared {
    Stage stages[kStages];
    Staging staging[kWarps];
    Item<kColumns> item;
};
static_assert(sizeof(Shared) <= 83 * 1024);

INLINE void compute_item(const Product& p, Shared& s) {
    const Item<kColumns>& item = s.item;
    const int warp = warp_id(), lane = lane_id(), columns = item.columns, cols = item.cols, steps = ceil_div(cols, kStep);

    // Each thread copies one chunk of every 64th row. Rows that the item lacks are left stale: they
    // reach only sums that are never written.
    constexpr int kPasses = (kRows + kColumns) / 64;
    const char* sources[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; i++) {
        const int row = 64 * i + threadIdx.x / 4;
        if (64 * i < kRows) {
            const Matrix& m = *item.matrix[64 * i / (kRows / 2)];
            const int channel = item.first_channel + (p.second ? row % (kRows / 2) : row);
            sources[i] = channel < item.rows ? m.data + channel * m.pitch : nullptr;
        } else {
            sources[i] = row - kRows < columns ? item.in[row - kRows] : nullptr;
        }
    }
    auto fetch = [&](int step) {
        const int chunk = threadIdx.x % 4, col = step * kStep + 8 * chunk;
#pragma unroll
        for (int i = 0; i < kPasses; i++)
            if (step < steps && sources[i])
                copy_async(s.stages[step % kStages].at(64 * i + threadIdx.x / 4, chunk), sources[i] + (col < cols ? 2u * col : 0), col < cols);
        commit_copies();
    };

    Sums<kColumns> sums = {};
    const int h = lane / 8 % 2, g = lane % 8;
    const int first_row = p.second ? 16 * warp + 8 * h + g : 32 * warp + 16 * h + g, second_row = first_row + (p.second ? kRows / 2 : 8);
    for (int step = 0; step < kStages - 1; step++) fetch(step);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        wait_copies<kStages - 2>();
        __syncthreads();  // this step has landed, and the one before it has been read
        fetch(step + kStages - 1);
        const Stage& stage = s.stages[step % kStages];
        uint4 a[2][2];
#pragma unroll
        for (int i = 0; i < 4; i++) a[i / 2][i % 2] = load_matrices(stage.at(i / 2 ? second_row : first_row, i % 2 * 2 + lane / 16));
#pragma unroll
        for (int base = 0; base < kColumns; base += 32) {
            if (base >= columns) break;
#pragma unroll
            for (int column = base; column < base + 32; column += 8) {
                const uint4 b = load_matrices(stage.at(kRows + column + g, lane / 8));
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    mma<kWeights>(&sums[i][column / 2], a[i][0], b.x, b.y);
                    mma<kWeights>(&sums[i][column / 2], a[i][1], b.z, b.w);
                }
            }
        }
    }
    write_item(p, item, sums, warp, s.staging[warp]);
}

KERNEL __launch_bounds__(32 * kWarps, 1) grouped_portable(const __grid_constant__ GroupedParams p) {
    extern __shared__ __align__(128) char memory[];
    Shared& s = *reinterpret_cast<Shared*>(memory);
    for_each_item(p, s.item, [&](const Product& product) { compute_item(product, s); });
}
