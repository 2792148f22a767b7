// E2M1 codes, with a power of two for each 32 of them.
#include "formats/mxfp4.cuh"

using Format = MXFP4<FloatsE2M1>;
