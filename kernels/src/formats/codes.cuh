// How codes become pairs of BF16 values, in a few instructions each.
#pragma once
#include "rows/values.cuh"

// Bytes at an even address, unless only u8 is used.
struct Bytes {
    const uint8_t* data;

    INLINE uint32_t u8(int at) const { return data[at]; }
    INLINE uint32_t u16(int at) const { return *reinterpret_cast<const uint16_t*>(data + at); }
    INLINE uint32_t u32(int at) const { return u16(at) | u16(at + 2) << 16; }
    INLINE float f16(int at) const { return __half2float(__ushort_as_half(u16(at))); }
    // Field n of the given width, counted from the low bits of the byte at `at`.
    INLINE uint32_t field(int at, int bits, int n) const { return u8(at + n * bits / 8) >> n * bits % 8 & (1 << bits) - 1; }
    // Field i of codes that fill `span` bytes from their low bits up, and then the next `span` bytes.
    INLINE uint32_t layered(int at, int bits, int span, int i) const {
        const int per_span = span * 8 / bits;
        return u8(at + i / per_span * span + i % span) >> i % per_span / span * bits & (1 << bits) - 1;
    }
};

// Arithmetic on pairs of BF16 values.
constexpr uint32_t kSigns = 0x80008000, kOne = 0x3f803f80, k128 = 0x43004300;

INLINE uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// A value that BF16 holds exactly, in both halves.
INLINE uint32_t pair_of(float value) { return (__float_as_uint(value) >> 16) * 0x10001; }

// One half of a pair in both halves. Written so, it costs no instruction in front of pair_fma.
template <int kHalf> INLINE uint32_t twice(uint32_t pair) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[kHalf]));
    return pair;
}

// (bits & mask) | rest, in one instruction even when both are constants.
INLINE uint32_t masked_or(uint32_t bits, uint32_t mask, uint32_t rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));
    return bits;
}

// From 128 to 255, a BF16 value's low 7 bits count in ones. So k128 | n is 128 + n, and this gives n - zero.
INLINE uint32_t pair_from_128(uint32_t biased, uint32_t zero) { return pair_fma(biased, kOne, (kSigns | k128) + zero * 0x10001); }

// A lane's 16 pairs of codes for one step. A word holds 16 / width pairs, each split over its two halves.
// Codes of 3, 5 or 6 bits have a low plane of 2 or 4 bits and a high plane of the rest.
template <int kBits> struct Codes {
    static constexpr int kLow = kBits >= 8 ? 8 : kBits >= 4 ? 4 : kBits >= 2 ? 2 : 1, kHigh = kBits - kLow;
    uint32_t words[kBits];

    // The low plane of pair p, at bit `at` of each half, among other bits.
    INLINE uint32_t low(int p, int at = 0) const { return shifted(words[p * kLow / 16], p * kLow % 16 - at); }

    // Pair p in the low bits of each half, or-ed with rest.
    INLINE uint32_t with(int p, uint32_t rest) const {
        if constexpr (kHigh > 0) rest = masked_or(shifted(words[kLow + p * kHigh / 16], p * kHigh % 16 - kLow), ((1 << kHigh) - 1 << kLow) * 0x10001, rest);
        return masked_or(low(p), ((1 << kLow) - 1) * 0x10001, rest);
    }

  private:
    static INLINE uint32_t shifted(uint32_t word, int right) { return right >= 0 ? word >> right : word << -right; }
};

// A format's Values turn codes into BF16 values. Those are ready to be scaled, except for Integers.
struct Decoder {
    // The last step of packing a word of codes.
    static INLINE uint32_t regrouped(uint32_t word) { return word; }

    static constexpr bool kIntegers = false, kBytePairs = false;
};

// The usual packing, with codes side by side. place puts the n-th code of a half word at its bits.
struct InOrder : Decoder {
    static INLINE uint32_t place(uint32_t code, int n, int width) { return code << n * width; }
};

// Codes that stand for code - kZeroCode. The low 8 bits of a BF16 value count in steps of 2^-133, so a mask is enough
// to make a code such a value, and Unit::decode folds the rest into its scaling. Of 4-bit codes, those of a tile's lower
// eight rows stay in the high nibbles, which saves their shifts and makes them 16 times as large.
template <int kZeroCode> struct Integers : InOrder {
    static constexpr bool kIntegers = true;
    static constexpr int kZero = kZeroCode;

    template <int kBits> INLINE uint32_t operator()(const Codes<kBits>& codes, int p) const {
        if constexpr (kBits == 4) return codes.low(p, p % 2 * 4) & 0x000f000f << p % 2 * 4;
        else if constexpr (kBits == 8) return __byte_perm(codes.words[p / 2], 0, p % 2 ? 0x4341 : 0x4240);
        else return codes.with(p, 0);
    }
};

// A small float's bits, put at the bottom of the exponent, are a BF16 value that is too small by a power of two,
// subnormals included: 2^126 here, which the scale makes up for. Each half of a word holds four codes. Three are placed
// so that one shift and one mask give their values, and the fourth is spread over the bits that they leave free.
struct FloatsE2M1 : Decoder {
    static INLINE uint32_t place(uint32_t code, int n, int) {
        return n < 3 ? (code >> 3 << 15 | code % 8 << 6) >> 3 * n : code >> 2 << 13 | code % 4 << 10;
    }
    INLINE uint32_t operator()(const Codes<4>& codes, int p) const {
        const uint32_t word = codes.words[p / 4];
        if (p % 4 < 3) return word << p % 4 * 3 & 0x81c081c0;
        return masked_or(word << 1, kSigns, masked_or(word >> 5, 0x01000100, word >> 4 & 0x00c000c0));
    }
};

// The same for E4M3, which is too small by 2^120.
struct FloatsE4M3 : InOrder {
    INLINE uint32_t operator()(const Codes<8>& codes, int p) const { return masked_or(codes.low(p, 8), kSigns, codes.low(p, 4) & 0x07f007f0); }
};

// Byte n of the result is the byte of low and high that nibble n of the selector names with its three low bits.
// If the nibble's top bit is set, the result has that byte's top bit eight times instead.
INLINE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// 4-bit codes that stand for up to 16 levels, which are whole numbers. Byte n of the two tables is level n + kZeroCode.
// Byte permutations look up four codes at a time, so the two codes of a pair share a byte, and not a word's two halves.
// The results are scaled as those of Integers are.
template <int kZeroCode, uint64_t kLowTable, uint64_t kHighTable = 0> struct Levels : Decoder {
    static constexpr bool kIntegers = true, kBytePairs = true;
    static constexpr int kZero = kZeroCode;

    INLINE uint32_t operator()(const Codes<4>& codes, int p) const {
        const uint32_t word = codes.words[p / 4], half = p % 4 / 2 * 16;
        // threadIdx.y is 0. Adding it keeps that half of a table in a register, where ptxas would move a constant there for each use.
        auto look_up = [&](uint64_t table, uint32_t nibbles) { return permute_bytes(uint32_t(table) + threadIdx.y, table >> 32, nibbles >> half); };
        uint32_t four;
        if constexpr (kHighTable == 0) four = look_up(kLowTable, word);
        else if constexpr (((kLowTable | kHighTable) & 0x8080808080808080) == 0) four = look_up(kLowTable, word) + look_up(kHighTable, word ^ 0x88888888);  // one is 0
        else four = permute_bytes(look_up(kLowTable, word & 0x77777777), look_up(kHighTable, word & 0x77777777), masked_or(word >> 1, 0x44444444, 0x32103210) >> half);
        return permute_bytes(four, 0, p % 2 ? 0x4342 : 0x4140);
    }
};

using LevelsIQ4 = Levels<128, 0x766a5d4f3f2d1801, 0xf1d9c5b5a6998d81>;
