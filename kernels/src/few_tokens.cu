// Products for a few tokens, where reading the weights is all that counts. There is no work list: every block
// groups the slots by expert for itself. Weights go straight from memory into the registers that mma reads,
// 16 rows to a warp, with up to 8 slots of one expert as the columns.
#include "values.cuh"

constexpr int kMaxSlots = 128, kGroupSlots = 8;
constexpr int kRound = 128;  // columns that a warp has in flight

struct Group {
    const char* data[2];  // the second is the first again unless the product is gated
    const float* bias[2];
    int64_t pitch[2];
    int rows, cols, size;
    uint8_t slots[kGroupSlots];
};

struct Groups {
    Group list[kMaxSlots];
    int work[kMaxSlots];
    int leaders[kMaxSlots / 32];  // a bit for each slot that opens a group
    uint8_t group_of[kMaxSlots];

    // Returns the number of groups.
    INLINE int build(const Slots& slots, const Product& p) {
        const int slot = threadIdx.x, count = slots.count();
        const int expert = slot < count ? slots.work[slot] : kSkip;
        if (slot < kMaxSlots) work[slot] = expert;
        Group group;
        if (expert >= 0) {
            const Matrix &a = p.first[expert], &b = p.second ? p.second[expert] : a;
            group = {{a.data, b.data}, {a.bias, b.bias}, {a.pitch, b.pitch}, a.rows, a.cols};
        }
        __syncthreads();

        int rank = 0, total = 0, leader = 0;
        if (expert >= 0)
            for (int other = 0; other < count; other++)
                if (work[other] == expert) {
                    if (other <= slot) rank = total, leader = total % kGroupSlots ? leader : other;
                    total++;
                }
        const unsigned bits = __ballot_sync(kAllLanes, expert >= 0 && leader == slot);
        if (slot < kMaxSlots && lane_id() == 0) leaders[slot / 32] = bits;
        __syncthreads();

        int index = 0, groups = 0;
#pragma unroll
        for (int i = 0; i < kMaxSlots / 32; i++) {
            groups += __popc(leaders[i]);
            if (i <= leader / 32) index += __popc(i < leader / 32 ? leaders[i] : leaders[i] & ((1u << leader % 32) - 1));
        }
        if (expert >= 0) {
            Group& g = list[index];
            group_of[slot] = index, g.slots[rank % kGroupSlots] = slot;
            if (leader == slot) {
#pragma unroll
                for (int i = 0; i < 2; i++) g.data[i] = group.data[i], g.bias[i] = group.bias[i], g.pitch[i] = group.pitch[i];
                g.rows = group.rows, g.cols = group.cols, g.size = min(total - rank, kGroupSlots);
            }
        }
        __syncthreads();
        return groups;
    }
};

// One lane's two weight rows and its input row. Rows past the matrix's end repeat its last, to no effect.
struct Rows {
    const char *upper, *lower, *input;  // no input: null
    int cols;

    INLINE Rows(const Group& group, int first_upper, int first_lower, const char* const* inputs) : cols(group.cols) {
        const int g = lane_id() / 4;
        upper = group.data[0] + min(first_upper + g, group.rows - 1) * group.pitch[0];
        lower = group.data[1] + min(first_lower + g, group.rows - 1) * group.pitch[1];
        input = g < group.size ? inputs[group.slots[g]] : nullptr;
    }

    // Adds the products of every parts-th round, from round `part`.
    INLINE void multiply(float (&sums)[4], int part, int parts) const {
        for (int base = part * kRound; base < cols; base += parts * kRound) {
            uint4 a[kRound / 32][2], b[kRound / 32];
#pragma unroll
            for (int i = 0; i < kRound / 32; i++) {
                const int col = base + 32 * i + 8 * (lane_id() % 4);
                a[i][0] = load_once(upper + 2u * col, col < cols), a[i][1] = load_once(lower + 2u * col, col < cols);
            }
#pragma unroll
            for (int i = 0; i < kRound / 32; i++) {
                const int col = base + 32 * i + 8 * (lane_id() % 4);
                b[i] = load_cached(input + 2u * col, col < cols && input);
            }
            __syncwarp();  // keeps the compiler from waiting for the first load before it issues the last
#pragma unroll
            for (int i = 0; i < kRound / 32; i++) mma_rows<kWeights>(sums, a[i][0], a[i][1], b[i]);
        }
    }
};

// One product. A block takes 16 weight rows at a time, and its warps share out the columns.
constexpr int kProductWarps = 4;
KERNEL __launch_bounds__(32 * kProductWarps, 6) few_product(const __grid_constant__ FewParams p) {
    __shared__ Groups groups;
    __shared__ const char* inputs[kMaxSlots];
    __shared__ char* outputs[kMaxSlots];
    __shared__ float scales[kMaxSlots], partial[2][kProductWarps][kGroupSlots][16];
    const Product& product = p.product;
    const int warp = warp_id(), lane = lane_id(), channels = product.second ? 8 : 16;
    wait_for_previous_kernel();
    if (threadIdx.x < p.slots.count()) {
        const SlotRows rows = rows_of(product, p.slots, threadIdx.x);
        inputs[threadIdx.x] = rows.in, outputs[threadIdx.x] = rows.out, scales[threadIdx.x] = rows.scale;
    }
    const int count = groups.build(p.slots, product);
    auto items_of = [&](int group) { return (groups.list[group].rows - 1 >> (product.second ? 3 : 4)) + 1; };

    // Use just enough blocks for each to have the same number of items, so that they end together.
    int items = 0;
    for (int group = lane; group < count; group += 32) items += items_of(group);
    items = __reduce_add_sync(kAllLanes, items);
    const int blocks = items ? ceil_div(items, ceil_div(items, gridDim.x)) : 0;
    if (blockIdx.x >= blocks) return;

    for (int item = blockIdx.x, index = 0, group_start = 0, turn = 0; item < items; item += blocks, turn ^= 1) {
        while (item - group_start >= items_of(index)) group_start += items_of(index++);
        const Group& group = groups.list[index];
        const int first = (item - group_start) * channels;
        float sums[4] = {};
        Rows(group, first, first + channels - 8, inputs).multiply(sums, warp, kProductWarps);
#pragma unroll
        for (int i = 0; i < 4; i++) partial[turn][warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i];
        __syncthreads();

        const int column = threadIdx.x / 16, row = threadIdx.x % 16, channel = first + row;
        if (column >= group.size || row >= channels) continue;
        const int slot = group.slots[column];
        auto total = [&](int matrix) {
            float sum = 0;
#pragma unroll
            for (int w = 0; w < kProductWarps; w++) sum += partial[turn][w][column][row + 8 * matrix];
            return fmaf(sum, scales[slot], bias_at(group.bias[matrix], channel, group.rows));
        };
        if (product.second) store(outputs[slot], kBF16, channel, channel < group.rows ? activate(product.activation, total(0), total(1)) : 0);
        else if (channel < group.rows) store(outputs[slot], product.out.type, channel, total(0));
    }
}

// The last product of a layer, and the sum over its slots. A block owns 16 channels of the output, and
// its warps share out the groups and the parts of their columns. Each slot's result is kept apart until the
// end, so that no token's bits depend on where the others went.
constexpr int kSumWarps = 16, kMaxParts = 512;
KERNEL __launch_bounds__(32 * kSumWarps, 2) few_sum(const __grid_constant__ FewSumParams p) {
    __shared__ Groups groups;
    __shared__ const char* inputs[kMaxSlots];
    __shared__ float partial[kMaxParts][16];
    const Product& product = p.product;
    const int warp = warp_id(), lane = lane_id(), first = 16 * blockIdx.x;

    // The slots were settled two kernels ago, so weights can be on their way while the previous one drains.
    if (int slot = threadIdx.x; slot < p.slots.count()) inputs[slot] = product.in.row(slot / p.slots.per_token, slot % p.slots.per_token);
    const int units = groups.build(p.slots, product) * p.parts;
    for (int unit = warp, left = p.prefetch; unit < units && left; unit += kSumWarps) {
        const Rows rows(groups.list[unit / p.parts], first, first + 8, inputs);
        for (int base = unit % p.parts * kRound; base < rows.cols && left; base += p.parts * kRound, left--)
            if (int col = base + lane % 2 * 64; col < rows.cols) prefetch_l2((lane & 2 ? rows.lower : rows.upper) + 2u * col);
    }
    wait_for_previous_kernel();

    for (int unit = warp; unit < units; unit += kSumWarps) {
        const Group& group = groups.list[unit / p.parts];
        float sums[4] = {};
        Rows(group, first, first + 8, inputs).multiply(sums, unit % p.parts, p.parts);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (int column = lane % 4 * 2 + i % 2; column < group.size)
                partial[group.slots[column] * p.parts + unit % p.parts][lane / 4 + i / 2 * 8] = sums[i];
    }
    __syncthreads();

    // Finish each slot's row in parallel, in the place of its first part; then add them in order.
    const CombineParams& sum = p.sum;
    const int row = threadIdx.x % 16, channel = first + row;
    __shared__ float weights[kMaxSlots];
    for (int slot = threadIdx.x / 16; slot < p.slots.count() && channel < sum.width; slot += blockDim.x / 16) {
        const int work = groups.work[slot], token = slot / p.slots.per_token;
        float value = 0;
        if (row == 0) weights[slot] = sum.weights.at<float>(token, slot % p.slots.per_token);
        if (work == kIdentity) value = load(sum.identity.row(token), sum.identity.type, channel);
        if (work >= 0) {
            for (int part = 0; part < p.parts; part++) value += partial[slot * p.parts + part][row];
            value = fmaf(value, product.row_scale ? product.row_scale[slot] : 1, bias_at(groups.list[groups.group_of[slot]].bias[0], channel, sum.width));
        }
        partial[slot * p.parts][row] = value;
    }
    __syncthreads();
    for (int token = threadIdx.x / 16; token < sum.tokens && channel < sum.width; token += blockDim.x / 16) {
        float total = 0;
        for (int slot = token * sum.slots; slot < (token + 1) * sum.slots; slot++)
            if (groups.work[slot] != kSkip) total = fmaf(weights[slot], partial[slot * p.parts][row], total);
        if (sum.accumulate) total += load(sum.out.row(token), sum.out.type, channel);
        store(sum.out.row(token), sum.out.type, channel, total);
    }
}
