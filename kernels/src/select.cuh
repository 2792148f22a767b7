// From logits to slots: the rule that package router describes, then the masks. A warp for each token.
#pragma once
#include <type_traits>

#include "mask.cuh"

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Keys are ordered as their values are. Key 0, which NaN gets, takes no part in a choice.
INLINE uint32_t key_of(float value) {
    uint32_t bits = __float_as_uint(__fadd_rn(value, 0));  // -0 becomes +0
    return isnan(value) ? 0 : bits ^ (int(bits) >> 31 | 0x80000000);
}
INLINE float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// One warp's shared memory. Only the first three are needed while the candidates fit in registers.
struct Tables {
    int* ids;          // [top_k]
    float* weights;    // [top_k]
    uint4* finalists;  // [32]
    float* scores;     // [widest]
    uint32_t* keys;    // [widest]
    uint32_t* merits;  // [groups]
};

// Tables of p.words_per_warp words.
INLINE Tables tables_at(uint32_t* words, const SelectParams& p) {
    uint32_t *slots = words + 128, *candidates = slots + 2 * p.top_k;
    return {reinterpret_cast<int*>(slots),        reinterpret_cast<float*>(slots + p.top_k), reinterpret_cast<uint4*>(words),
            reinterpret_cast<float*>(candidates), candidates + p.widest,                     candidates + 2 * p.widest};
}

// A warp that routes a token. Several blocks may route the same one if only one publishes.
struct Chooser {
    int token;
    const float* own_logits;  // the token's
    Tables tables;
    bool publishes, weighs;  // the first needs the second
};

template <int kSlots> struct Choice {
    int ids[kSlots];
    float weights[kSlots];
    uint4 finalists[32];

    INLINE Tables tables() { return {ids, weights, finalists}; }
};

// The candidates of a choice, of which lane i has those whose index is i mod 32. A lone warp runs each
// instruction at its full latency, so the usual numbers of them are kept in registers.
template <int kPerLane> struct InRegisters {
    int count;
    float scores[kPerLane];
    uint32_t keys[kPerLane];

    template <class Visit> INLINE void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < kPerLane; i++) visit(32 * i + lane_id(), 32 * i + lane_id() < count, scores[i], keys[i]);
    }
    template <class Visit> INLINE void each_together(Visit visit) {
        each([&](int i, bool, float score, uint32_t key) { visit(i, score, key); });
    }
};

struct InMemory {
    int count;
    float* scores;
    uint32_t* keys;

    template <class Visit> INLINE void each(Visit visit) {
#pragma unroll 4
        for (int i = lane_id(); i < count; i += 32) visit(i, true, scores[i], keys[i]);
    }
    // Every lane makes every visit; past the end, with key 0.
    template <class Visit> INLINE void each_together(Visit visit) {
#pragma unroll 4
        for (int i = lane_id(); i - lane_id() < count; i += 32) visit(i, i < count ? scores[i] : 0, i < count ? keys[i] : 0);
    }
};

// Takes up to `wanted` of the largest keys, the lower index first among equals, and clears them. The lane
// that had each one calls took(place, index, score). Returns how many there were.
template <class Candidates, class Took> INLINE int take_best(Candidates& candidates, int wanted, Took took) {
    int place = 0;
    for (int last = -1;; place++) {
        uint32_t best = 0;
        int index = 0;
        float best_score = 0;
        candidates.each([&](int i, bool, float& score, uint32_t& key) {
            if (i == last) key = 0;
            if (key > best) best = key, index = i, best_score = score;
        });
        const uint32_t top = __reduce_max_sync(kAllLanes, best);
        if (top == 0 || place == wanted) return place;
        last = __reduce_min_sync(kAllLanes, best == top ? index : INT32_MAX);
        if (last % 32 == lane_id()) took(place, last, best_score);
    }
}

// The same, much sooner among many, but without clearing. If so many lanes have a key of some size, no smaller key can win.
// The few that remain are ranked by counting. Returns -1, having done nothing, if they are more than a warp.
template <class Candidates, class Took> INLINE int rank_best(Candidates& candidates, int wanted, uint4* finalists, Took took) {
    const int lane = lane_id();
    uint32_t own = 0, least = 0;
    candidates.each([&](int, bool, float&, uint32_t& key) { own = max(own, key); });
    for (int i = 0; i < min(wanted, 33); i++) {
        least = __reduce_max_sync(kAllLanes, own);
        own = own == least ? 0 : own;
    }
    least = max(least, 1);
    int count = 0;
    candidates.each_together([&](int i, float score, uint32_t key) {
        const unsigned passed = __ballot_sync(kAllLanes, key >= least);
        if (const int place = count + __popc(passed & (1u << lane) - 1); key >= least && place < 32) finalists[place] = {key, uint32_t(i), __float_as_uint(score)};
        count += __popc(passed);
    });
    if (count > 32) return -1;
    __syncwarp();
    const uint4 mine = lane < count ? finalists[lane] : uint4{};
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < count; other++) place += __shfl_sync(kAllLanes, mine.x, other) > mine.x - (other < lane);  // they stand by index
    if (lane < count && place < wanted) took(place, mine.y, __uint_as_float(mine.z));
    return min(count, wanted);
}

template <class Candidates> INLINE void score(const Pool& pool, const float* logits, const float* bias, Candidates& c) {
    float top = -INFINITY, sum = 0;
    c.each([&](int e, bool real, float& score, uint32_t& key) {
        score = real ? logits[e] : -INFINITY, key = __float_as_uint(real ? bias[e] : NAN);
        top = fmaxf(top, score);
    });
    if (pool.score == kSoftmax) {
        top = value_of(__reduce_max_sync(kAllLanes, key_of(top)));
        c.each([&](int, bool, float& score, uint32_t&) { sum += score = expf(score - top); });
        sum = 1 / warp_sum(sum);
        c.each([&](int, bool, float& score, uint32_t&) { score *= sum; });
    } else if (pool.score == kSigmoid) {
        c.each([&](int, bool, float& score, uint32_t&) { score = sigmoid(score); });
    } else if constexpr (std::is_same_v<Candidates, InMemory>) {
        if (pool.score == kSqrtSoftplus) c.each([&](int, bool, float& score, uint32_t&) { score = sqrtf(score > 20 ? score : log1pf(expf(score))); });
    }
    c.each([&](int, bool, float& score, uint32_t& key) { key = key_of(__fadd_rn(score, __uint_as_float(key))); });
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
    InMemory groups = {pool.groups, t.scores, t.merits};
    take_best(groups, pool.keep_groups, [](int, int, float) {});
    __syncwarp();
    for (int e = lane_id(); e < pool.experts; e += 32)
        if (t.merits[e / size]) t.keys[e] = 0;
}

// Turns the scores of the first `filled` slots into weights. Lane i has the slots i mod 32.
INLINE void weigh(const Pool& pool, int filled, const Tables& t) {
    auto each = [&](auto visit) {
#pragma unroll 1
        for (int s = lane_id(); s < filled; s += 32) visit(s, t.weights[s]);
    };
    float top = -INFINITY, sum = 0;
    if (pool.normalize == kSoftmaxOfChosen) {
        each([&](int, float& w) { top = fmaxf(top, w); });
        top = warp_max(top);
        each([&](int, float& w) { w = top == -INFINITY ? 0 : expf(w - top); });
    }
    each([&](int, float& w) { sum += w; });
    sum = warp_sum(sum);
    if (pool.normalize == kSumAtLeast) sum = max_nan(sum, pool.epsilon);
    if (pool.normalize == kSumPlus) sum += pool.epsilon;

    top = -INFINITY;
    each([&](int, float& w) {
        if (pool.normalize == kSigmoidOfChosen) w = sigmoid(w);
        else if (pool.normalize != kUnnormalized) w = sum == 0 ? 0 : w / sum;
        top = fmaxf(top, w *= pool.scale);
    });
    if (pool.min_share == 0) return;
    const float least = pool.min_share * warp_max(top);
    each([&](int s, float& w) {
        if (s >= pool.min_slots && w < least) t.ids[s] = kSkip, w = 0;
    });
}

// Fills the first slots of t.ids with experts and of t.weights with their scores, and returns how many.
// kAnyRule: the tables have room for the candidates.
template <bool kAnyRule> INLINE int choose(const SelectParams& p, const Pool& pool, const Chooser& chooser) {
    const Tables& t = chooser.tables;
    const float* logits = p.given_logits.data ? &p.given_logits.at<float>(chooser.token) : chooser.own_logits + pool.first;
    auto among = [&](auto candidates, bool grouped) {
        score(pool, logits, p.bias + pool.first, candidates);
        if (grouped) drop_groups(pool, t);
        auto took = [&](int place, int e, float score) { t.ids[place] = pool.first + e, t.weights[place] = score; };
        const int filled = std::is_same_v<decltype(candidates), InRegisters<4>> ? -1 : rank_best(candidates, p.top_k, t.finalists, took);
        return filled >= 0 ? filled : take_best(candidates, p.top_k, took);
    };
    if (kAnyRule && !p.in_registers) return among(InMemory{pool.experts, t.scores, t.keys}, pool.keep_groups < pool.groups);
    return pool.experts <= 128 ? among(InRegisters<4>{pool.experts}, false) : among(InRegisters<12>{pool.experts}, false);
}

// What can be read while the previous kernel runs: the first pool and banks, which are all that most layers have.
struct RouterConstants {
    Pool pool;
    Bank banks[2];

    RouterConstants() = default;
    INLINE RouterConstants(const SelectParams& p) {
        if (!p.pools) return;
        pool = p.pools[0];
        if (p.banks) banks[0] = p.banks[0], banks[1] = p.banks[p.bank_count > 1];
        if (blockIdx.x == 0 && 16 * threadIdx.x < p.id_count) prefetch_l2(p.bias + 16 * threadIdx.x);
    }

    // Each bank sees the ids behind its own mask, and exactly one of them keeps an id.
    INLINE int work_of(const SelectParams& p, int id) const {
        int work = kSkip;
        auto offer = [&](const Bank& bank) {
            const int local = mask_range(id, bank.lo, bank.hi);
            if (local != kSkip) work = bank.first == kIdentity ? kIdentity : bank.first + local;
        };
        offer(banks[0]), offer(banks[1]);
#pragma unroll 1
        for (int b = 2; b < p.bank_count; b++) offer(p.banks[b]);
        return work;
    }
};

// Fills one token's slots. It calls assigned(slot, work, weight) for those of a fused layer.
template <bool kAnyRule, class Assigned>
INLINE void select_token(const SelectParams& p, const RouterConstants& constants, const Chooser& chooser, Assigned assigned) {
    const Tables& t = chooser.tables;
    const bool publish = chooser.publishes;
    const int lane = lane_id(), token = chooser.token, place = p.first_token + token;
    Status* status = publish ? p.status : nullptr;
    // Replayed ids are checked even for padding: a mask must not hide a bad id.
    const bool kept = !p.keep.data || p.keep.at<int>(token), replay = p.replay_ids.data;
    const int type = (kept || replay) && p.types.data ? p.types.at<int>(token) : 0;
    if (type < 0 && lane == 0) report(status, kBadTokenType, place, 0, type, 0, 0);
    const Pool pool = type > 0 ? p.pools[min(type, p.pool_count - 1)] : constants.pool;

    int filled = type >= 0 && replay ? p.top_k : 0;
    if (type >= 0 && !replay && kept) {
        filled = choose<kAnyRule>(p, pool, chooser);
        __syncwarp();
        if (chooser.weighs || pool.min_share > 0) weigh(pool, filled, t);
        if (publish && filled < p.top_k && lane == 0) atomicAdd(&status->unfilled, 1);
    }
    auto assign = [&](int slot, int work, float weight, bool on_input) {
        const int i = token * p.slots.per_token + slot;
        assigned(i, work, weight);
        if (!publish) return;
        p.slots.work[i] = work;
        p.mix[i] = on_input ? 1 : weight;
        if (p.slot_scale) p.slot_scale[i] = on_input ? weight : 1;
    };
#pragma unroll 1
    for (int s = lane; s < p.top_k; s += 32) {
        int id = kSkip;
        float weight = 0;
        if (s < filled) {
            id = replay ? checked(status, kBadID, place, s, p.replay_ids.at<int>(token, s), pool.first, pool.first + pool.experts) : t.ids[s];
            weight = replay ? p.replay_weights.at<float>(token, s) : t.weights[s];
        }
        if (!kept) id = kSkip, weight = 0;
        id = mask_table(status, p.table, place, s, id, p.id_count);
        if (p.ids.data && publish) p.ids.at<int>(token, s) = id;
        if (p.weights.data && publish) p.weights.at<float>(token, s) = weight;
        if (p.slots.work) {
            const int work = constants.work_of(p, id);
            assign(s, work, weight, p.slot_scale && work != kIdentity);
        }
    }
    if (p.slots.per_token > p.top_k && lane == 0)
        assign(p.top_k, kept ? p.shared : kSkip, p.shared_gated && chooser.weighs ? sigmoid(chooser.own_logits[p.id_count]) : 1, false);
}
