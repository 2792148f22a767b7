// A factor, the high 2 and the low 4 bits of each group's scale, then 4-bit indices of levels.
#include "formats/format.cuh"

struct Format : Block<256, 136, 4, 8, 32> {
    using Values = LevelsIQ4;
    static INLINE uint32_t code(Bytes b, int i) { return b.layered(8, 4, 16, i); }
    static INLINE Scale scale(Bytes h, int group) { return {h.f16(0) * (int(h.field(4, 4, group) | h.field(2, 2, group) << 4) - 32)}; }
};
