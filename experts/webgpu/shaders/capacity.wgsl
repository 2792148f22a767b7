// Drops the slots past an expert's first so many. The counts carry over from one part of a batch to the next.

struct Params { tokens: u32, slots: u32, experts: u32, capacity: u32 }

{{template "input" binding 0 "ids"}}
@group(0) @binding(1) var<storage, read_write> counts: array<u32>;

{{template "rank"}}

@compute @workgroup_size(LANES)
fn main(@builtin(local_invocation_index) lane: u32) {
    let p = call.params;
    let total = p.tokens * p.slots;
    if call.first_token == 0u {
        clear_counts(lane, p.experts);
    }
    for (var first = 0u; first < total; first += LANES) {
        let n = first + lane;
        var id = -1;
        if n < total {
            id = ids_int(n / p.slots, n % p.slots);
        }
        if rank(lane, id, total - first) >= p.capacity && id >= 0 {
            ids[address(call.views[0], n / p.slots, n % p.slots, 0u) / 4u] = 0xffffffffu;
        }
    }
}
