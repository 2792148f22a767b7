// Checks ids, and applies the masks that look at one slot alone.

struct Params { shape: vec3<u32>, experts: i32, lo: i32, hi: i32 }

{{template "output" binding 0 "dst"}}
{{template "input" binding 1 "ids"}}
{{template "input" binding 2 "keep"}}
{{template "input" binding 3 "table"}}
{{template "status" 4}}

// These two are the formulas of package mask.
fn below(id: i32, n: i32) -> i32 {
    let x = clamp(id, -1, n);
    return clamp(x, -1, n - 1) - n * clamp(x - (n - 1), 0, 1);
}

fn complement(id: i32, n: i32) -> i32 { return max(id, n - 1) - n; }

fn element(t: u32, s: u32, unused: u32) {
    let p = call.params;
    var id = admit(BAD_ID, t, s, ids_int(t, s), 0, p.experts);
    if has_keep() && keep_int(t, 0u) == 0 {
        id = -1;
    }
    if has_table() && id >= 0 {
        id = admit(BAD_TABLE_ENTRY, t, s, table_int(u32(id), 0u), 0, p.experts);
    }
    set_dst_int(t, s, below(complement(id, p.lo), p.hi - p.lo));
}

{{template "elementwise"}}
