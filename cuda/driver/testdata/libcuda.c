// A stand-in for libcuda.so.1 that keeps "device" memory on the host and knows the kernel of fill.ptx.
// It is compiled against the real cuda.h, which supplies its symbol names, layouts and constants, and it
// refuses any argument that package driver has no reason to pass.
#include <cuda.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// Newer headers rename these to symbols that older drivers lack. Drivers keep the earlier names, and we look those up.
#undef cuEventElapsedTime
#undef cuStreamGetCaptureInfo_v2

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define IN_CONTEXT if (depth == 0 || !retained) return CUDA_ERROR_INVALID_CONTEXT
#define HANDLE(type, n) ((type)(uintptr_t)(0x7f0000000000 + n))
#define ON_STREAM(s) IN_CONTEXT; if (s != HANDLE(CUstream, 2)) return CUDA_ERROR_INVALID_HANDLE

enum { MAX_PITCH = 0x7fffffff, BLOCKS = 256 };
struct fill { uint32_t *out; uint64_t padding[38]; uint32_t base, count; };
static struct block { CUdeviceptr start; size_t size; } blocks[BLOCKS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int depth;
static _Atomic int retained, allowed_shared, capturing, captures, events;
static __thread CUstreamCaptureMode mode;
static struct object { void *data; CUhostFn destroy; unsigned count; } object;
static struct fill captured;
static _Atomic CUevent pending;  // the latest to be recorded, until something waits

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static struct block find(CUdeviceptr p) {
  struct block found = {0};
  pthread_mutex_lock(&lock);
  for (int i = 0; i < BLOCKS; i++) if (p - blocks[i].start < blocks[i].size) found = blocks[i];
  pthread_mutex_unlock(&lock);
  return found;
}

static CUresult add(CUdeviceptr p, size_t n) {
  pthread_mutex_lock(&lock);
  int i = 0;
  while (blocks[i].size) i++;
  blocks[i] = (struct block){p, n};
  pthread_mutex_unlock(&lock);
  return 0;
}

static CUresult drop(CUdeviceptr p) {
  REQUIRE(p && find(p).start == p);
  pthread_mutex_lock(&lock);
  for (int i = 0; i < BLOCKS; i++) if (blocks[i].start == p) blocks[i] = (struct block){0};
  pthread_mutex_unlock(&lock);
  return 0;
}

static int inside(CUdeviceptr p, size_t n) { struct block b = find(p); return n && p + n <= b.start + b.size; }

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(e) if (error == e) return *name = #e, CUDA_SUCCESS
  NAME(CUDA_ERROR_INVALID_VALUE); NAME(CUDA_ERROR_OUT_OF_MEMORY); NAME(CUDA_ERROR_NO_DEVICE);
  NAME(CUDA_ERROR_INVALID_CONTEXT); NAME(CUDA_ERROR_INVALID_HANDLE); NAME(CUDA_ERROR_NOT_FOUND);
  return CUDA_ERROR_INVALID_VALUE;
}
CUresult cuInit(unsigned flags) { REQUIRE(!flags); return setting("FAKE_CUDA_INIT", CUDA_SUCCESS); }
CUresult cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA_VERSION", CUDA_VERSION); return 0; }
CUresult cuDeviceGetCount(int *count) { *count = 1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { REQUIRE(ordinal == 0); *device = 0; return 0; }
CUresult cuDeviceGetName(char *name, int n, CUdevice d) { REQUIRE(!d); strncpy(name, "Stand-in", n); return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice d) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; return 0;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; return 0;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; return 0;
  case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 50 << 20; return 0;
  case CU_DEVICE_ATTRIBUTE_MAX_PITCH: *value = MAX_PITCH; return 0;
  default: return CUDA_ERROR_INVALID_VALUE;
  }
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) { REQUIRE(!d); retained++; *c = HANDLE(CUcontext, 1); return 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice d) { REQUIRE(!d && retained); retained--; return 0; }
CUresult cuCtxPushCurrent(CUcontext c) { REQUIRE(c == HANDLE(CUcontext, 1) && depth < 2); depth++; return 0; }
CUresult cuCtxPopCurrent(CUcontext *c) { IN_CONTEXT; depth--; *c = HANDLE(CUcontext, 1); return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; *device = 0; return 0; }

CUresult cuMemGetInfo(size_t *free, size_t *total) { IN_CONTEXT; *free = 70ull << 30; *total = 80ull << 30; return 0; }
CUresult cuMemAlloc(CUdeviceptr *p, size_t n) {
  IN_CONTEXT; REQUIRE(n && mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  if (n > 70ull << 30) return CUDA_ERROR_OUT_OF_MEMORY;
  *p = (CUdeviceptr)mmap(0, n, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return add(*p, n);
}
CUresult cuMemFree(CUdeviceptr p) {
  IN_CONTEXT;
  size_t n = find(p).size;
  return drop(p) ?: munmap((void *)p, n);
}
CUresult cuMemHostRegister(void *p, size_t n, unsigned flags) {
  IN_CONTEXT; REQUIRE(n && flags == CU_MEMHOSTREGISTER_DEVICEMAP); return add((CUdeviceptr)p, n);
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr *p, void *host, unsigned flags) { IN_CONTEXT; REQUIRE(!flags); *p = (CUdeviceptr)host; return 0; }
CUresult cuMemHostUnregister(void *p) { IN_CONTEXT; return drop((CUdeviceptr)p); }
CUresult cuPointerGetAttributes(unsigned n, CUpointer_attribute *attributes, void **data, CUdeviceptr p) {
  struct block b = find(p);
  for (unsigned i = 0; i < n; i++) switch (attributes[i]) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)data[i] = b.size ? CU_MEMORYTYPE_DEVICE : 0; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)data[i] = b.size ? 0 : CU_DEVICE_INVALID; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)data[i] = b.start; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)data[i] = b.size; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return 0;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void *src, size_t n, CUstream s) {
  ON_STREAM(s); REQUIRE(inside(dst, n)); memcpy((void *)dst, src, n); return 0;
}
CUresult cuMemcpyDtoHAsync(void *dst, CUdeviceptr src, size_t n, CUstream s) {
  ON_STREAM(s); REQUIRE(inside(src, n)); memcpy(dst, (void *)src, n); return 0;
}
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t n, CUstream s) {
  return find(dst).size ? cuMemcpyHtoDAsync(dst, (void *)src, n, s) : cuMemcpyDtoHAsync((void *)dst, src, n, s);
}
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *c, CUstream s) {
  ON_STREAM(s);
  REQUIRE(!c->srcXInBytes && !c->srcY && !c->dstXInBytes && !c->dstY && c->srcPitch <= MAX_PITCH && c->dstPitch <= MAX_PITCH);
  REQUIRE(c->srcMemoryType == (c->srcHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE));
  REQUIRE(c->dstMemoryType == (c->dstHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE));
  const char *src = c->srcHost ? c->srcHost : (void *)c->srcDevice;
  char *dst = c->dstHost ? c->dstHost : (void *)c->dstDevice;
  for (size_t y = 0; y < c->Height; y++) memcpy(dst + y * c->dstPitch, src + y * c->srcPitch, c->WidthInBytes);
  return 0;
}
CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t n, CUstream s) {
  ON_STREAM(s); REQUIRE(inside(dst, n)); memset((void *)dst, value, n); return 0;
}

CUresult cuModuleLoadData(CUmodule *m, const void *image) {
  IN_CONTEXT; REQUIRE(strstr(image, ".entry fill") && !strcmp(strrchr(image, '}'), "}\n")); *m = HANDLE(CUmodule, 3); return 0;
}
CUresult cuModuleUnload(CUmodule m) { IN_CONTEXT; REQUIRE(m == HANDLE(CUmodule, 3)); allowed_shared = 0; return 0; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) {
  IN_CONTEXT; REQUIRE(m == HANDLE(CUmodule, 3)); *f = HANDLE(CUfunction, 4);
  return strcmp(name, "fill") ? CUDA_ERROR_NOT_FOUND : 0;
}
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) {
  IN_CONTEXT;
  if (f == HANDLE(CUfunction, 4) && attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT && value == 100) return 0;
  REQUIRE(f == HANDLE(CUfunction, 4) && attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 227 << 10);
  allowed_shared = value;
  return 0;
}
static void fill(struct fill p) { for (uint32_t i = 0; i < p.count; i++) p.out[i] = p.base + i; }
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream s, void **params, void **extra) {
  ON_STREAM(s);
  struct fill p = *(struct fill *)params[0];
  REQUIRE(f == HANDLE(CUfunction, 4) && !extra && gx * bx >= p.count && gy == 1 && gz == 1 && bx <= 1024 && by == 1 && bz == 1);
  REQUIRE(shared >= 65536 + 4 * bx && shared <= allowed_shared);
  if (capturing) captured = p; else fill(p);
  return 0;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **params, void **extra) {
  // The tests put the number of attributes that they expect in the padding.
  REQUIRE(c->numAttrs == ((struct fill *)params[0])->padding[0]);
  REQUIRE(!c->numAttrs || (c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                           c->attrs->value.programmaticStreamSerializationAllowed == 1));
  return cuLaunchKernel(f, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, c->hStream, params, extra);
}
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data, const cuuint64_t *shape,
                                const cuuint64_t *pitch, const cuuint32_t *box, const cuuint32_t *step, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill outside) {
  IN_CONTEXT;
  REQUIRE((uintptr_t)map % 64 == 0 && type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank == 2 && step[0] == 1 && step[1] == 1);
  REQUIRE(pitch[0] % 16 == 0 && 2 * shape[0] <= pitch[0] && inside((CUdeviceptr)data, shape[1] * pitch[0]) && 2 * box[0] <= 128 && box[1] <= 256);
  REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && swizzle == CU_TENSOR_MAP_SWIZZLE_128B);
  REQUIRE(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_256B && outside == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  *map = (CUtensorMap){{(uintptr_t)data, shape[0], shape[1], pitch[0], box[0], box[1]}};
  return 0;
}

CUresult cuStreamCreate(CUstream *s, unsigned flags) { IN_CONTEXT; REQUIRE(flags == CU_STREAM_NON_BLOCKING); *s = HANDLE(CUstream, 2); return 0; }
CUresult cuStreamDestroy(CUstream s) { ON_STREAM(s); return 0; }
CUresult cuStreamSynchronize(CUstream s) { ON_STREAM(s); return 0; }
CUresult cuStreamQuery(CUstream s) { return cuStreamSynchronize(s); }
CUresult cuEventCreate(CUevent *e, unsigned flags) { IN_CONTEXT; REQUIRE(!(flags & ~CU_EVENT_DISABLE_TIMING)); *e = HANDLE(CUevent, 100 + events++); return 0; }
CUresult cuEventSynchronize(CUevent e) { IN_CONTEXT; REQUIRE(e >= HANDLE(CUevent, 100)); pending = 0; return 0; }
CUresult cuEventQuery(CUevent e) { return e == pending ? CUDA_ERROR_NOT_READY : cuEventSynchronize(e); }
CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned flags) { ON_STREAM(s); REQUIRE(!flags && e >= HANDLE(CUevent, 100)); return 0; }
CUresult cuEventDestroy(CUevent e) { return cuEventSynchronize(e); }
CUresult cuEventRecord(CUevent e, CUstream s) { ON_STREAM(s); REQUIRE(e >= HANDLE(CUevent, 100)); pending = e; return 0; }
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) { IN_CONTEXT; *ms = 0.25f * ((char *)end - (char *)start); return 0; }
CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode mode) {
  ON_STREAM(s); REQUIRE(mode == CU_STREAM_CAPTURE_MODE_RELAXED); capturing = 1, captures++; return 0;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *m) { CUstreamCaptureMode old = mode; mode = *m; *m = old; return 0; }
CUresult cuStreamGetCaptureInfo_v2(CUstream s, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *g, const CUgraphNode **nodes, size_t *n) {
  ON_STREAM(s); REQUIRE(!nodes && !n);
  *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, *id = captures, *g = HANDLE(CUgraph, 5);
  return 0;
}
CUresult cuUserObjectCreate(CUuserObject *o, void *data, CUhostFn destroy, unsigned count, unsigned flags) {
  REQUIRE(!object.count && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  object = (struct object){data, destroy, count}, *o = HANDLE(CUuserObject, 7);
  return 0;
}
CUresult cuUserObjectRelease(CUuserObject o, unsigned count) {
  REQUIRE(o == HANDLE(CUuserObject, 7) && count <= object.count);
  if (!(object.count -= count)) object.destroy(object.data);
  return 0;
}
CUresult cuGraphRetainUserObject(CUgraph g, CUuserObject o, unsigned count, unsigned flags) {
  REQUIRE(g == HANDLE(CUgraph, 5) && o == HANDLE(CUuserObject, 7) && !flags); object.count += count; return 0;
}
CUresult cuStreamEndCapture(CUstream s, CUgraph *g) { ON_STREAM(s); REQUIRE(capturing); capturing = 0; *g = HANDLE(CUgraph, 5); return 0; }
CUresult cuGraphInstantiate(CUgraphExec *e, CUgraph g, unsigned long long flags) {
  IN_CONTEXT; REQUIRE(g == HANDLE(CUgraph, 5) && !flags); *e = HANDLE(CUgraphExec, 6); return 0;
}
CUresult cuGraphDestroy(CUgraph g) { IN_CONTEXT; REQUIRE(g == HANDLE(CUgraph, 5)); return 0; }
CUresult cuGraphLaunch(CUgraphExec e, CUstream s) { ON_STREAM(s); REQUIRE(e == HANDLE(CUgraphExec, 6)); fill(captured); return 0; }
CUresult cuGraphExecDestroy(CUgraphExec e) {
  IN_CONTEXT; REQUIRE(e == HANDLE(CUgraphExec, 6));
  return object.count ? cuUserObjectRelease(HANDLE(CUuserObject, 7), 1) : 0;
}
