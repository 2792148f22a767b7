// The layout of packed weights, and their decoding.
//
// A matrix is cut into tiles of 16 rows, and a tile into units: one block's columns, or 64 if that is more.
// A unit holds the codes of each step of 64 columns, lane by lane in the order that tensor cores want them,
// and then the headers of its rows. It is as large as the blocks that it came from.
#pragma once
#include "formats/scaling.cuh"

static_assert(kPackedTileRows == 16 && kStepCols == 64, "the shape of Fragments");

// A lane's share of a tile's step, as four operands of 16 columns. Pair p is register p mod 4 of operand p / 4.
struct Fragments {
    uint4 operands[4];
};
INLINE int row_of_pair(int lane, int p) { return lane / 4 + p % 2 * 8; }
INLINE int column_of_pair(int lane, int p) { return p / 2 * 8 + lane % 4 * 2; }

// In a format with a codebook, lane 4g + q looks up the row of its pair q, in this run of a block.
INLINE int run_of_lane(int step, int lane) { return 2 * step + lane % 4 / 2; }

// Transposes the bytes of four lanes' words: byte n of lane q becomes byte q of lane n.
INLINE uint32_t exchange(uint32_t word) {
    word = permute_bytes(word, __shfl_xor_sync(kAllLanes, word, 2), lane_id() & 2 ? 0x3276 : 0x5410);
    return permute_bytes(word, __shfl_xor_sync(kAllLanes, word, 1), lane_id() & 1 ? 0x3715 : 0x6240);
}

template <class F> struct Unit {
    static constexpr int kColumns = F::kBlock > kStepCols ? F::kBlock : kStepCols, kSteps = kColumns / kStepCols;
    static constexpr int kStepBytes = 16 * kStepCols * F::kBits / 8, kRowHeader = kColumns / F::kBlock * F::kHeader;
    static constexpr int kBytes = kSteps * kStepBytes + 16 * kRowHeader;

    // Rings move a turn at a time: 2 to 3.3 KB of the common formats.
    static constexpr int kStepsPerTurn = F::kBits < 8 ? 4 : 2, kTurnBytes = kStepsPerTurn / kSteps * kBytes;

    static INLINE Bytes header(const char* unit, int row, int column) {
        return {reinterpret_cast<const uint8_t*>(unit) + kSteps * kStepBytes + row * kRowHeader + column / F::kBlock * F::kHeader};
    }

    // Scales that take at most one instruction to prepare are read by every lane that needs them, which is sooner than a shuffle.
    // The headers of a format with shifts are split, to align them: first come the words of all, and then their last bytes.
    static constexpr bool kReadyScales = F::kBareFactor || F::kShifts;
    static constexpr int kHeaders = 16 * kColumns / F::kBlock;

    static INLINE Scaling<F> ready_scaling(const char* unit, int pair, int column) {
        const int row = row_of_pair(lane_id(), pair), n = row * (kColumns / F::kBlock) + column / F::kBlock;
        const uint8_t* headers = header(unit, 0, 0).data;
        if constexpr (F::kShifts) return Scaling<F>::of_affine(reinterpret_cast<const uint32_t*>(headers)[n], headers[4 * kHeaders + n]);
        else if constexpr (F::kBareFactor) return Scaling<F>::of_factor(F::factor(header(unit, row, column)), pair % 2);
        else return {};
    }

    // A plane of `width` words for each lane is read up to four words at a time.
    template <int kWidth> static INLINE void load_plane(uint32_t* words, const char* plane) {
        if constexpr (kWidth == 1) words[0] = reinterpret_cast<const uint32_t*>(plane)[lane_id()];
        if constexpr (kWidth == 2) {
            const uint2 v = reinterpret_cast<const uint2*>(plane)[lane_id()];
            words[0] = v.x, words[1] = v.y;
        }
#pragma unroll
        for (int i = 0; i + 4 <= kWidth; i += 4) {
            const uint4 v = reinterpret_cast<const uint4*>(plane)[8 * i + lane_id()];
            words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
        }
    }

    // Decodes a step of a tile, in global or shared memory, that starts on a unit.
    static INLINE Fragments decode(const char* tile, uint32_t tile_step, const uint8_t* codebook) {
        const char* unit = tile + tile_step / kSteps * kBytes;
        const int step = tile_step % kSteps, lane = lane_id();
        uint32_t pairs[16];
        Codes<F::kBits ? F::kBits : 1> codes;
        if constexpr (F::kBits > 0) {
            load_plane<codes.kLow>(codes.words, unit + step * kStepBytes);
            load_plane<codes.kHigh>(codes.words + codes.kLow, unit + step * kStepBytes + 128 * codes.kLow);
        }
        const typename F::Values values{};
        if constexpr (F::kCodebookBytes > 0) {
            Codes<4> eights;
#pragma unroll
            for (int e = 0; e < 4; e++) eights.words[e] = exchange(F::eight(codes.words, header(unit, row_of_pair(lane, lane), 0), {codebook}, run_of_lane(step, lane), e));
#pragma unroll
            for (int p = 0; p < 16; p++) pairs[p] = values(eights, p / 2 % 4 * 4 + p / 8 * 2 + p % 2);
        } else if constexpr (F::kBits > 0) {
#pragma unroll
            for (int p = 0; p < 16; p++) pairs[p] = values(codes, p);
        } else {
#pragma unroll
            for (int p = 0; p < 16; p++) pairs[p] = F::pair(header(unit, row_of_pair(lane, p), 0), 2 * step + p / 8, p / 2 % 4, lane % 4);
        }

        // Four lanes have the same two rows. Each works out a quarter of their scales.
        constexpr int kGroup = F::kGroup < kStepCols ? F::kGroup : kStepCols, kScales = 2 * kStepCols / kGroup;
        Scaling<F> own[ceil_div(kScales, 4)];
#pragma unroll
        for (int i = 0; i < kScales; i += 4) {
            const uint32_t n = (i + lane % 4) % kScales, column = step * kStepCols + n / 2 * kGroup;
            [[maybe_unused]] const Bytes h = header(unit, row_of_pair(lane, n), column);
            [[maybe_unused]] const int group = column % F::kBlock / F::kGroup;
            if constexpr (F::kCodebookBytes > 0) own[i / 4] = Scaling<F>(F::scale(h, group, codes.words), false);
            else if constexpr (!kReadyScales) own[i / 4] = Scaling<F>(F::scale(h, group), lane % 2 && !F::Values::kBytePairs);
        }
#pragma unroll
        for (int n = 0; n < kScales; n++) {
            const Scaling<F> scaling = kReadyScales ? ready_scaling(unit, n, step * kStepCols + n / 2 * kGroup) : own[n / 4].of_lane(n % 4);
#pragma unroll
            for (int p = n / 2 * (kGroup / 4) + n % 2; p < (n / 2 + 1) * (kGroup / 4); p += 2) pairs[p] = scaling.apply(pairs[p], n % 2);
        }
        Fragments f;
#pragma unroll
        for (int i = 0; i < 4; i++) f.operands[i] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
        return f;
    }
};

template <class F> __host__ __device__ constexpr int steps_per_unit() {
    if constexpr (F::kPacked) return Unit<F>::kSteps;
    return 1;
}

// Unrolling a turn makes its addresses and shifts constants. Formats with codebooks have too much code for that.
template <class F> __host__ __device__ constexpr int unrolled_steps() {
    if constexpr (F::kPacked) return F::kCodebookBytes == 0 ? Unit<F>::kStepsPerTurn : 1;
    return 1;
}

// A format's codebook in shared memory. All threads load it, and a barrier must follow.
template <class F> struct Codebook {
    uint4 chunks[F::kCodebookBytes ? F::kCodebookBytes / 16 : 1];

    INLINE void load(const uint4* from) {
        for (int i = threadIdx.x; i < F::kCodebookBytes / 16; i += blockDim.x) chunks[i] = from[i];
    }
    INLINE const uint8_t* bytes() const { return reinterpret_cast<const uint8_t*>(chunks); }
};
