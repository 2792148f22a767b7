// The peers' side of versus_peers.py, which describes what it reads and prints. It times the layer that moe_layer has written
// (router, top-k, gate and up, SwiGLU, down, weighted sum) on the CPU back end of ggml, or with -DIK on that of ik_llama.cpp.
//
//   ggml_layer FOLDER THREADS COPIES HIDDEN WIDTH EXPERTS TOPK TYPE plain|repack
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml.h"
#ifdef IK
#include "iqk/iqk_quantize.h"
#else
#include "ggml-cpu.h"
#endif

struct Weights {
    ggml_tensor *gate, *up, *down;
};

[[noreturn]] static void fail(const char *why) {
    fprintf(stderr, "ggml_layer: %s\n", why);
    exit(1);
}

static ggml_tensor *allocate(ggml_backend_buffer_type_t memory, ggml_type type, int cols, int rows, int count) {
    ggml_context *ctx = ggml_init({ggml_tensor_overhead(), nullptr, true});
    ggml_tensor *tensor = ggml_new_tensor_3d(ctx, type, cols, rows, count);
    ggml_backend_buffer_set_usage(ggml_backend_alloc_ctx_tensors_from_buft(ctx, memory), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    return tensor;
}

static std::vector<char> contents(const std::filesystem::path &path) {
    std::vector<char> data(std::filesystem::file_size(path));
    if (!std::ifstream(path, std::ios::binary).read(data.data(), data.size())) fail("a file of the layer cannot be read");
    return data;
}

static ggml_tensor *matrix(ggml_backend_buffer_type_t memory, ggml_type type, int cols, const std::filesystem::path &path) {
    const std::vector<char> data = contents(path);
    ggml_tensor *tensor = allocate(memory, type, cols, data.size() / ggml_row_size(type, cols), 1);
    if (memory != ggml_backend_cpu_buffer_type() && !tensor->extra) exit(0);  // ggml has no repacked layout of the type
    ggml_backend_tensor_set(tensor, data.data(), 0, data.size());
    return tensor;
}

// The two libraries differ in how they repack weights, and in the operations that their own models use for the layer.
#ifdef IK
static ggml_tensor *repacked(ggml_backend_t, ggml_type type, int cols, const std::filesystem::path &path) {
    ggml_tensor *tensor = matrix(ggml_backend_cpu_buffer_type(), type, cols, path);
    iqk_repack_tensor(tensor);
    if (tensor->type == type) exit(0);  // it has no repacked layout of the type
    return tensor;
}

static ggml_tensor *top_k(ggml_context *ctx, ggml_tensor *scores, int topk) { return ggml_top_k(ctx, scores, topk); }

static ggml_tensor *mixed_experts(ggml_context *ctx, Weights w, ggml_tensor *rows, ggml_tensor *ids, ggml_tensor *mix) {
    ggml_tensor *activations = ggml_moe_up_gate(ctx, w.up, w.gate, rows, ids, GGML_UNARY_OP_SILU);
    return ggml_mul_multi_add(ctx, ggml_mul_mat_id(ctx, w.down, activations, ids), mix);
}
#else
static ggml_tensor *repacked(ggml_backend_t backend, ggml_type type, int cols, const std::filesystem::path &path) {
    ggml_backend_dev_t device = ggml_backend_get_device(backend);
    auto extras = (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
    ggml_log_set([](ggml_log_level level, const char *text, void *) { fputs(level == GGML_LOG_LEVEL_ERROR ? text : "", stderr); }, nullptr);
    for (auto *extra = extras(device); *extra; extra++)
        if (!strcmp(ggml_backend_buft_name(*extra), "CPU_REPACK")) return matrix(*extra, type, cols, path);
    fail("this ggml was built without repacked layouts");
}

static ggml_tensor *top_k(ggml_context *ctx, ggml_tensor *scores, int topk) { return ggml_argsort_top_k(ctx, scores, topk); }

static ggml_tensor *mixed_experts(ggml_context *ctx, Weights w, ggml_tensor *rows, ggml_tensor *ids, ggml_tensor *mix) {
    ggml_tensor *up = ggml_mul_mat_id(ctx, w.up, rows, ids), *gate = ggml_mul_mat_id(ctx, w.gate, rows, ids);
    ggml_tensor *slots = ggml_mul(ctx, ggml_mul_mat_id(ctx, w.down, ggml_swiglu_split(ctx, gate, up), ids), mix);
    ggml_tensor *sum = nullptr;
    for (int slot = 0; slot < slots->ne[1]; slot++) {
        ggml_tensor *view = ggml_view_2d(ctx, slots, slots->ne[0], slots->ne[2], slots->nb[2], slot * slots->nb[1]);
        sum = sum ? ggml_add(ctx, sum, view) : view;
    }
    return sum;
}
#endif

// Fills so many matrices of so many rows with the rows of a sample, which keep its layout.
static ggml_tensor *repeated(const ggml_tensor *sample, int count, int rows) {
    ggml_tensor *all = allocate(ggml_backend_buffer_get_type(sample->buffer), sample->type, sample->ne[0], rows, count);
    const size_t bytes = ggml_nbytes(all), each = ggml_nbytes(sample);
#pragma omp parallel for
    for (size_t at = 0; at < bytes; at += each) memcpy(static_cast<char *>(all->data) + at, sample->data, std::min(each, bytes - at));
    return all;
}

static ggml_type type_named(const char *name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++)
        if (const char *known = ggml_type_name(ggml_type(type)); known && !strcasecmp(known, name)) return ggml_type(type);
    fail("unknown weight type");
}

static ggml_tensor *layer(ggml_context *ctx, ggml_cgraph *graph, ggml_tensor *router, Weights w, int topk, ggml_tensor *x) {
    const int hidden = x->ne[0], tokens = x->ne[1];
    ggml_tensor *scores = ggml_soft_max(ctx, ggml_mul_mat(ctx, router, x));
    ggml_tensor *ids = top_k(ctx, scores, topk);
    ggml_tensor *mix = ggml_get_rows(ctx, ggml_reshape_3d(ctx, scores, 1, router->ne[1], tokens), ids);
    mix = ggml_reshape_2d(ctx, mix, topk, tokens);
    mix = ggml_reshape_3d(ctx, ggml_div(ctx, mix, ggml_sum_rows(ctx, mix)), 1, topk, tokens);
    ggml_build_forward_expand(graph, mix);
    ggml_tensor *sum = mixed_experts(ctx, w, ggml_reshape_3d(ctx, x, hidden, 1, tokens), ids, mix);
    ggml_build_forward_expand(graph, sum);
    return sum;
}

int main(int argc, char **argv) {
    if (argc != 10) fail("usage: ggml_layer FOLDER THREADS COPIES HIDDEN WIDTH EXPERTS TOPK TYPE plain|repack");
    const std::filesystem::path folder = argv[1];
    const int hidden = atoi(argv[4]), width = atoi(argv[5]), experts = atoi(argv[6]), topk = atoi(argv[7]);
    const ggml_type type = type_named(argv[8]);
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, atoi(argv[2]));
    ggml_backend_buffer_type_t plain = ggml_backend_cpu_buffer_type();

    const auto sample = [&](const char *name, int cols) {
        return strcmp(argv[9], "repack") ? matrix(plain, type, cols, folder / name) : repacked(backend, type, cols, folder / name);
    };
    const Weights samples{sample("gate", hidden), sample("up", hidden), sample("down", width)};
    std::vector<Weights> copies(atoi(argv[3]));
    for (Weights &w : copies) w = {repeated(samples.gate, experts, width), repeated(samples.up, experts, width), repeated(samples.down, experts, hidden)};
    ggml_tensor *router = matrix(plain, GGML_TYPE_F32, hidden, folder / "router"), *input = matrix(plain, GGML_TYPE_F32, hidden, folder / "input");
    ggml_gallocr_t scratch = ggml_gallocr_new(plain);
    puts("ready");

    // One graph holds all the calls, as it would hold a model's layers.
    for (int tokens, first, calls; fflush(stdout), scanf("%d %d %d", &tokens, &first, &calls) == 3;) {
        const size_t nodes = calls * (32 + 2 * topk) + 3 * copies.size();
        ggml_context *ctx = ggml_init({nodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(nodes, false), nullptr, true});
        ggml_cgraph *graph = ggml_new_graph_custom(ctx, nodes, false);
        ggml_tensor *result = nullptr;
        for (int call = first; call < first + calls; call++) {
            const int at = call % (input->ne[1] / tokens) * tokens;
            ggml_tensor *x = ggml_view_2d(ctx, input, hidden, tokens, input->nb[1], at * input->nb[1]);
            result = layer(ctx, graph, router, copies[call % copies.size()], topk, x);
            ggml_set_output(result);
        }
        if (!ggml_gallocr_alloc_graph(scratch, graph)) fail("out of memory");
        const auto start = std::chrono::steady_clock::now();
        if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) fail("the graph failed");
        printf("%.1f", std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / calls);
        for (int i = 0; i < hidden; i++) printf(" %g", static_cast<float *>(result->data)[(tokens - 1) * hidden + i]);
        puts("");
        ggml_free(ctx);
    }
}
