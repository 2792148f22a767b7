// The structs that the host fills in. cuda/params.go mirrors them, and a test compares the sizes
// asserted here with Go's. Each kernel takes one of the *Params by value.
#pragma once
#include <cstdint>

enum Type : int32_t { kE4M3 = -1, kF32 = 1, kF16, kBF16 };  // no View has the first

// Rows of a buffer: row r of token t starts at data + t·outer + r·inner. Null data means absent.
struct View {
    char* data;
    int64_t outer, inner;  // bytes
    Type type;
    int32_t aligned;  // every row starts on 16 bytes

    __device__ char* row(int token, int r = 0) const { return data + token * outer + r * inner; }
    template <class T> __device__ T& at(int token, int column = 0) const {
        return reinterpret_cast<T*>(row(token))[column];
    }
};
static_assert(sizeof(View) == 32);

// One projection of one expert: row-major, or packed (packed.cuh). On the tensor-core paths rows start on
// 16 bytes, and can be read up to a multiple of 8 columns, where they hold zeros.
struct alignas(64) Matrix {
    uint64_t tensor_map[16];
    const char* data;
    const float* bias;  // or null
    int64_t pitch;      // bytes from one row to the next, or from one packed tile to the next
    int32_t rows, cols;
    Type type;
    float factor;  // on every weight
};
static_assert(sizeof(Matrix) == 192);

// What a stream keeps for its next synchronisation.
enum Fault : uint32_t { kNoFault, kBadID, kBadTableEntry, kBadTokenType };
struct Status {
    uint32_t fault;
    int32_t token, slot, value, lo, hi;
    unsigned long long unfilled;
};
static_assert(sizeof(Status) == 32);

// What each slot of a batch does: an expert with weights, counted over all the banks, or one of these.
constexpr int kSkip = -1, kIdentity = -2;
struct Slots {
    int32_t* work;  // [tokens, per_token]; for a MulMatID, the caller's ids if they are dense
    int32_t tokens, per_token;
    int32_t lo, hi;  // the experts of this launch; its tables of matrices start at lo

    __device__ int count() const { return tokens * per_token; }
};
static_assert(sizeof(Slots) == 24);

struct Activation {
    float alpha, limit, offset;
};

// For each slot (t, s) with work e, and v = scale · in[t][s mod rows_per_token]:
//   out[t][s] = first[e]·v + bias                                 without second
//   out[t][s] = activation(first[e]·v + bias, second[e]·v + bias)  with it
// On the tensor-core paths `in` has the format's operand type and is padded as the weights are, and a gated
// `out` is BF16 and gets that padding.
struct Product {
    const Matrix *first, *second;
    const uint4* codebook;  // if their format has one
    View in, out;
    const float* row_scale;   // [tokens, rows_per_token] or null; a factor of scale
    const float* slot_scale;  // [tokens, per_token] or null; the other factor
    int32_t rows_per_token;
    Activation activation;
};
static_assert(sizeof(Product) == 120);

// The slots of one expert, which the work list keeps together.
struct alignas(16) Run {
    int32_t expert, first_slot, slots, first_tile;
    int32_t first_item[2], end_item[2];  // for each product
};
static_assert(sizeof(Run) == 32);

struct ListHeader {
    int32_t runs, items[2];
    int32_t claimed[2];  // by the launch that starts with each product
};
static_assert(sizeof(ListHeader) == 20);

// A run is cut into tiles of at most tile_slots; an item is one tile times tile_rows rows of weights.
struct WorkList {
    ListHeader* header;
    Run* runs;
    int32_t* order;     // the computed slots, run by run
    int32_t* finished;  // for each tile, its items of the first product that are complete
    int32_t tile_slots, tile_rows;
};
static_assert(sizeof(WorkList) == 40);

// One product, or two of which the second reads what the first writes.
struct GroupedParams {
    Slots slots;
    WorkList list;
    Product products[2];
    int32_t begin, end;  // the products of this launch
};
static_assert(sizeof(GroupedParams) == 312);

struct PlanParams {
    GroupedParams grouped;
    int32_t* counts;  // [blocks, experts], if there are several blocks
    int32_t experts, slots_per_block;
    int32_t last_leads;  // the last expert's run comes first
};
static_assert(sizeof(PlanParams) == 336);

// out[t] (+)= Σ_s weights[t][s] · rows[t][s mod rows_per_token], over slots whose id is not negative.
// If identity is present, slots whose id is kIdentity take identity[t].
struct CombineParams {
    View out, rows, identity, ids, weights;
    int32_t tokens, slots, rows_per_token, width, accumulate;
    int32_t spent_bytes;  // if not 0, nothing reads `rows` again, nor so many bytes of each row of `spent`
    View spent;
};
static_assert(sizeof(CombineParams) == 216);

struct LogitsParams {
    // [terms, rows padded to 128, hidden padded to 32]: BF16 terms, largest first. For logits.cu, each 16 bytes of
    // rows g and g + 8 of a tile are interleaved word by word, as mma takes them.
    const uint16_t* weights;
    const float* bias;  // [rows]
    float* logits;  // [tokens, rows]
    View in;
    int32_t tokens, rows, hidden, terms;
};
static_assert(sizeof(LogitsParams) == 72);

enum Score : int32_t { kSoftmax, kSigmoid, kLogit, kSqrtSoftplus };
enum Normalize : int32_t { kUnnormalized, kSumAtLeast, kSumPlus, kSoftmaxOfChosen, kSigmoidOfChosen };
struct alignas(16) Pool {
    int32_t first, experts;
    Score score;
    Normalize normalize;
    int32_t groups, keep_groups, group_top, min_slots;
    float epsilon, scale, min_share;
};
static_assert(sizeof(Pool) == 48);

struct alignas(16) Bank {
    int32_t lo, hi;
    int32_t first;  // the index of its first matrices, or kIdentity
};
static_assert(sizeof(Bank) == 16);

struct SelectParams {
    const Pool* pools;
    const float* bias;  // for each id; NaN bans it
    const int32_t* table;
    Status* status;
    View own_logits;    // a column for each id, then the shared expert's gate
    View given_logits;  // from the first id of the token's pool
    View replay_ids, replay_weights, types, keep;
    View ids, weights;
    // The rest serves a fused layer, whose slots end with the shared expert's, if it has one.
    const Bank* banks;
    Slots slots;
    float* mix;         // weights on the experts' outputs
    float* slot_scale;  // weights on their inputs, or null
    int32_t bank_count, shared, shared_gated;
    int32_t pool_count, id_count, top_k;
    int32_t widest, words_per_warp, first_token;
    int32_t in_registers;  // no pool has groups, more than 384 experts, or the score kSqrtSoftplus
};
static_assert(sizeof(SelectParams) == 376);

struct FewParams {
    Slots slots;
    Product product;
    SelectParams select;       // if it has pools, the kernel fills the slots itself
    int32_t parts, part_cols;  // how the columns of a tile are cut into jobs
};
static_assert(sizeof(FewParams) == 528);

// The product's rows go straight into the sum: product.out and sum.rows are unused.
struct FewSumParams {
    FewParams few;
    CombineParams sum;
};
static_assert(sizeof(FewSumParams) == 744);

// Where the blocks of a launch meet. A stream has one, which is all zeros between launches.
struct Board {
    alignas(128) uint32_t roll;
    alignas(128) uint32_t meeting;
    alignas(128) uint32_t logits[6][1024];
};
static_assert(sizeof(Board) == 24832);

// A whole layer. Its input is that of the logits, which have no rows if routing does not need them.
struct LayerParams {
    SelectParams select;
    LogitsParams logits;
    const Matrix* matrices[3];  // gate, up and down
    Board* board;
    View hidden, out;
    Activation activation;
    int32_t accumulate, ring_rows;
};
static_assert(sizeof(LayerParams) == 568);

struct MaskParams {
    View in, out, keep;
    const int32_t* table;
    Status* status;
    int32_t tokens, slots, experts, lo, hi, first_token;
};
static_assert(sizeof(MaskParams) == 136);

struct CapacityParams {
    View ids;
    Slots mirror;     // work, if not null, loses the same slots
    int32_t* served;  // for each id, in earlier parts of the batch; or null
    int32_t slots, capacity, first_token;
};
static_assert(sizeof(CapacityParams) == 80);

struct ZeroParams {
    View ids, out;
    Status* status;
    int32_t tokens, slots, experts, width, first_token, behind_plan;
};
static_assert(sizeof(ZeroParams) == 96);

struct StageParams {
    Slots slots;
    const Matrix* readers;  // their columns give the length of each row
    View in, out;
    float* row_scale;  // for F16 and E4M3
    int32_t rows_per_token;
};
static_assert(sizeof(StageParams) == 112);

struct ActivateParams {
    View out, gate, up, scale;
    int32_t tokens, slots, width;
    Activation activation;
};
static_assert(sizeof(ActivateParams) == 152);

struct PackParams {
    const uint8_t* from;
    uint32_t* to;
    int64_t pitch;
    View scales, offsets;  // a row for each block_rows rows, and a value for each block_cols columns
    int32_t rows, cols, block_rows, block_cols;
    float factor;  // the matrix's own, which its scales leave out
};
static_assert(sizeof(PackParams) == 112);
