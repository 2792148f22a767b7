// Applies a format's scales to pairs of decoded values. Each weight is the same as if the factor and the offset were
// rounded to BF16, and the result were rounded once.
//
// Integers come as code · 2^-133 (codes.cuh), and there are two ways to undo that.
//
//   without offsets  one fma: code · (2^103 factor) - 2^-30 zero · factor. The zero is a power of two, so both operands round
//                    alike, and nothing is lost where they cancel. The weights come out 2^30 times too small, which lets
//                    factors up to 2^24 fit, and sum_factor makes up for it.
//   with offsets     one fma gives (code - zero) / 64 exactly, and a second scales that.
#pragma once
#include "formats/format.cuh"

// What a format's sums must be multiplied by, beside the factor of their matrix.
template <class F> __host__ __device__ constexpr float sum_factor() {
    if constexpr (F::kPacked) return F::Values::kIntegers && !F::kOffsets ? 0x1p30f : 1;
    return 1;
}

// A Scale, as the operands of those fmas. `lower` says that it is for one of a tile's lower eight rows.
template <class F> struct Scaling {
    static constexpr bool kIntegers = F::Values::kIntegers;
    uint32_t factor_and_offset, shifts;  // only a format with kShifts has those

    // How many times too large the codes of those rows come.
    static INLINE float excess(bool lower) { return F::kBits == 4 && lower ? 16 : 1; }

    Scaling() = default;
    INLINE Scaling(const Scale& s, bool lower) {
        if constexpr (!kIntegers) {
            factor_and_offset = pack(kBF16, s.factor, s.offset);
        } else if constexpr (F::kOffsets) {
            factor_and_offset = pack(kBF16, 64 * s.factor, s.offset);
        } else {
            static_assert((F::Values::kZero & F::Values::kZero - 1) == 0);
            factor_and_offset = pack(kBF16, s.factor * (lower ? 0x1p103f / excess(true) : 0x1p103f), s.factor * (-0x1p-30f * F::Values::kZero));
        }
    }

    // The same for a factor without an offset that is already the BF16 value in a word's low half.
    static INLINE Scaling of_factor(uint32_t factor, bool lower) {
        Scaling s;
        if constexpr (kIntegers) factor = pair_fma(twice<0>(factor), pair_of(0x1p103f / excess(lower)) >> 16 | pair_of(-0x1p-30f * F::Values::kZero) << 16, kSigns);
        s.factor_and_offset = factor;
        return s;
    }

    // The same for a header of Affine (beside.cuh).
    static INLINE Scaling of_affine(uint32_t factor_and_offset, uint32_t zero_code) {
        Scaling s;
        s.factor_and_offset = factor_and_offset, s.shifts = pair_fma(twice<0>(zero_code), pair_of(-0x1p127f), kSigns);
        return s;
    }

    // The scaling that one of this lane's group of four holds.
    INLINE Scaling of_lane(int lane) const {
        Scaling other;
        other.factor_and_offset = __shfl_sync(kAllLanes, factor_and_offset, lane, 4);
        return other;
    }

    INLINE uint32_t apply(uint32_t pair, bool lower) const {
        if constexpr (kIntegers && F::kOffsets) pair = pair_fma(pair, pair_of(0x1p127f / excess(lower)), F::kShifts ? shifts : pair_of(F::Values::kZero / -64.f));
        return pair_fma(pair, twice<0>(factor_and_offset), kIntegers || F::kOffsets ? twice<1>(factor_and_offset) : kSigns);
    }
};
