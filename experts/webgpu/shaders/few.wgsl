// The product for a few slots of each expert, whose time goes into reading the weights. A workgroup takes one stripe.
// Each lane streams four rows through its share of the steps, straight from memory, and the shares meet at the end.

{{template "product" .}}

const SLOTS = 4u;
const LANES = 128u;
const SHARES = LANES / STRIPE_QUADS;

var<workgroup> sums: array<array<vec4<f32>, LANES>, SLOTS>;

{{$widths := list 1 2 4}}
{{range $slots := $widths}}
fn stream{{$slots}}(job: Job, lane: u32) {
    let row = row_of(job, job.tile * STRIPE_QUADS + lane % STRIPE_QUADS);
    {{range $slots}}
    let input{{.}} = input_of(slot_of(job, {{.}}u));
    var sum{{.}} = vec4(0.0);
    {{if $.Runs}}var earlier{{.}} = vec4(0.0);{{end}}
    {{end}}
    for (var step = lane / STRIPE_QUADS; step < call.params.steps; step += SHARES) {
        let w = decode(row, step);
        let column = column_of(step);
        {{range $slots}}
        sum{{.}} = plus(plus(sum{{.}}, w.first, x[input{{.}} + column]), w.second, x[input{{.}} + column + GAP]);
        {{end}}
        {{if $.Runs}}if (step / SHARES + 1u) % RUN == 0u {
            {{range $slots}}
            earlier{{.}} += sum{{.}};
            sum{{.}} = vec4(0.0);
            {{end}}
        }{{end}}
    }
    {{range $slots}}
    sums[{{.}}][lane] = sum{{.}}{{if $.Runs}} + earlier{{.}}{{end}};
    {{end}}
}
{{end}}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let job = job_of(place);
    if job.slots == 0u {
        return;
    }
    {{range $widths}}if job.slots <= {{.}}u {
        stream{{.}}(job, lane);
    } else {{end}}{}
    workgroupBarrier();
    let n = lane / STRIPE_QUADS;
    if n < job.slots {
        var total = vec4(0.0);
        for (var other = lane % STRIPE_QUADS; other < LANES; other += STRIPE_QUADS) {
            total += sums[n][other];
        }
        finish(job, job.tile * STRIPE_QUADS + lane % STRIPE_QUADS, slot_of(job, n), total);
    }
}
