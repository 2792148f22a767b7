// dst[t][s] = src[t][s mod rows], in dst's type. Columns past src's, and the rows of skipped slots, become +0.

struct Params { shape: vec3<u32>, rows: u32, cols: u32 }

{{template "output" binding 0 "dst"}}
{{template "input" binding 1 "src"}}
{{template "input" binding 2 "ids"}}

fn element(t: u32, s: u32, i: u32) {
    var value = 0.0;
    if i < call.params.cols && (!has_ids() || ids_int(t, s) >= 0) {
        value = src_float(t, s % call.params.rows, i);
    }
    set_dst_float(t, s, i, value);
}

{{template "elementwise"}}
