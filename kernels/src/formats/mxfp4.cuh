// An exponent, then E2M1 codes. The matrix's factor is its largest scale, which leaves the exponents room for 2^126.
#pragma once
#include "formats/format.cuh"

template <class Packing> struct MXFP4 : Block<32, 17, 4, 1, 32> {
    using Values = Packing;
    static INLINE uint32_t code(Bytes b, int i) { return b.layered(1, 4, 16, i); }
    static INLINE uint32_t header_byte(const PackParams& p, Bytes b, int, int, int) { return clamp(int(b.u8(0)) - ilogbf(p.factor) + 126, 0, 254); }
    static INLINE Scale scale(Bytes h, int) { return {__uint_as_float(h.u8(0) << 23)}; }
};
