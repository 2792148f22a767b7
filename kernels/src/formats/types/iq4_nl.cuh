// A scale, then 4-bit indices of levels.
#include "formats/format.cuh"

struct Format : Block<32, 18, 4, 2, 32> {
    using Values = LevelsIQ4;
    static INLINE uint32_t code(Bytes b, int i) { return b.layered(2, 4, 16, i); }
    static INLINE Scale scale(Bytes h, int) { return {h.f16(0)}; }
};
