// How one warp finds the largest few of many values.
#pragma once
#include "ptx/portable.cuh"

// Keys are ordered as their values are. Key 0, which NaN gets, takes no part in a choice.
INLINE uint32_t key_of(float value) {
    uint32_t bits = __float_as_uint(__fadd_rn(value, 0));  // -0 becomes +0
    return isnan(value) ? 0 : bits ^ (int(bits) >> 31 | 0x80000000);
}
INLINE float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// The candidates of a choice, of which lane i has those whose index is i mod 32. A lone warp runs each
// instruction at its full latency, so the usual numbers of them are kept in registers.
template <int kPerLane> struct InRegisters {
    int count;
    float scores[kPerLane];
    uint32_t keys[kPerLane];

    template <class Visit> INLINE void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < kPerLane; i++) {
            if (i >= 8 && i % 4 == 0 && count <= 32 * i) break;
            visit(32 * i + lane_id(), 32 * i + lane_id() < count, scores[i], keys[i]);
        }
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
    // As each, but all lanes make the same number of calls. Those past the end get key 0.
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

// Does what take_best does, but is faster among many candidates and clears no key. It finds a threshold that the best
// keys of at least `wanted` lanes reach, so that no smaller key can win. The candidates that reach it are the finalists,
// and each counts how many others beat it. Returns -1, having taken nothing, if there are more than 32 finalists.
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
    for (int other = 0; other < count; other++) place += __shfl_sync(kAllLanes, mine.x, other) > mine.x - (other < lane);  // the lower index wins a tie
    if (lane < count && place < wanted) took(place, mine.y, __uint_as_float(mine.z));
    return min(count, wanted);
}
