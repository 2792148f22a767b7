/* The C interface of moe, which runs Mixture-of-Experts layers:
 *
 *     y[t] = shared(x[t]) + sum over s of weight[t][s] * expert[ids[t][s]](x[t])
 *
 * Build the library with `go build -buildmode=c-shared -o libmoe.so ./capi`. example/run.c is a whole program.
 *
 * Shapes are row-major and dense: T tokens, H hidden size, E experts, U slots per token, W the width of an expert.
 * Any thread may make any call. In a child that was forked after the library was loaded, every call fails with MOE_FORKED.
 * Set a struct to zero before you fill it in: a field that is zero or NULL takes its default. */
#ifndef MOE_H
#define MOE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* MOE_ABI changes whenever a struct or a signature does. moe_abi returns the library's own. */
#define MOE_ABI 2
int32_t moe_abi(void);

/* A call returns NULL, or an error that the caller passes to moe_free. */
typedef struct {
  int32_t code;
  char *message; /* UTF-8; part of the same allocation */
} moe_error;

enum {
  MOE_FAILED = 1,
  MOE_UNSUPPORTED = 2, /* the input is well formed, but the library cannot run it */
  MOE_FORKED = 3,
};

/* moe_free releases an error, or text that a call returned. */
void moe_free(void *p);

/* Handles are never 0 and never reused, so a closed one gives an error. An object keeps what it was made from
 * alive, so handles may be closed in any order. Closing waits for the calls that use the object. */
typedef uint64_t moe_device, moe_stream, moe_model, moe_layer, moe_capture;
moe_error *moe_close(uint64_t handle);

/* ---- Devices and streams ---- */

/* kind is "cpu" or "cuda". ordinal picks the GPU, whose primary context is used; threads limits the CPU, and 0 takes all. */
moe_error *moe_device_open(const char *kind, int32_t ordinal, int32_t threads, moe_device *device);

/* moe_device_loaded counts the bytes of weights that a device has loaded. Another thread may poll it to show progress. */
moe_error *moe_device_loaded(moe_device device, int64_t *bytes);

/* A stream owns scratch memory, and runs one call at a time. On a GPU it queues work on cuda_stream, a CUstream that it borrows. */
moe_error *moe_stream_open(moe_device device, void *cuda_stream, moe_stream *stream);

/* moe_stream_sync waits for a stream's work, and returns what a GPU found wrong in it, such as a bad id. */
moe_error *moe_stream_sync(moe_stream stream);

/* moe_stream_capture gives the id of the CUDA graph capture that a stream is in, or 0. No other capture of the process has that id. */
moe_error *moe_stream_capture(moe_stream stream, uint64_t *id);

/* ---- Models ---- */

/* path is a checkpoint folder or a GGUF file. */
moe_error *moe_model_open(const char *path, moe_model *model);

typedef struct {
  const char *name;
  const char *dtype; /* "F32", "F16", "BF16", "I32" or "I64" */
  const void *data;  /* in the device's memory */
  int32_t rank;
  int32_t swapped; /* the last two axes lie in memory in the other order */
  int64_t shape[4];
} moe_tensor;

/* moe_model_borrow opens a model from the text of its config.json and from tensors, which may be those of one layer alone.
 * A layer of it multiplies floating-point experts where they lie, and copies the rest as it loads. */
moe_error *moe_model_borrow(moe_device device, const char *config, const moe_tensor *tensors, size_t count, moe_model *model);

/* moe_model_describe returns JSON: {"family": "qwen3_moe", "layers": [0, 1]}. */
moe_error *moe_model_describe(moe_model model, char **json);

/* moe_model_describe_layer returns JSON with these keys:
 *   "hidden":   H
 *   "banks":    [{"experts": E, "bytes": of their weights}] for each run of experts that have weights
 *   "tensors":  the names of those that the layer reads
 *   "borrowed": of a borrowed model, those of them that it does not copy */
moe_error *moe_model_describe_layer(moe_model model, int32_t layer, char **json);

/* moe_model_matrix reads the weights of one of the model's linear modules, such as "lm_head", and dequantizes them.
 * It sets shape to their outputs and inputs and, unless values is NULL, writes that many values. */
moe_error *moe_model_matrix(moe_model model, const char *module, int64_t shape[2], float *values);

/* ---- Layers ---- */

/* moe_choice picks a layer of a model, and changes it. */
typedef struct {
  int32_t layer;
  /* bank, unless 0, takes only the routed experts of that entry of "banks", counted from 1. Ids then start at 0,
   * and every batch replays its slots. */
  int32_t bank;
  int32_t without_shared; /* leaves out the shared expert */
  int32_t top_k;
  float min_share; /* drops slots whose weight is below this share of the token's largest, */
  int32_t min_slots; /* but never its first so many */
  const int32_t *banned; /* ids that are never chosen */
  size_t banned_count;
  const int32_t *removed; /* ids that leave the layer, as in moe prune; the others are renumbered, for banned too */
  size_t removed_count;
  const char *quantize; /* a type such as "q4_K" for the floating-point experts, which must be in host memory */
} moe_choice;

/* moe_layer_load loads one layer, with all of its weights on the device. */
moe_error *moe_layer_load(moe_device device, moe_model model, const moe_choice *choice, moe_layer *layer);

/* moe_layers_load loads count layers that share so many bytes of a GPU; 0 means nearly all that is free. Experts that do not fit
 * stay in host memory, which sets *offloaded. Calls of offloaded layers wait for the GPU, and cannot be captured in a graph.
 * On the CPU, memory must be 0. On any device, experts beyond host_memory bytes are read from the checkpoint when they are chosen;
 * 0 sets a bound only if they outgrow what the process can use. */
moe_error *moe_layers_load(moe_device device, moe_model model, const moe_choice *choices, size_t count, int64_t memory,
                           int64_t host_memory, moe_layer *layers, int32_t *offloaded);

enum { MOE_F32, MOE_F16, MOE_BF16 };
enum { MOE_SILU, MOE_GELU, MOE_GELU_TANH, MOE_RELU, MOE_RELU2, MOE_SIGMOID };

/* moe_activation is experts.Activation of the Go library, which has the formula. All zero, it is silu(gate) * up. */
typedef struct {
  int32_t function;
  int32_t limit_after;
  float alpha, limit, offset, gate_cap, up_cap;
} moe_activation;

enum {
  MOE_GATE_FIRST,  /* up is [E, 2W, H]: the rows of gate, and then those of up */
  MOE_INTERLEAVED, /* the same, with the rows of gate and up in turn */
  MOE_UNGATED,     /* up is [E, W, H] */
};

typedef struct {
  int32_t count, hidden, width; /* E, H and W */
  int32_t type, layout;
  moe_activation activation;
  const void *up, *down;            /* borrowed, in the device's memory; down is [E, H, W] */
  const float *up_bias, *down_bias; /* optional, one value for each row; copied from host memory */
} moe_experts;

/* moe_layer_of_experts makes a layer without a router: every batch replays its slots, with their weights. */
moe_error *moe_layer_of_experts(moe_device device, const moe_experts *experts, moe_layer *layer);

/* moe_layer_sizes returns H, and the U of the layer's routers, or 0 if it has none. */
moe_error *moe_layer_sizes(moe_layer layer, int32_t *hidden, int32_t *top_k);

/* The buffers of a batch are in the device's memory. Only input and output are required, and they may be the same. */
typedef struct {
  int64_t tokens;
  int32_t type;                /* of input and output */
  int32_t slots;               /* U of replayed slots */
  const void *input;           /* [T, H] */
  void *output;                /* [T, H] */
  const int32_t *token_types;  /* [T]: picks each token's router */
  const int32_t *token_ids;    /* [T], for a family that routes by them */
  const int32_t *replay_ids;   /* [T, U] replace the router's choice; -1 skips a slot */
  const float *replay_weights; /* [T, U]; without them the router weights the replayed ids */
  int32_t *ids;                /* [T, U] receive the slots that ran */
  float *weights;
  const char *path; /* receives the name of the code that ran, such as "cpu/avx2", which stays valid */
} moe_batch;

/* moe_forward runs a layer. On the CPU the work is done when it returns, and on a GPU it is queued. */
moe_error *moe_forward(moe_layer layer, moe_stream stream, moe_batch *batch);

/* ---- Captures, which docs/study.md describes ---- */

/* moe_capture_create starts a capture, which with hidden_states also holds each layer's input. It replaces no file but another
 * capture. Closing it before moe_capture_commit discards it. */
moe_error *moe_capture_create(const char *path, int32_t hidden_states, moe_capture *capture);

/* moe_capture_tokens records the ids of the text's next tokens, which each layer is then to be given. */
moe_error *moe_capture_tokens(moe_capture capture, const int32_t *ids, size_t count);

/* moe_capture_forward is moe_forward for the model's layer of that number, and records what the layer did.
 * On a GPU it fails with MOE_UNSUPPORTED. */
moe_error *moe_capture_forward(moe_capture capture, int32_t number, moe_layer layer, moe_stream stream, moe_batch *batch);

/* moe_capture_commit writes the file, which appears whole or not at all. */
moe_error *moe_capture_commit(moe_capture capture);

/* moe_model_least returns JSON: {"ids": those that moe prune drops from a layer, given these as --by, --score, --seed and --share}. */
moe_error *moe_model_least(moe_model model, int32_t layer, const char *capture_path, const char *score, uint64_t seed, double share,
                           char **json);

#ifdef __cplusplus
}
#endif
#endif
