// Reading the work list. Items are numbered product by product, and within a product run by run.
#pragma once
#include "values.cuh"

// A gated item spends half of its weight rows on each of its two matrices.
INLINE int channels_per_item(const WorkList& list, const Product& p) { return p.second ? list.tile_rows / 2 : list.tile_rows; }
INLINE int weight_tiles(const WorkList& list, const Product& p, int expert) {
    return ceil_div(p.first[expert].rows, channels_per_item(list, p));
}

// An item, spelled out in shared memory. Its slots are the columns of the product.
template <int kMaxColumns> struct Item {
    const char* in[kMaxColumns];
    char* out[kMaxColumns];
    alignas(8) float scale[kMaxColumns];
    const Matrix* matrix[2];  // the second is the first again unless the product is gated
    const float* bias[2];
    int product, columns, first_channel, rows, cols;
    int tile, tiles_in_run;
    int inputs;  // items of the first product that write the tile's rows
};

// One warp's place in the list. It reads items in rising order.
struct ListReader {
    ListHeader header;
    int product, run = 0;

    INLINE ListReader(const GroupedParams& p) : header(*p.list.header), product(p.begin) {
        if (p.begin > 0) header.items[0] = 0;
        if (p.end < 2) header.items[1] = 0;
    }

    INLINE int items() const { return header.items[0] + header.items[1]; }

    template <int kMaxColumns> INLINE void read(const GroupedParams& p, int index, Item<kMaxColumns>& item) {
        const bool second = index >= header.items[0];
        if (second) index -= header.items[0];
        if (second != product) product = second, run = 0;
        const Run r = find(p.list, index);
        const Product& work = p.products[product];

        // Tiles go in bands, and a band takes one weight tile after the other, so that the items
        // in flight share both their weights and their inputs in L2.
        constexpr int kBand = 12;
        const int first_item = second ? r.first_item[1] : r.first_item[0], end_item = second ? r.end_item[1] : r.end_item[0];
        const int tiles = ceil_div(r.slots, p.list.tile_slots), band_items = (end_item - first_item) / tiles * kBand;
        const int band = (index - first_item) / band_items, within = (index - first_item) % band_items;
        const int band_tiles = min(kBand, tiles - band * kBand), tile = band * kBand + within % band_tiles;
        const int width = round_up(ceil_div(r.slots, tiles), 16), columns = min(width, r.slots - tile * width);

        const Matrix *first = work.first + r.expert, *other = work.second ? work.second + r.expert : first;
        int slots[ceil_div(kMaxColumns, 32)];
#pragma unroll
        for (int c = 0; c < kMaxColumns; c += 32)
            if (c + lane_id() < columns) slots[c / 32] = p.list.order[r.first_slot + tile * width + c + lane_id()];
        if (lane_id() == 0) {
            item.matrix[0] = first, item.matrix[1] = other, item.bias[0] = first->bias, item.bias[1] = other->bias;
            item.product = product, item.columns = columns, item.rows = first->rows, item.cols = first->cols;
            item.first_channel = within / band_tiles * channels_per_item(p.list, work);
            item.tile = r.first_tile + tile, item.tiles_in_run = tiles;
            item.inputs = (r.end_item[0] - r.first_item[0]) / tiles;
        }
#pragma unroll
        for (int c = 0; c < kMaxColumns; c += 32)
            if (int column = c + lane_id(); column < columns) {
                SlotRows rows = rows_of(work, p.slots, slots[c / 32]);
                item.in[column] = rows.in, item.out[column] = rows.out, item.scale[column] = rows.scale;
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
        if (warp_id() == 0) reader.read(p, index, item);
        __syncthreads();
        compute(p.products[p.begin]);
        __syncthreads();
    }
}
