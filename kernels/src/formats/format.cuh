// What a weight format tells the kernels, and the pieces that formats are made of.
//
// 16-bit weights are Dense: tensor cores read them as they are. Every other format is Packed: its blocks are
// rearranged once (packed.cuh), and decoded to BF16 in registers. A packed format gives
//
//   code(block, i)        the code of weight i of a block as it is stored in files
//   scale(header, group)  the Scale of one run of kGroup weights; a header is a block without its codes
//   Values                how a pair of codes becomes a pair of BF16 values (codes.cuh)
//
// Blocks of indices into a codebook have no code for each weight, and indexed.cuh says what they give instead.
// Any other block without codes stays whole, as a header. Its format gives scale and
//
//   pair(header, run, eighth, q)  the values 2q and 2q + 1 of that eight in that run of 32
#pragma once
#include "formats/codes.cuh"

template <Type kType> struct Dense {
    static constexpr bool kPacked = false;
    static constexpr Type kOperand = kType;
    static constexpr int kCodebookBytes = 0;
};

// weight = factor · value + offset. Formats with offsets count their values from the middle code, which halves
// what rounding the factor to BF16 costs.
struct Scale {
    float factor, offset = 0;
};

template <int kBlockSize, int kBlockBytes, int kCodeBits, int kGroupSize> struct Packed {
    static constexpr bool kPacked = true, kOffsets = false, kShifts = false;
    static constexpr bool kBareFactor = false;  // in place of scale it has factor(header), the bits of a BF16 value
    static constexpr bool kWholeBlocks = true;  // every row is a whole number of blocks
    using Values = Decoder;
    static constexpr Type kOperand = kBF16;
    static constexpr int kBlock = kBlockSize, kBytes = kBlockBytes, kBits = kCodeBits, kGroup = kGroupSize, kCodebookBytes = 0;
};

// A block of ggml's, whose codes start at byte kCodesAt.
template <int kBlock, int kBytes, int kBits, int kCodesAt, int kGroup> struct Block : Packed<kBlock, kBytes, kBits, kGroup> {
    static constexpr int kHeader = kBytes - kBlock * kBits / 8;

    static INLINE uint32_t header_byte(const PackParams&, Bytes block, int, int, int i) { return block.u8(i < kCodesAt ? i : i + kBytes - kHeader); }
};

// The scale of Q4_K and Q5_K: two F16 factors, and twelve bytes that hold 6 bits of scale and of minimum for each group.
INLINE Scale six_bit_scale(Bytes header, int group, int zero) {
    const uint32_t a = header.u8(4 + group % 4), b = header.u8(8 + group % 4), c = header.u8(12 + group % 4);
    const float factor = header.f16(0) * (group < 4 ? a & 63 : c & 15 | a >> 6 << 4);
    return {factor, zero * factor - header.f16(2) * (group < 4 ? b & 63 : c >> 4 | b >> 6 << 4)};
}
