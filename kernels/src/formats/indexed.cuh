// The IQ formats whose blocks hold indices into a codebook. An entry of the codebook has eight weights, or four, as
// 4-bit codes: package cuda replaces each of ggml's values by its rank among them.
//
// A step of a tile has 32 runs of 32 weights, and each lane looks up one of them. Then the four lanes that have the same
// two rows exchange their codes, and decode them as Levels. A format gives
//
//   run_word(block, run, n)                          word n of the kBits words that packing stores for a run
//   eight(words, header, codebook, run, eighth)      the codes of eight weights of the run
//   scale(header, group, words)                      as other formats do; words are the run's if a group is a run
#pragma once
#include "formats/format.cuh"

template <int kBytes, int kRunWords, int kWordsAt, int kGroup, int kTableBytes> struct Indexed : Block<256, kBytes, kRunWords, kWordsAt, kGroup> {
    static constexpr int kCodebookBytes = kTableBytes;
};

INLINE uint32_t byte_of(uint32_t word, int n) { return permute_bytes(word, 0, 0x4440 + n); }

// Byte n of the low bits of four indices, and byte n of their high bits.
INLINE uint32_t index_of(uint32_t lows, uint32_t highs, int n) { return permute_bytes(lows, highs, 0xcc40 + 0x11 * n); }

// Puts each of four bits at the bottom of a byte.
INLINE uint32_t bits_to_bytes(uint32_t nibble) { return nibble * 0x00204081 & 0x01010101; }

INLINE uint32_t eight_at(Bytes codebook, uint32_t index) { return reinterpret_cast<const uint32_t*>(codebook.data)[index]; }
INLINE uint32_t fours_at(Bytes codebook, uint32_t first, uint32_t second) { return codebook.u16(2 * first) + codebook.u16(2 * second) * 0x10000; }

// A run's signs are stored with that of weight k of eight e at bit 4k + e, so one shift lines eight of them up with their codes.
// `signs` returns the bits of one eight. Where it has only seven, `extra` takes the place of the four eighth ones.
template <class Signs> INLINE uint32_t store_signs(Signs signs) {
    uint32_t word = 0;
#pragma unroll 1
    for (int bit = 0; bit < 32; bit++) word |= (signs(bit % 4) >> bit / 4 & 1) << bit;
    return word;
}

// An eighth sign makes the number of minus signs even. So the nibbles of the word xor to 0, and to `extra` once that is mixed in.
template <class Signs> INLINE uint32_t store_signs(Signs seven, uint32_t extra) {
    return store_signs([&](int e) { return seven(e) & 127 | __popc(seven(e) & 127) << 7; }) ^ extra << 28;
}

struct SevenSigns {
    uint32_t signs, extra;

    INLINE SevenSigns(uint32_t stored) {
        uint32_t folded = stored ^ stored << 16;
        folded ^= folded << 8, folded ^= folded << 4;
        signs = stored ^ folded & 0xf0000000, extra = folded >> 28;
    }
};

// Sets bit kBit of each code of an eight to its sign.
template <int kBit> INLINE uint32_t with_signs(uint32_t codes, uint32_t signs, int eighth) {
    return masked_or(eighth <= kBit ? signs << kBit - eighth : signs >> eighth - kBit, 0x11111111u << kBit, codes);
}

// Eight times -1, 0 and 1, plus 1; and from code 4 on, minus 1.
using LevelsIQ1 = Levels<16, 0x00170f0700191109>;
// 8, 25 and 43; and from code 4 on, their negatives.
using LevelsIQ2 = Levels<64, 0x00152738006b5948>;
