// The tensor-core kernels of one weight format. The build names a header of formats/, which defines Format.
#include FORMAT

#include "few_tokens.cuh"
#include "pack.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "grouped_hopper.cuh"
#else
#include "grouped_portable.cuh"
#endif
