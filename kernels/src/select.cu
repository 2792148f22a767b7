// From logits to slots: the rule that package router describes, then the masks. A warp for each token.
#include "mask.cuh"

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Keys are ordered as their values are. Key 0, which NaN gets, takes no part in a choice.
INLINE uint32_t key_of(float value) {
    uint32_t bits = __float_as_uint(__fadd_rn(value, 0));  // -0 becomes +0
    return isnan(value) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000;
}
INLINE float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// Takes the largest keys one by one, the lower index first among equals, and clears them.
// Lane i alone touches the keys whose index is i mod 32.
struct Ranking {
    uint32_t* keys;
    int count;
    uint32_t best;
    int best_index;

    INLINE Ranking(uint32_t* keys, int count) : keys(keys), count(count) { scan(); }

    INLINE void scan() {
        best = 0;
#pragma unroll 4
        for (int i = lane_id(); i < count; i += 32)
            if (keys[i] > best) best = keys[i], best_index = i;
    }

    // Returns -1 once there is none left.
    INLINE int take() {
        uint32_t top = __reduce_max_sync(kAllLanes, best);
        if (top == 0) return kSkip;
        int index = __reduce_min_sync(kAllLanes, best == top ? best_index : count);
        if (index % 32 == lane_id()) keys[index] = 0, scan();
        return index;
    }
};

// One warp's shared memory.
struct Tables {
    float* scores;     // [widest]
    uint32_t* keys;    // [widest]
    int* ids;          // [top_k]
    float* weights;    // [top_k]
    uint32_t* merits;  // [groups]
};

INLINE void score(const Pool& pool, const float* logits, const float* bias, const Tables& t) {
    const int lane = lane_id();
    float top = -INFINITY, sum = 0;
#pragma unroll 4
    for (int e = lane; e < pool.experts; e += 32) {
        top = fmaxf(top, t.scores[e] = logits[e]);
        t.keys[e] = __float_as_uint(bias[e]);
    }
    if (pool.score == kSoftmax) {
        top = warp_max(top);
#pragma unroll 4
        for (int e = lane; e < pool.experts; e += 32) sum += t.scores[e] = expf(t.scores[e] - top);
        sum = warp_sum(sum);
    }
#pragma unroll 2
    for (int e = lane; e < pool.experts; e += 32) {
        float s = t.scores[e];
        if (pool.score == kSoftmax) s /= sum;
        else if (pool.score == kSigmoid) s = sigmoid(s);
        else if (pool.score == kSqrtSoftplus) s = sqrtf(s > 20 ? s : log1pf(expf(s)));
        t.scores[e] = s;
        t.keys[e] = key_of(__fadd_rn(s, __uint_as_float(t.keys[e])));
    }
}

INLINE void drop_groups(const Pool& pool, const Tables& t) {
    const int size = pool.experts / pool.groups;
    __syncwarp();
    for (int group = lane_id(); group < pool.groups; group += 32) {
        uint32_t best = 0, second = 0;
        for (int i = 0; i < size; i++) {
            uint32_t key = t.keys[group * size + i];
            second = max(second, min(best, key));
            best = max(best, key);
        }
        if (pool.group_top == 2 && second) best = max(key_of(value_of(best) + value_of(second)), key_of(-INFINITY));
        t.merits[group] = best;
    }
    Ranking groups(t.merits, pool.groups);
    for (int i = 0; i < pool.keep_groups; i++) groups.take();
    __syncwarp();
    for (int e = lane_id(); e < pool.experts; e += 32)
        if (t.merits[e / size]) t.keys[e] = 0;
}

// Turns the scores of the first `filled` slots into weights.
INLINE void weigh(const Pool& pool, int filled, const Tables& t) {
    const int lane = lane_id();
    float top = -INFINITY, sum = 0;
    if (pool.normalize == kSoftmaxOfChosen) {
        for (int s = lane; s < filled; s += 32) top = fmaxf(top, t.weights[s]);
        top = warp_max(top);
        for (int s = lane; s < filled; s += 32) t.weights[s] = expf(t.weights[s] - top);
    }
    for (int s = lane; s < filled; s += 32) sum += t.weights[s];
    sum = warp_sum(sum);
    if (pool.normalize == kSumAtLeast) sum = max_nan(sum, pool.epsilon);
    if (pool.normalize == kSumPlus) sum += pool.epsilon;

    top = -INFINITY;
    for (int s = lane; s < filled; s += 32) {
        float w = t.weights[s];
        if (pool.normalize == kSigmoidOfChosen) w = sigmoid(w);
        else if (pool.normalize != kUnnormalized) w = sum == 0 ? 0 : w / sum;
        top = fmaxf(top, t.weights[s] = w * pool.scale);
    }
    if (pool.min_share == 0) return;
    const float least = pool.min_share * warp_max(top);
    for (int s = lane; s < filled; s += 32)
        if (s >= pool.min_slots && t.weights[s] < least) t.ids[s] = kSkip, t.weights[s] = 0;
}

// Fills the first slots of t.ids and t.weights, and returns how many. Lane i owns the slots i mod 32.
INLINE int choose(const SelectParams& p, const Pool& pool, int token, const Tables& t) {
    const float* logits = p.given_logits.data ? &p.given_logits.at<float>(token) : &p.own_logits.at<float>(token, pool.first);
    score(pool, logits, p.bias + pool.first, t);
    if (pool.keep_groups < pool.groups) drop_groups(pool, t);
    __syncwarp();
    Ranking experts(t.keys, pool.experts);
    int filled = 0;
    for (int e; filled < p.top_k && (e = experts.take()) != kSkip; filled++)
        if (filled % 32 == lane_id()) t.ids[filled] = pool.first + e, t.weights[filled] = t.scores[e];
    if (filled < p.top_k && lane_id() == 0) atomicAdd(&p.status->unfilled, 1);
    weigh(pool, filled, t);
    return filled;
}

// Each bank sees the ids behind its own mask, and exactly one of them keeps an id.
INLINE int work_of(const SelectParams& p, int id) {
    int work = kSkip;
    for (int b = 0; b < p.bank_count; b++) {
        Bank bank = p.banks[b];
        int local = mask_range(id, bank.lo, bank.hi);
        if (local != kSkip) work = bank.first == kIdentity ? kIdentity : bank.first + local;
    }
    return work;
}

INLINE void assign(const SelectParams& p, int token, int slot, int work, float weight, bool on_input) {
    int i = token * p.slots.per_token + slot;
    p.slots.work[i] = work;
    p.mix[i] = on_input ? 1 : weight;
    if (p.slot_scale) p.slot_scale[i] = on_input ? weight : 1;
}

KERNEL __launch_bounds__(256) select_experts(const __grid_constant__ SelectParams p) {
    extern __shared__ uint32_t memory[];
    const int lane = lane_id(), token = blockIdx.x * (blockDim.x / 32) + warp_id(), place = p.first_token + token;
    Pool pool = p.pools[0];
    if (blockIdx.x == 0) {
        for (int id = threadIdx.x * 32; id < p.id_count; id += blockDim.x * 32) prefetch_l2(p.bias + id);
        if (p.banks) prefetch_l2(p.banks);
    }
    wait_for_previous_kernel();
    if (token >= p.slots.tokens) return;

    uint32_t* own = memory + warp_id() * p.words_per_warp;
    uint32_t* chosen = own + 2 * p.widest;
    const Tables t = {reinterpret_cast<float*>(own), own + p.widest, reinterpret_cast<int*>(chosen),
                      reinterpret_cast<float*>(chosen + p.top_k), chosen + 2 * p.top_k};
    // Replayed ids are checked even for padding: a mask must not hide a bad id.
    const bool kept = !p.keep.data || p.keep.at<int>(token), replay = p.replay_ids.data;
    const int type = (kept || replay) && p.types.data ? p.types.at<int>(token) : 0;
    if (type < 0 && lane == 0) report(p.status, kBadTokenType, place, 0, type, 0, 0);
    if (type > 0) pool = p.pools[min(type, p.pool_count - 1)];

    const int filled = type < 0 ? 0 : replay ? p.top_k : kept ? choose(p, pool, token, t) : 0;
    for (int s = lane; s < p.top_k; s += 32) {
        int id = kSkip;
        float weight = 0;
        if (s < filled) {
            id = replay ? checked(p.status, kBadID, place, s, p.replay_ids.at<int>(token, s), pool.first, pool.first + pool.experts) : t.ids[s];
            weight = replay ? p.replay_weights.at<float>(token, s) : t.weights[s];
        }
        if (!kept) id = kSkip, weight = 0;
        id = mask_table(p.status, p.table, place, s, id, p.id_count);
        if (p.ids.data) p.ids.at<int>(token, s) = id;
        if (p.weights.data) p.weights.at<float>(token, s) = weight;
        if (p.slots.work) {
            int work = work_of(p, id);
            assign(p, token, s, work, weight, p.slot_scale && work != kIdentity);
        }
    }
    if (p.slots.per_token > p.top_k && lane == 0) {
        float weight = p.shared_gated ? sigmoid(p.own_logits.at<float>(token, p.id_count)) : 1;
        assign(p, token, p.top_k, kept ? p.shared : kSkip, weight, false);
    }
}
