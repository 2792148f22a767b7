// The tensor-core kernels of one weight format. The build names a header of formats/types, which defines Format.
#include FORMAT

#include "products/few_tokens.cuh"
#include "formats/pack.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "products/grouped_hopper.cuh"
#include "products/grouped_narrow.cuh"
#else
#include "products/grouped_portable.cuh"
#endif
