// Reading the work list. Items are numbered product by product, and within a product run by run.
#pragma once
#include "rows/values.cuh"

// The slots of one expert, which stand together in the list's order.
struct alignas(16) Run {
    int32_t expert, first_slot, slots, first_tile;
    int32_t first_item[2], end_item[2];  // for each product
};

struct ListHeader {
    int32_t runs, items[2];
    int32_t claimed[2];  // how many items blocks have taken, in the launch that starts with each product
};
static_assert(sizeof(Run) == kRunBytes && sizeof(ListHeader) == kListHeaderBytes);

// A gated item spends half of its weight rows on each of its two matrices.
INLINE int channels_per_item(const WorkList& list, const Product& p) { return (p.second ? list.tile_rows / 2 : list.tile_rows) >> p.split; }
INLINE int weight_tiles(const WorkList& list, const Product& p, int expert) {
    return ceil_div(p.first[expert].rows, channels_per_item(list, p));
}

// An item, described in shared memory. Its slots are the columns of the product.
template <int kMaxColumns> struct Item {
    const char* in[kMaxColumns];
    char* out[kMaxColumns];
    alignas(8) float scale[kMaxColumns];
    const Matrix* matrix[2];  // the second is the first again unless the product is gated
    const char* data[2];
    int64_t pitch;  // of the first
    const float* bias[2];
    float factor[2], own_factor[2];
    int product, columns, first_channel, rows, cols;
    int tile, tiles_in_run, first_place;  // that of its first slot, in the list's order
    int inputs;  // items of the first product that write the tile's rows
};

// One warp's place in the list. It reads items in rising order.
struct ListReader {
    ListHeader header;
    int product, run = 0;

    INLINE ListReader(const GroupedParams& p) : header(*p.list.header), product(p.begin) {
        if (lane_id() * 4 < min(p.slots.count(), p.slots.hi - p.slots.lo)) prefetch_l1(&p.list.runs[lane_id() * 4]);
        if (p.begin > 0) header.items[0] = 0;
        if (p.end < 2) header.items[1] = 0;
    }

    INLINE int items() const { return header.items[0] + header.items[1]; }

    // Fills in all of an item but its columns, and returns their slots' place in the order.
    // Each block of a pair takes half of the columns, by its rank.
    template <int kBlocks = 1, int kMaxColumns> INLINE int locate(const GroupedParams& p, uint32_t index, Item<kMaxColumns>& item, int rank = 0) {
        const bool second = index >= header.items[0];
        if (second) index -= header.items[0];
        if (second != product) product = second, run = 0;
        const Run r = find(p.list, index);
        const Product& work = p.products[product];
        const Matrix *first = work.first + r.expert, *other = work.second ? work.second + r.expert : first;
        const char* data[] = {first->data, other->data};
        const float* bias[] = {first->bias, other->bias};
        const float factor[] = {first->factor, other->factor}, own_factor[] = {first->own_factor, other->own_factor};
        const int rows = first->rows, cols = first->cols;
        const int64_t pitch = first->pitch;

        uint32_t tiles = 1, tile = 0, begin = 0, end = r.slots, weight_tile = index - (second ? r.first_item[1] : r.first_item[0]);
        uint32_t inputs = r.end_item[0] - r.first_item[0];
        if (r.slots > p.list.tile_slots) {
            // A long run is taken kBand tiles of slots at a time, and those go through all the weight rows together.
            // The items in flight then share both their weights and their inputs in L2.
            constexpr uint32_t kBand = 12 / kBlocks;
            tiles = ceil_div(r.slots, p.list.tile_slots);
            const uint32_t band_items = (second ? r.end_item[1] - r.first_item[1] : inputs) / tiles * kBand;
            const uint32_t band = weight_tile / band_items, within = weight_tile % band_items, band_tiles = min(kBand, tiles - band * kBand);
            tile = band * kBand + within % band_tiles, weight_tile = within / band_tiles, inputs /= tiles;
            // The tiles share out groups of slots evenly, since a narrow tile would move as many weights as a wide one.
            const uint32_t group = min(p.list.tile_slots, 16), groups = ceil_div(r.slots, group), each = groups / tiles, wider = groups % tiles;
            begin = group * (tile * each + min(tile, wider)), end = min(end, begin + group * (each + (tile < wider)));
        }
        if constexpr (kBlocks > 1) {
            // Both blocks must read the weights, so a single slot is computed twice.
            const uint32_t half = ceil_div(end - begin, 2);
            if (rank == 0) end = begin + half;
            else begin = min(begin + half, end - 1);
        }
        const int first_slot = r.first_slot + begin, columns = end - begin;
        if (32 * lane_id() < columns) prefetch_l1(&p.list.order[first_slot + 32 * lane_id()]);
        if (lane_id() == 0) {
            item.matrix[0] = first, item.matrix[1] = other, item.data[0] = data[0], item.data[1] = data[1], item.pitch = pitch;
            item.bias[0] = bias[0], item.bias[1] = bias[1], item.factor[0] = factor[0], item.factor[1] = factor[1];
            item.own_factor[0] = own_factor[0], item.own_factor[1] = own_factor[1];
            item.product = product, item.columns = columns, item.rows = rows, item.cols = cols;
            item.first_channel = weight_tile * channels_per_item(p.list, work);
            item.tile = r.first_tile + tile, item.tiles_in_run = tiles, item.inputs = kBlocks * inputs, item.first_place = first_slot;
        }
        __syncwarp();
        return first_slot;
    }

    // Fills in an item's columns: where each slot's input and result lie, and its scale.
    template <int kMaxColumns> INLINE void spell_out(const GroupedParams& p, int first_slot, Item<kMaxColumns>& item) const {
        const Product& work = p.products[product];
#pragma unroll 1
        for (int column = lane_id(); column < item.columns; column += 32) {
            const int slot = p.list.order[first_slot + column];
            const SlotRows rows = rows_of(work, p.slots, slot);
            item.in[column] = rows.in, item.out[column] = rows.out, item.scale[column] = scale_of(work, p.slots, slot);
        }
        __syncwarp();
    }

  private:
    // Looks at 32 runs at a time, from the one last found.
    INLINE Run find(const WorkList& list, int index) {
        for (;; run += 32) {
            Run r = list.runs[min(run + lane_id(), header.runs - 1)];
            unsigned past = __ballot_sync(kAllLanes, (product ? r.end_item[1] : r.end_item[0]) > index);
            if (!past) continue;
            int holder = __ffs(past) - 1;
            run += holder;
            auto from = [&](int value) { return __shfl_sync(kAllLanes, value, holder); };
            return {from(r.expert), from(r.first_slot), from(r.slots), from(r.first_tile),
                    {from(r.first_item[0]), from(r.first_item[1])}, {from(r.end_item[0]), from(r.end_item[1])}};
        }
    }
};

// Calls compute, in all threads, for each item of a block that takes every gridDim.x-th.
template <int kMaxColumns, class Compute> INLINE void for_each_item(const GroupedParams& p, Item<kMaxColumns>& item, Compute compute) {
    wait_for_previous_kernel();
    ListReader reader(p);
    for (int index = blockIdx.x; index < reader.items(); index += gridDim.x) {
        if (warp_id() == 0) reader.spell_out(p, reader.locate(p, index, item), item);
        __syncthreads();
        compute(p.products[p.begin]);
        __syncthreads();
    }
}
