// Lets gorgonia.org/cu compile against CUDA 13, which changed five signatures, by declaring the earlier
// entry points that the driver still exports. Put this folder before the toolkit's in CGO_CFLAGS.
#include_next <cuda.h>

#if CUDA_VERSION >= 13000 && !defined(CU_COMPAT_13)
#define CU_COMPAT_13
#undef cuCtxCreate
#undef cuMemAdvise
#undef cuMemPrefetchAsync
#undef cuGraphAddDependencies
#undef cuGraphGetEdges
#define cuCtxCreate cuCtxCreate_v2
CUresult cuCtxCreate_v2(CUcontext *, unsigned int, CUdevice);
CUresult cuMemAdvise(CUdeviceptr, size_t, CUmem_advise, CUdevice);
CUresult cuMemPrefetchAsync(CUdeviceptr, size_t, CUdevice, CUstream);
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode *, const CUgraphNode *, size_t);
CUresult cuGraphGetEdges(CUgraph, CUgraphNode *, CUgraphNode *, size_t *);
#endif
