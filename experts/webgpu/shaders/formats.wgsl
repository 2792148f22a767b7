{{/*
A decoder turns one step of a row, 8 weights, into floats, for four rows at once. word(row, n) is word n of each.
The step's columns are two quads, GAP quads apart, which is how ggml's types pair the nibbles of a byte.
*/}}

{{define "f32"}}
const GAP = 1u;

fn decode(row: u32, step: u32) -> Step {
    return Step({{range $quad := 2}}mat4x4({{range 4}}bitcast<vec4<f32>>(word(row, 8u * step + 4u * {{$quad}}u + {{.}}u)), {{end}}), {{end}});
}
{{end}}

{{define "pairs"}}
const GAP = 1u;

fn quad(a: vec4<u32>, b: vec4<u32>) -> mat4x4<f32> { return mat4x4(low(a), high(a), low(b), high(b)); }

fn decode(row: u32, step: u32) -> Step {
    return Step(quad(word(row, 4u * step), word(row, 4u * step + 1u)), quad(word(row, 4u * step + 2u), word(row, 4u * step + 3u)));
}
{{end}}

{{define "f16"}}
fn low(w: vec4<u32>) -> vec4<f32> { return low_f16(w); }
fn high(w: vec4<u32>) -> vec4<f32> { return high_f16(w); }
{{template "pairs"}}
{{end}}

{{define "bf16"}}
fn low(w: vec4<u32>) -> vec4<f32> { return bitcast<vec4<f32>>(w << vec4(16u)); }
fn high(w: vec4<u32>) -> vec4<f32> { return bitcast<vec4<f32>>(w & vec4(0xffff0000u)); }
{{template "pairs"}}
{{end}}

{{define "q8_0"}}
// The scale, in the high half of a word, and 8 words of signed bytes.
const GAP = 1u;

fn decode(row: u32, step: u32) -> Step {
    let block = step / 4u * 9u;
    let scale = high_f16(word(row, block));
    let at = block + 1u + step % 4u * 2u;
    let unsigned = vec4(0x80808080u);
    return Step(levels(word(row, at) ^ unsigned, 8u, scale, -128.0 * scale), levels(word(row, at + 1u) ^ unsigned, 8u, scale, -128.0 * scale));
}
{{end}}

{{define "q4_0"}}
// The scale, in the high half of a word, and 4 words of nibbles.
const GAP = 4u;

fn decode(row: u32, step: u32) -> Step {
    let block = step / 4u * 5u;
    let scale = high_f16(word(row, block));
    let codes = word(row, block + 1u + step % 4u);
    return Step(levels(codes, 4u, scale, -8.0 * scale), levels(codes >> vec4(4u), 4u, scale, -8.0 * scale));
}
{{end}}

{{define "q4_K"}}
// The scale and that of the minima, 3 words of 6-bit scales and minima, and 32 words of nibbles.
const GAP = 8u;

fn quad(row: u32, block: u32, group: u32, codes: vec4<u32>) -> mat4x4<f32> {
    let shift = vec4(group % 4u * 8u);
    var scale = word(row, block + 1u) >> shift;
    var minimum = word(row, block + 2u) >> shift;
    let rest = word(row, block + 3u) >> shift;
    scale = select(scale, (rest & vec4(15u)) | ((scale >> vec4(2u)) & vec4(48u)), group >= 4u);
    minimum = select(minimum, ((rest >> vec4(4u)) & vec4(15u)) | ((minimum >> vec4(2u)) & vec4(48u)), group >= 4u);
    let scales = word(row, block);
    return levels(codes, 4u, low_f16(scales) * vec4<f32>(scale & vec4(63u)), -high_f16(scales) * vec4<f32>(minimum & vec4(63u)));
}

fn decode(row: u32, step: u32) -> Step {
    let block = step / 32u * 36u;
    let group = step % 32u / 8u * 2u;
    let codes = word(row, block + 4u + step % 32u);
    return Step(quad(row, block, group, codes), quad(row, block, group + 1u, codes >> vec4(4u)));
}
{{end}}

{{define "q6_K"}}
// 32 words of nibbles, 16 of the two high bits, 4 of signed scales, and the scale.
const GAP = 16u;

fn quad(row: u32, block: u32, group: u32, nibbles: vec4<u32>, high: vec4<u32>) -> mat4x4<f32> {
    let factor = bitcast<vec4<i32>>(word(row, block + 48u + group / 4u) << vec4(24u - group % 4u * 8u)) >> vec4(24u);
    let scale = low_f16(word(row, block + 52u)) * vec4<f32>(factor);
    return levels((nibbles & vec4(0x0f0f0f0fu)) | ((high & vec4(0x03030303u)) << vec4(4u)), 6u, scale, -32.0 * scale);
}

fn decode(row: u32, step: u32) -> Step {
    let block = step / 32u * 53u;
    let half = step % 32u / 16u;
    let group = half * 8u + step % 16u / 4u;
    let nibbles = word(row, block + step % 32u);
    let high = word(row, block + 32u + half * 8u + step % 8u) >> vec4(step % 16u / 8u * 2u);
    return Step(quad(row, block, group, nibbles, high), quad(row, block, group + 4u, nibbles >> vec4(4u), high >> vec4(4u)));
}
{{end}}

{{define "mxfp4"}}
// The exponent, in the top byte of a word, and 4 words of E2M1 nibbles.
const GAP = 4u;

// e2m1 returns the value of the low nibble, times a power of two. The constant lists twice the magnitudes.
fn e2m1(codes: vec4<u32>, scale: vec4<f32>) -> vec4<f32> {
    let doubled = biased(vec4(0xc8643210u) >> ((codes & vec4(7u)) * 4u), 0u, 4u);
    return bitcast<vec4<f32>>(bitcast<vec4<u32>>(fma(doubled, 0.5 * scale, -8.0 * scale)) | ((codes & vec4(8u)) << vec4(28u)));
}

fn decode(row: u32, step: u32) -> Step {
    let block = step / 4u * 5u;
    // The exponent 255 is 2^128 to ggml, and 0 is subnormal. So the scale is applied in two halves.
    let exponent = word(row, block) >> vec4(24u);
    let first = bitcast<vec4<f32>>((exponent / 2u + 64u) << vec4(23u));
    let second = bitcast<vec4<f32>>(((exponent + 1u) / 2u + 63u) << vec4(23u));
    let codes = word(row, block + 1u + step % 4u);
    return Step({{range $quad := 2}}mat4x4({{range 4}}e2m1(codes >> vec4(8u * {{.}}u + 4u * {{$quad}}u), first) * second, {{end}}), {{end}});
}
{{end}}
