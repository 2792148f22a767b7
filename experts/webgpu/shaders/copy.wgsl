// Copies rows of bytes between any addresses. An element is one of the words that a row of dst touches.

struct Params { shape: vec3<u32>, bytes: u32 }

{{template "output" binding 0 "dst"}}
{{template "input" binding 1 "src"}}

fn element(t: u32, s: u32, i: u32) {
    let to = address(call.views[0], t, s, 0u);
    let word = to / 4u + i;
    let lo = max(4u * word, to);
    let hi = min(4u * word + 4u, to + call.params.bytes);
    if lo >= hi {
        return;
    }
    let at = address(call.views[1], t, s, 0u) + (lo - to);
    var bits = src[at / 4u] >> (at % 4u * 8u);
    if at % 4u + (hi - lo) > 4u {
        bits |= src[at / 4u + 1u] << (32u - at % 4u * 8u);
    }
    merge_dst(word, bits << (lo % 4u * 8u), (0xffffffffu >> (32u - 8u * (hi - lo))) << (lo % 4u * 8u));
}

{{template "elementwise"}}
