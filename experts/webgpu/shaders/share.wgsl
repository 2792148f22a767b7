// Fills the slot of the shared expert, which every token but padding takes.

struct Params { shape: vec3<u32>, id: i32 }

{{template "output" binding 0 "ids"}}
{{template "output" binding 1 "weights"}}
{{template "input" binding 2 "keep"}}
{{template "input" binding 3 "gate"}}

fn element(t: u32, s: u32, unused: u32) {
    var weight = 1.0;
    if has_gate() {
        weight = sigmoid(gate_float(t, 0u, 0u));
    }
    set_ids_int(t, 0u, select(call.params.id, -1, has_keep() && keep_int(t, 0u) == 0));
    set_weights_float(t, 0u, 0u, weight);
}

{{template "elementwise"}}
