//go:build cgo && unix

// The entry points of moe.h. Each one checks for a fork and then enters Go. A forked child has none of the threads of
// Go's runtime, so it would wait for them for ever.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"

static int forked;
static moe_error forked_error = {MOE_FORKED, "moe was loaded before this process was forked, and cannot run in it: start the process by spawning"};
static moe_error memory_error = {MOE_FAILED, "out of memory"};

static void note_fork(void) { forked = 1; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

int32_t moe_abi(void) { return MOE_ABI; }

void moe_free(void *p) {
  if (p != &forked_error && p != &memory_error) free(p);
}

__attribute__((visibility("hidden"))) moe_error *new_error(int32_t code, const char *message, size_t length) {
  moe_error *e = calloc(1, sizeof *e + length + 1);
  if (!e) return &memory_error;
  e->code = code;
  e->message = memcpy(e + 1, message, length);
  return e;
}

// The casts drop const, which the declarations of Go's functions cannot have.
#define ENTER(call) return forked ? &forked_error : call

moe_error *moe_close(uint64_t handle) { ENTER(moeClose(handle)); }

moe_error *moe_device_open(const char *kind, int32_t ordinal, int32_t threads, moe_device *device) {
  ENTER(moeDeviceOpen((char *)kind, ordinal, threads, device));
}

moe_error *moe_device_loaded(moe_device device, int64_t *bytes) { ENTER(moeDeviceLoaded(device, bytes)); }

moe_error *moe_stream_open(moe_device device, void *cuda_stream, moe_stream *stream) {
  ENTER(moeStreamOpen(device, (uintptr_t)cuda_stream, stream));
}

moe_error *moe_stream_sync(moe_stream stream) { ENTER(moeStreamSync(stream)); }

moe_error *moe_stream_capture(moe_stream stream, uint64_t *id) { ENTER(moeStreamCapture(stream, id)); }

moe_error *moe_model_open(const char *path, moe_model *model) { ENTER(moeModelOpen((char *)path, model)); }

moe_error *moe_model_borrow(moe_device device, const char *config, const moe_tensor *tensors, size_t count, moe_model *model) {
  ENTER(moeModelBorrow(device, (char *)config, (moe_tensor *)tensors, count, model));
}

moe_error *moe_model_describe(moe_model model, char **json) { ENTER(moeModelDescribe(model, json)); }

moe_error *moe_model_describe_layer(moe_model model, int32_t layer, char **json) { ENTER(moeModelDescribeLayer(model, layer, json)); }

moe_error *moe_model_matrix(moe_model model, const char *module, int64_t shape[2], float *values) {
  ENTER(moeModelMatrix(model, (char *)module, shape, values));
}

moe_error *moe_layer_load(moe_device device, moe_model model, const moe_choice *choice, moe_layer *layer) {
  ENTER(moeLayerLoad(device, model, (moe_choice *)choice, layer));
}

moe_error *moe_layers_load(moe_device device, moe_model model, const moe_choice *choices, size_t count, int64_t memory,
                           int64_t host_memory, moe_layer *layers, int32_t *offloaded) {
  ENTER(moeLayersLoad(device, model, (moe_choice *)choices, count, memory, host_memory, layers, offloaded));
}

moe_error *moe_layer_of_experts(moe_device device, const moe_experts *experts, moe_layer *layer) {
  ENTER(moeLayerOfExperts(device, (moe_experts *)experts, layer));
}

moe_error *moe_layer_sizes(moe_layer layer, int32_t *hidden, int32_t *top_k) { ENTER(moeLayerSizes(layer, hidden, top_k)); }

moe_error *moe_forward(moe_layer layer, moe_stream stream, moe_batch *batch) { ENTER(moeForward(layer, stream, batch)); }

moe_error *moe_capture_create(const char *path, int32_t hidden_states, moe_capture *capture) {
  ENTER(moeCaptureCreate((char *)path, hidden_states, capture));
}

moe_error *moe_capture_tokens(moe_capture capture, const int32_t *ids, size_t count) {
  ENTER(moeCaptureTokens(capture, (int32_t *)ids, count));
}

moe_error *moe_capture_forward(moe_capture capture, int32_t number, moe_layer layer, moe_stream stream, moe_batch *batch) {
  ENTER(moeCaptureForward(capture, number, layer, stream, batch));
}

moe_error *moe_capture_commit(moe_capture capture) { ENTER(moeCaptureCommit(capture)); }

moe_error *moe_model_least(moe_model model, int32_t layer, const char *capture_path, const char *score, uint64_t seed, double share,
                           char **json) {
  ENTER(moeModelLeast(model, layer, (char *)capture_path, (char *)score, seed, share, json));
}
