// A whole layer of 16-bit weights for a few tokens on Hopper. With no gap between kernels, memory idles only while
// experts are chosen. The file that includes this one defines kAnyLayer.
//
// The blocks that start in time are the team (roll_call.cuh), and each takes a share of the rows of three products:
//
//   logits       which it posts on the board; every block then reads them all, and chooses the experts for itself
//   gate and up  a share of the channels of all the chosen experts, each of which is read once
//   down         a share of the output's channels, for every expert
//
// Down reads what all the blocks wrote in the second step, so the team has a barrier there, called the meeting.
// Down's weights are copied without waiting for it.
//
//   warps 0-7   multiply, and write the results
//   warps 8-10  copy weights into the ring
//   warp 11     copies input rows into the ring, and waits at the meeting
//
// A row's sum does not depend on the shares, and experts are added in the order of their numbers, so a token's bits
// depend neither on the team's size nor on the other tokens.
#pragma once
#include "epilogue/activation.cuh"
#include "products/strips.cuh"
#include "route/logits.cuh"
#include "schedule/visits.cuh"

constexpr int kWarps = kStripWarps + kWeightWarps + 1;
static_assert(32 * kWarps == kOneLaunchThreads);

INLINE bool is_ungated(const LayerParams& p) { return kAnyLayer && p.ungated; }
INLINE Type input_type(const LayerParams& p) { return kAnyLayer ? p.logits.in.type : kBF16; }
INLINE bool has_f16_weights(const LayerParams& p) { return kAnyLayer && p.weight_type == kF16; }
// An input of the weights' own type goes into the ring as it is, and any other as BF16. The hidden rows are always BF16.
INLINE bool keeps_f16_input(const LayerParams& p) { return has_f16_weights(p) && input_type(p) == kF16; }

// A block's share of the output's channels, in the fewest equal groups that strips can hold.
struct Outputs {
    int first, end, size;

    Outputs() = default;
    INLINE Outputs(int2 share) : first(share.x), end(share.y), size(end > first ? ceil_div(end - first, ceil_div(end - first, kStripRows)) : 1) {}

    template <class Visit> INLINE void each(Visit visit) const {
#pragma unroll 1
        for (int at = first; at < end; at += size) visit(at, min(size, end - at));
    }
};

struct Shared {
    StripTotals totals;
    Visits visits;
    TurnBarriers barriers;
    Team team;
    Outputs outputs;
    Barrier met;
};
static_assert(sizeof(Shared) <= kOneLaunchFixedBytes && kSpans == kStripWarps && kWarps == 2 * kOneLaunchTokens);

// A strip of the first product has up to 8 rows of the gate and then the same rows of up, or up to 16 of an ungated expert.
template <class Visit> INLINE void each_first_strip(const LayerParams& p, const Visits& visits, Visit visit) {
    const Visits::Share share = visits.share;
#pragma unroll 1
    for (int channel = share.first, index = visits.first; channel < share.end;) {
        const ExpertVisit& v = visits.experts[index];
        const Counts counts = v.counts;
        const int first = channel - counts.first_channel, count = min(min(share.end - channel, counts.width - first), is_ungated(p) ? 16 : 8);
        visit(Strip{is_ungated(p) ? count : 2 * count, p.logits.hidden, counts.tokens}, v, first, count);
        channel += count, index += first + count == counts.width;
    }
}

template <class Visit> INLINE void each_down_strip(const Visits& visits, int count, Visit visit) {
    const ExpertVisit* const end = visits.experts + visits.share.visits;
#pragma unroll 1
    for (const ExpertVisit* v = visits.experts; v < end; v++) {
        const Counts counts = v->counts;
        visit(Strip{count, counts.width, counts.tokens}, *v, counts.first_row);
    }
}

INLINE void bring_weights(const LayerParams& p, const Shared& s, StripFiller filler, int index) {
    auto band = [](const Rows& m, int first, int count, int place) { return Band{m.data + first * m.pitch, m.pitch, (1u << count) - 1, place}; };
    each_first_strip(p, s.visits, [&](const Strip& strip, const ExpertVisit& v, int first, int count) {
        // Two of the three warps take up to eight rows each: of the gate and of up, or consecutive ones.
        const int each = min(count, 8), place = index * each;
        filler.pass(strip, band(v.matrices[index], is_ungated(p) ? first + place : first, clamp(strip.rows - place, 0, each), place));
    });
    s.outputs.each([&](int first, int count) {
        const int lo = count * index / kWeightWarps, hi = count * (index + 1) / kWeightWarps;
        each_down_strip(s.visits, count, [&](const Strip& strip, const ExpertVisit& v, int) { filler.pass(strip, band(v.matrices[2], first + lo, hi - lo, lo)); });
    });
}

// The ring is full of down's first weights while the block waits at the meeting, so memory would idle.
// This prefetches the next 48 KB or so of them into L2.
INLINE void prefetch_down(const LayerParams& p, const Shared& s) {
    constexpr int kAhead = 48 << 10;
    const int count = min(s.outputs.size, s.outputs.end - s.outputs.first), index = lane_id();
    if (index >= s.visits.share.visits || count == 0) return;
    const ExpertVisit& v = s.visits.experts[index];
    const Rows m = v.matrices[2];
    const int bytes = 2 * count * v.counts.width, end = 2 * count * v.counts.first_channel + bytes, ring = p.ring_rows * 768;
    if (m.pitch == 2 * v.counts.width && end > ring && end <= ring + kAhead + bytes / 2)
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(m.data + s.outputs.first * m.pitch), "r"(bytes), "l"(evict_first_policy()));
}

INLINE void bring_inputs(const LayerParams& p, Shared& s, StripFiller filler, const Team& team) {
    each_first_strip(p, s.visits, [&](const Strip& strip, auto&&...) {
        if (input_type(p) == kBF16 || keeps_f16_input(p)) filler.pass(strip, {p.logits.in.data, p.logits.in.outer, strip.tokens, strip.rows});
        else filler.pass_rounded(strip, p.logits.in);
    });
    if (lane_id() == 0) wait_for_members(*p.board, team.size - team.size / 8);
    __syncwarp();
    prefetch_down(p, s);
    if (lane_id() == 0) wait_for_members(*p.board, team.size), leave_meeting(*p.board, team);
    __syncwarp();
    s.met.arrive();
    s.outputs.each([&](int, int count) {
        each_down_strip(s.visits, count, [&](const Strip& strip, const ExpertVisit&, int row) {
            filler.pass(strip, {p.hidden.row(row), p.hidden.outer, (1u << __popc(strip.tokens)) - 1, count});
        });
    });
}

// A thread finishes one row of a strip for one token.
struct Multiplier {
    const LayerParams& p;
    Shared& s;
    StripMultiplier strips;
    int warp;

    static INLINE int row() { return threadIdx.x / kStripTokens; }
    static INLINE int token() { return threadIdx.x % kStripTokens; }

    // Multiplies up to eight of the router's rows, over this warp's span of the columns. The first weights are loaded
    // before the wait for the previous kernel.
    INLINE StripSum<1> multiply_router(int first, int last) {
        constexpr int kRound = kAnyLayer ? 3 : 4;  // steps in flight, as many as the registers hold
        const LogitsParams& l = p.logits;
        const RouterLayout layout(l);
        const int g = lane_id() / 4, begin = warp * layout.span + 8 * (lane_id() % 4), end = min((warp + 1) * layout.span, l.hidden);
        const int weights_end = first + g < last ? end : 0, input_end = g < l.tokens ? end : 0;
        const Type type = input_type(p);
        const char* const input = l.in.row(g);
        const uint16_t* const weights = l.weights + (first + g) * layout.pitch;
        // Later rounds find their rows in L1.
        auto warm = [&](const void* row, int size, int end) {
#pragma unroll 1
            for (int k = warp * layout.span + lane_id() % 4 * (128 / size); k < end; k += 512 / size) prefetch_l1(static_cast<const char*>(row) + int64_t(k) * size);
        };
        auto warm_weights = [&] {
#pragma unroll 1
            for (int term = 0; term < l.terms; term++) warm(weights + term * layout.term_size, 2, weights_end);
        };
        warm_weights();
        __syncwarp();
        float sums[4] = {};
#pragma unroll 1
        for (int term = l.terms - 1; term >= 0; term--)
#pragma unroll 1
            for (int base = 0; base < layout.span; base += kRound * kLogitsStep) {
                const int k = begin + base;
                uint4 a[kRound];
                LoadedEight x[kRound];
#pragma unroll
                for (int u = 0; u < kRound; u++) a[u] = load_cached(weights + term * layout.term_size + k + u * kLogitsStep, k + u * kLogitsStep < weights_end);
                wait_alone_for_previous_kernel();
#pragma unroll
                for (int u = 0; u < kRound; u++) x[u] = LoadedEight(input, type, k + u * kLogitsStep, k + u * kLogitsStep < input_end);
                if (base == 0 && term == l.terms - 1) warm(input, size_of(type), input_end), warm_weights();
                __syncwarp();
#pragma unroll
                for (int u = 0; u < kRound; u++) {
                    const uint4 first = {a[u].x, 0, a[u].y, 0}, last = {a[u].z, 0, a[u].w, 0};
                    if (type == kBF16) add_step(sums, first, last, x[u].low);
                    else add_step(sums, first, last, Terms(x[u].values(type), type));
                }
            }
        return {{{sums[0], sums[1]}}};
    }

    // Every warp calls this: after a barrier that only some warps pass, racecheck overlooks the next one of the whole block.
    INLINE void post_logits(int2 share) {
#pragma unroll 1
        for (int first = share.x; first < share.y; first += 8) {
            if (warp < kStripWarps) s.totals.put(warp, multiply_router(first, share.y));
            __syncthreads();
            if (row() < min(8, share.y - first) && token() < p.logits.tokens)
                post_logit(*p.board, token(), first + row(), s.totals.at(row(), token()) + bias_at(p.logits.bias, first + row(), share.y));
            if (first + 8 < share.y) __syncthreads();
        }
    }

    INLINE void activate_channels() {
        each_first_strip(p, s.visits, [&](const Strip& strip, const ExpertVisit& v, int first, int count) {
            StripSum<2> sum = {};
            strips.pass(strip, {has_f16_weights(p), keeps_f16_input(p)}, warp, sum);
            s.totals.gather(warp, sum);
            if (row() >= count || !(strip.tokens >> token() & 1)) return;
            auto total = [&](int side) { return s.totals.at(side * count + row(), token()) + bias_at(v.biases[side], first + row(), first + count); };
            const float value = kAnyLayer ? activate(p.activation, is_ungated(p), total(0), total(!is_ungated(p))) : swiglu(p.activation, total(0), total(1));
            store(p.hidden.row(v.counts.first_row + strip.place_of(token()) - strip.rows), kBF16, first + row(), value);
        });
        sync_warps<1, kStripWarps>();
        if (threadIdx.x == 32 * kStripWarps - 1) reach_meeting(*p.board);
    }

    // The part of an output value that needs no product: biases, identity experts, and the output's old value.
    INLINE float rest_of(int channel) const {
        float rest = p.accumulate ? load(p.out.row(token()), p.out.type, channel) : 0;
        const int per_token = p.selection.slots.per_token;
#pragma unroll 1
        for (int slot = token() * per_token; slot < (token() + 1) * per_token; slot++) {
            const int work = s.visits.named[slot].x;
            if (work == kIdentityWork) rest = fmaf(s.visits.mix[slot], load(p.logits.in.row(token()), input_type(p), channel), rest);
            if (const float* bias = work >= 0 ? s.visits.experts[s.visits.places[slot].visit].biases[2] : nullptr) rest = fmaf(s.visits.mix[slot], bias[channel], rest);
        }
        return rest;
    }

    INLINE void write_outputs(int first, int count) {
        const bool writes = row() < count && token() < p.logits.tokens;
        const float rest = writes ? rest_of(first + row()) : 0;
        const int left = lane_id() % 4 * 2;
        StripSum<3> total = {};
        each_down_strip(s.visits, count, [&](const Strip& strip, const ExpertVisit&, int first_row) {
            const float* weights = s.visits.weights + first_row - count;
            const float2 weight = {weights[strip.place_of(left)], weights[strip.place_of(left + 1)]};
            StripSum<3> sum = {};
            strips.pass(strip, {has_f16_weights(p), false}, warp, sum);
#pragma unroll
            for (int i = 0; i < 3; i++) {
                if (strip.tokens >> left & 1) total.groups[i].x = fmaf(weight.x, sum.groups[i].x, total.groups[i].x);
                if (strip.tokens >> left & 2) total.groups[i].y = fmaf(weight.y, sum.groups[i].y, total.groups[i].y);
            }
        });
        s.met.wait(0);  // the output may be the input, which other blocks read until the meeting
        s.totals.gather(warp, total);
        if (writes) store(p.out.row(token()), p.out.type, first + row(), fmaf(s.totals.at(row(), token()), s.visits.factors[token()], rest));
    }

    // Zeroes the logits that this block posted, for the next launch. A block reaches the meeting only after it has read
    // all the logits, so nobody needs them once the meeting is over.
    INLINE void erase_logits(int2 share) {
        s.met.wait(0);
#pragma unroll 1
        for (int id = share.x + row(); id < share.y && token() < p.logits.tokens; id += 32) p.board->logits[token()][id] = 0;
    }
};

INLINE void run_layer(const LayerParams& p) {
    Shared& s = *shared_as<Shared>();
    const int warp = warp_id();
    if (threadIdx.x == 0) s.team = answer_roll(*p.board);
    if (warp == 1) {
        if (lane_id() < kTurns) s.barriers.init(lane_id());
        if (lane_id() == 0) s.met.init(32);
    }
    if (warp >= kStripWarps) s.visits.prepare(p, threadIdx.x - 32 * kStripWarps, 32 * (kWarps - kStripWarps));
    if (blockIdx.x < p.logits.tokens && warp == 2) prefetch_stretch(p.logits.in.row(blockIdx.x), size_of(input_type(p)) * p.logits.hidden);  // safe before the wait: L2 sees later writes
    if (threadIdx.x == 96) s.visits.router = RouterConstants(p.selection);
    __syncthreads();
    const Team team = {uniform(s.team.rank), uniform(s.team.size)};
    if (team.rank >= team.size) {
        if (threadIdx.x == 0) leave_roll(*p.board);
        return;
    }
    const RingCursor cursor = {s.barriers, reinterpret_cast<RingRow*>(dynamic_shared + kOneLaunchFixedBytes), p.ring_rows};
    Multiplier multiplier = {p, s, {cursor}, warp};
    if (threadIdx.x == 32 * kStripWarps) s.outputs = team.share(p.logits.hidden);
    multiplier.post_logits(team.share(p.logits.rows));
    wait_alone_for_previous_kernel();
    s.visits.choose<kAnyLayer ? Rules::kAll : Rules::kCommon>(p, team, reinterpret_cast<uint32_t*>(cursor.ring), warp);
    __syncthreads();
    s.visits.list(p, team);
    __syncthreads();
    if (warp == kWarps - 1) return bring_inputs(p, s, {cursor, evict_normal_policy()}, team);
    if (warp >= kStripWarps) return bring_weights(p, s, {cursor, evict_first_policy()}, warp - kStripWarps);

    if (threadIdx.x == 32 * kStripWarps - 1) leave_roll(*p.board);
    s.visits.weigh(p);
    multiplier.activate_channels();
    s.outputs.each([&](int first, int count) { multiplier.write_outputs(first, count); });
    multiplier.erase_logits(team.share(p.logits.rows));
}
