{{/* Numbers each expert's slots in token order, in one workgroup. It needs counts: array<u32>. */}}
{{define "rank"}}
const LANES = 256u;

var<workgroup> round_ids: array<i32, LANES>;

fn clear_counts(lane: u32, experts: u32) {
    for (var e = lane; e < experts; e += LANES) {
        counts[e] = 0u;
    }
}

// rank takes the ids of the next slots, one from each lane, and returns how many slots the lane's expert had
// before. Every lane calls it; those past the last of the remaining slots give -1.
fn rank(lane: u32, id: i32, remaining: u32) -> u32 {
    round_ids[lane] = id;
    workgroupBarrier();
    storageBarrier();
    var before = 0u;
    var equal = 0u;
    var earlier = 0u;
    if id >= 0 {
        earlier = counts[id];
        for (var other = 0u; other < min(remaining, LANES); other += 16u) {
            {{range 16}}
            let same{{.}} = u32(round_ids[other + {{.}}u] == id);
            equal += same{{.}};
            before += select(0u, same{{.}}, other + {{.}}u < lane);
            {{end}}
        }
    }
    workgroupBarrier();
    storageBarrier(); // every lane has read the count that the expert's last lane now replaces
    if before + 1u == equal {
        counts[id] = earlier + equal;
    }
    return earlier + before;
}
{{end}}
