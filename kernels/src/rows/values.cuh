// Reading and writing rows whose type is known only at run time, and the arithmetic on their values.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "ptx/portable.cuh"

INLINE int size_of(Type type) { return type == kF32 ? 4 : 2; }

INLINE float load(const char* row, Type type, int64_t i) {
    if (type == kF32) return reinterpret_cast<const float*>(row)[i];
    uint16_t bits = reinterpret_cast<const uint16_t*>(row)[i];
    return type == kBF16 ? __uint_as_float(uint32_t(bits) << 16) : __half2float(__ushort_as_half(bits));
}

INLINE uint32_t pack(Type type, float low, float high) {
    uint32_t pair;
    if (type == kBF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE void store(char* row, Type type, int64_t i, float value) {
    if (type == kF32) reinterpret_cast<float*>(row)[i] = value;
    else reinterpret_cast<uint16_t*>(row)[i] = pack(type, value, 0);
}

// Eight consecutive values of a row, from a multiple of 8.
struct Eight {
    float v[8];
};

INLINE Eight unpack(Type type, uint4 bits) {
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
    Eight e;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        bool bf16 = type == kBF16;
        e.v[2 * i] = bf16 ? __uint_as_float(pairs[i] << 16) : __half2float(__ushort_as_half(pairs[i]));
        e.v[2 * i + 1] = bf16 ? __uint_as_float(pairs[i] & 0xffff0000) : __half2float(__ushort_as_half(pairs[i] >> 16));
    }
    return e;
}

INLINE uint4 pack(Type type, const Eight& e) {
    return {pack(type, e.v[0], e.v[1]), pack(type, e.v[2], e.v[3]), pack(type, e.v[4], e.v[5]), pack(type, e.v[6], e.v[7])};
}

// Eight values of any type, whose loads are started in one place and first needed in another.
struct LoadedEight {
    uint4 low, high;

    LoadedEight() = default;
    // The row starts on 16 bytes. Values that are not wanted are zeros, and are not read.
    INLINE LoadedEight(const char* row, Type type, int first, bool wanted)
        : low(load_cached(row + size_of(type) * first, wanted)), high(load_cached(row + 4 * first + 16, wanted && type == kF32)) {}

    INLINE Eight values(Type type) const {
        if (type != kF32) return unpack(type, low);
        auto f = [](uint32_t bits) { return __uint_as_float(bits); };
        return {f(low.x), f(low.y), f(low.z), f(low.w), f(high.x), f(high.y), f(high.z), f(high.w)};
    }
};

// Values at or past width are zeros, and are not read.
INLINE Eight load_eight(const View& view, const char* row, int first, int width) {
    Eight e;
    if (!view.aligned || width - first < 8) {
#pragma unroll
        for (int i = 0; i < 8; i++) e.v[i] = i < width - first ? load(row, view.type, first + i) : 0;
    } else if (view.type == kF32) {
        auto from = reinterpret_cast<const float4*>(row) + first / 4;
        float4 a = from[0], b = from[1];
        e = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    } else {
        e = unpack(view.type, reinterpret_cast<const uint4*>(row)[first / 8]);
    }
    return e;
}

// Values at or past width are not written.
INLINE void store_eight(const View& view, char* row, int first, int width, const Eight& e) {
    if (!view.aligned || width - first < 8) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i < width - first) store(row, view.type, first + i, e.v[i]);
    } else if (view.type == kF32) {
        auto to = reinterpret_cast<float4*>(row) + first / 4;
        to[0] = {e.v[0], e.v[1], e.v[2], e.v[3]};
        to[1] = {e.v[4], e.v[5], e.v[6], e.v[7]};
    } else {
        reinterpret_cast<uint4*>(row)[first / 8] = pack(view.type, e);
    }
}

// F16 has too little range for activations, and E4M3 far too little. This is the power of two by which to divide values
// so that the largest of them, given as the bits of its magnitude, comes to lie in [2^top, 2^(top + 1)).
struct RangeScale {
    int exponent;

    INLINE RangeScale(uint32_t largest, int top) : exponent(max(int(largest >> 23) - top, 1)) {}
    INLINE float value() const { return __uint_as_float(exponent << 23); }
    INLINE float inverse() const { return __uint_as_float(254 - exponent << 23); }
};

// Turns a warp's 64 columns of BF16 inputs into F16, under a scale for each token, which keeps all their bits unless they are
// under 2^-31 of the token's largest there. Lane 4g + q holds a quarter of token g. Returns the scales of tokens 2q and 2q + 1.
INLINE float2 convert_to_f16(uint4 (&b)[2]) {
    Eight values[] = {unpack(kBF16, b[0]), unpack(kBF16, b[1])};
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 16; i++) largest = fmaxf(largest, fabsf(values[i / 8].v[i % 8]));
    for (int step = 1; step < 4; step *= 2) largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
    const RangeScale scale(__float_as_uint(largest), 14);
#pragma unroll
    for (int i = 0; i < 16; i++) values[i / 8].v[i % 8] *= scale.inverse();
    b[0] = pack(kF16, values[0]), b[1] = pack(kF16, values[1]);
    const int holder = lane_id() % 4 * 8;
    return {__shfl_sync(kAllLanes, scale.value(), holder), __shfl_sync(kAllLanes, scale.value(), holder + 4)};
}

INLINE float bias_at(const float* bias, int row, int rows) { return bias && row < rows ? bias[row] : 0; }

// 1, or NaN for a token whose scores held one. Its slots may all be skipped, so no weight could carry the NaN.
INLINE float factor_of(const CombineParams& p, int token) { return p.factors.data ? p.factors.at<float>(token) : 1; }

// Where one slot of a product has its input and its result.
struct SlotRows {
    const char* in;
    char* out;
};

// Rows are usually one for each token or one for each slot, which needs no division.
INLINE int row_of_slot(const Product& p, int s) { return s < p.rows_per_token ? s : p.rows_per_token == 1 ? 0 : s % p.rows_per_token; }

INLINE SlotRows rows_of(const Product& p, const Slots& slots, int slot) {
    const int token = uint32_t(slot) / slots.per_token, s = slot - token * slots.per_token;
    return {p.in.row(token, row_of_slot(p, s)), p.out.row(token, s)};
}

// The factor on a slot's input.
INLINE float scale_of(const Product& p, const Slots& slots, int slot) {
    const float scale = p.row_scale ? p.row_scale[slot / slots.per_token * p.rows_per_token + row_of_slot(p, slot % slots.per_token)] : 1;
    return p.slot_scale ? scale * p.slot_scale[slot] : scale;
}
