// Takes the caller's slots in place of the routers' choice, once they are found to be in their token's pool.

struct Params { shape: vec3<u32>, pools: u32 }

{{template "output" binding 0 "ids"}}
{{template "output" binding 1 "weights"}}
{{template "input" binding 2 "given_ids"}}
{{template "input" binding 3 "given_weights"}}
{{template "input" binding 4 "types"}}
{{template "input" binding 5 "keep"}}
{{template "rule" 6}}
{{template "status" 7}}

fn element(t: u32, s: u32, unused: u32) {
    let pool = pool_of(t);
    var id = -1;
    if pool < 0 {
        report(BAD_TOKEN_TYPE, t, 0u, pool, 0, 0);
    } else {
        let rule = rule_of(pool);
        id = admit(BAD_ID, t, s, given_ids_int(t, s), i32(rule.first), i32(rule.first + rule.experts));
    }
    let routed = pool >= 0 && !is_padding(t);
    set_ids_int(t, s, select(-1, id, routed));
    set_weights_float(t, s, 0u, select(0.0, given_weights_float(t, s, 0u), routed));
}

{{template "elementwise"}}
