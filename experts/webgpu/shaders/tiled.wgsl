// The product for many slots of each expert, whose time goes into arithmetic. A workgroup takes 128 rows and 64 slots,
// and each lane 8 of both. Two steps at a time, half of the lanes decode weights into workgroup memory and
// the others fetch input. A slot's sums run in column order, whatever else is in its job.

{{template "product" .}}

const LANES = 128u;
const QUADS = 32u; // of rows
const SLOTS = 64u;

var<workgroup> weights: array<array<vec4<f32>, QUADS>, 16>; // by column: the even quads, then the odd ones
var<workgroup> inputs: array<array<vec4<f32>, SLOTS>, 4>;   // by quad of columns

fn stage_weights(row: u32, quad: u32, first: u32, n: u32) {
    var w = Step();
    if first + n < call.params.steps {
        w = decode(row, first + n);
    }
    let at = quad % 2u * (QUADS / 2u) + quad / 2u;
    {{range 4}}
    weights[8u * n + {{.}}u][at] = w.first[{{.}}];
    weights[8u * n + 4u + {{.}}u][at] = w.second[{{.}}];
    {{end}}
}

fn stage_input(input: u32, slot: u32, first: u32) {
    {{range 2}}
    let at{{.}} = input + column_of(min(first + {{.}}u, call.params.steps - 1u));
    let inside{{.}} = first + {{.}}u < call.params.steps;
    let low{{.}} = select(vec4(0.0), x[at{{.}}], inside{{.}});
    let high{{.}} = select(vec4(0.0), x[at{{.}} + GAP], inside{{.}});
    {{end}}
    {{range 2}}
    inputs[2 * {{.}}][slot] = low{{.}};
    inputs[2 * {{.}} + 1][slot] = high{{.}};
    {{end}}
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let job = job_of(place);
    if job.slots == 0u {
        return;
    }
    let first_quad = job.tile * QUADS;
    let quads = call.params.stripes * STRIPE_QUADS - first_quad;
    let decodes = lane < 2u * QUADS && lane % QUADS < quads;
    let fetches = lane >= 2u * QUADS && lane % SLOTS < job.slots;
    let row = row_of(job, first_quad + lane % QUADS);
    let input = input_of(slot_of(job, lane % SLOTS));

    let pair = lane % (QUADS / 2u);
    let first_slot = lane / (QUADS / 2u) * 8u;
    let computes = 2u * pair < quads && first_slot < job.slots;
    {{range 8}}
    var even{{.}} = vec4(0.0);
    var odd{{.}} = vec4(0.0);
    {{if $.Runs}}var earlier_even{{.}} = vec4(0.0);
    var earlier_odd{{.}} = vec4(0.0);{{end}}
    {{end}}
    for (var step = 0u; step < call.params.steps; step += 2u) {
        if decodes {
            stage_weights(row, lane % QUADS, step, lane / QUADS);
        } else if fetches {
            stage_input(input, lane % SLOTS, step);
        }
        workgroupBarrier();
        if computes {
            for (var column = 0u; column < 4u; column++) {
                let even = mat4x4({{range 4}}weights[4u * column + {{.}}u][pair], {{end}});
                let odd = mat4x4({{range 4}}weights[4u * column + {{.}}u][QUADS / 2u + pair], {{end}});
                {{range 8}}
                let v{{.}} = inputs[column][first_slot + {{.}}u];
                even{{.}} = plus(even{{.}}, even, v{{.}});
                odd{{.}} = plus(odd{{.}}, odd, v{{.}});
                {{end}}
            }
        }
        {{if .Runs}}if (step + 2u) % RUN == 0u {
            {{range 8}}
            earlier_even{{.}} += even{{.}};
            earlier_odd{{.}} += odd{{.}};
            even{{.}} = vec4(0.0);
            odd{{.}} = vec4(0.0);
            {{end}}
        }{{end}}
        workgroupBarrier();
    }
    {{if .Runs}}{{range 8}}
    even{{.}} += earlier_even{{.}};
    odd{{.}} += earlier_odd{{.}};
    {{end}}{{end}}
    if computes {
        var results = array({{range 8}}even{{.}}, odd{{.}}, {{end}});
        for (var n = 0u; n < 2u * min(8u, job.slots - first_slot); n++) {
            finish(job, first_quad + 2u * pair + n % 2u, slot_of(job, first_slot + n / 2u), results[n]);
        }
    }
}
