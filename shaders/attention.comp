#version 450
// Attention for one row, HEADS query heads of one KV head, and one of SPLITS shares of the context.
#include "common.glsl"
#include "exchange.glsl"
#include "attention_inputs.glsl"

layout(constant_id = 2) const uint HEADS = 1;
layout(constant_id = 4) const uint SPLITS = 1;  // above 1, attention_combine.comp finishes the job

#include "softmax.glsl"

void main() {
    uint split = gl_WorkGroupID.x, token = gl_WorkGroupID.z;
    uint first_head = first_query_head() + gl_WorkGroupID.y * HEADS;
    Row row = step.row[token];
    if (token >= step.count) return;
    UNROLLED(h, HEADS) {
        uint at = ((token * QUERY_HEADS + first_head + h) * HEAD_VECTORS + own_vector()) * 2;
        start_head(h, query.data[at], query.data[at + 1], push.scale);
    }

    // Shares are interleaved, so they stay even at any length of context.
    uint start = oldest_seen(row.position) / 4 * 4 + split * POSITIONS_AT_ONCE;
    for (uint first = start; first <= row.position; first += SPLITS * POSITIONS_AT_ONCE) {
        uint own = first + THREAD / HEAD_LANES * 4;
        bvec4 seen = sees(row.position, own);
        uint at = keys_at(row.sequence, min(own, row.position), first_head) + own_vector();
        uvec4 keys[4], values[4];
        UNROLLED(i, 4) {
            uint from = seen[i] ? at + i * HEAD_VECTORS : at;
            keys[i] = cached(from);
            values[i] = cached(from + KEYS_TO_VALUES);
        }
#ifdef SUBGROUPS
        subgroupBarrier();  // or NVIDIA's compiler waits for the keys before it asks for the values
#endif
        attend(keys, values, seen);
    }
    merge_in_team();
    barrier();

    for (uint i = THREAD; i < HEADS * HEAD_SIZE; i += THREADS) {
        uint h = i / HEAD_SIZE, element = i % HEAD_SIZE, head = token * QUERY_HEADS + first_head + h;
        Merged all = merge_teams(h, element, row.position + 1 - min(start, row.position + 1));
        if (SINKS && split == 0) {
            float sink = sinks.data[first_head + h], top = max(all.largest, sink), shrink = exp2(all.largest - top);
            all = Merged(all.value * shrink, all.mass * shrink + exp2(sink - top), top);
        }
        if (SPLITS == 1) {
            result.data[head * HEAD_SIZE + natural_order(element)] = all.value / all.mass;
        } else {
            uint at = (head * SPLITS + split) * (HEAD_SIZE + 2);
            result.data[at + natural_order(element)] = all.value;
            if (element < 2) result.data[at + HEAD_SIZE + element] = element == 0 ? all.largest : all.mass;
        }
    }
}
