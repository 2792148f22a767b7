// logits[t] = weights of the token's pool · x[t] + bias, in float32. A workgroup takes one token and four experts.

struct Params { pools: u32, tiles: u32, quads: u32 }

{{template "output" binding 0 "logits"}}
{{template "input" binding 1 "types"}}
{{template "input" binding 2 "keep"}}
{{template "rule" 3}}
@group(0) @binding(4) var<storage, read> weights: array<vec4<f32>>; // a row for each id
@group(0) @binding(5) var<storage, read> x: array<vec4<f32>>;

const LANES = 64u;

var<workgroup> sums: array<vec4<f32>, LANES>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let p = call.params;
    if group_of(place) >= call.groups {
        return;
    }
    let t = group_of(place) / p.tiles;
    let first = group_of(place) % p.tiles * 4u;
    let pool = pool_of(t);
    let rule = rule_of(max(pool, 0));
    let wanted = pool >= 0 && !is_padding(t) && first < rule.experts;

    var sum = vec4(0.0);
    if wanted {
        let rows = (rule.first + min(first + vec4(0u, 1u, 2u, 3u), vec4(rule.experts - 1u))) * p.quads;
        for (var k = lane; k < p.quads; k += LANES) {
            let quad = x[t * p.quads + k];
            sum += vec4({{range 4}}dot(weights[rows[{{.}}] + k], quad), {{end}});
        }
    }
    sums[lane] = sum;
    workgroupBarrier();
    if wanted && lane < 4u && first + lane < rule.experts {
        var total = vec4(0.0);
        for (var other = 0u; other < LANES; other += 8u) {
            total += sums[other]{{range 7}} + sums[other + 1u + {{.}}u]{{end}};
        }
        set_logits_float(t, first + lane, 0u, total[lane] + logit_bias(rule.first + first + lane));
    }
}
