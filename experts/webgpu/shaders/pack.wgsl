// Packs matrices into stripes, as format.go describes. An element is one word of one row of a stripe.

struct Params {
    shape: vec3<u32>, // matrices, stripes of each, words of each stripe
    rows: u32,
    row_bytes: u32,
    block_bytes: u32,
    block_words: u32,
    lead: u32,
}

{{template "output" binding 0 "packed"}}
{{template "input" binding 1 "matrices"}}
{{template "input" binding 2 "biases"}}

const STRIPE = {{const "stripeRows"}}u;

fn element(e: u32, stripe: u32, i: u32) {
    let p = call.params;
    let row = stripe * STRIPE + i % STRIPE;
    let word = i / STRIPE;
    var bits = 0u;
    if row < p.rows && word + 1u == p.shape.z / STRIPE {
        bits = bitcast<u32>(biases_int(e, row));
    } else if row < p.rows {
        let start = address(call.views[1], e, 0u, 0u) + row * p.row_bytes;
        for (var n = 0u; n < 4u; n++) {
            let in_block = word % p.block_words * 4u + n - p.lead; // wraps within the lead
            let in_row = word / p.block_words * p.block_bytes + in_block;
            if in_block < p.block_bytes && in_row < p.row_bytes {
                bits |= extractBits(matrices[(start + in_row) / 4u], (start + in_row) % 4u * 8u, 8u) << (8u * n);
            }
        }
    }
    merge_packed(address(call.views[0], e, stripe, i) / 4u, bits, 0xffffffffu);
}

{{template "elementwise"}}
