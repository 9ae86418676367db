#version 450
// Attention for one row, HEADS query heads of one KV head, and one of SPLITS shares of the context.
#include "common.glsl"
#include "exchange.glsl"
#include "attention_inputs.glsl"

layout(constant_id = 2) const uint HEADS = 1;
layout(constant_id = 4) const uint SPLITS = 1;  // above 1, attention_combine.comp finishes the job

// With BYTES, a row's own key and value may still be staged: see cache_store.comp, which then runs later.
layout(constant_id = 5) const bool STAGED = false;
layout(constant_id = 6) const bool AHEAD = false;  // the next positions are on their way meanwhile

layout(binding = 6) readonly buffer Staged { uvec4 data[]; } staged;

#include "softmax.glsl"

uvec4 keys[4], values[4];

// As `cached` will return it, once it is stored.
uvec4 round_staged(uint at) {
    uvec4 halves = staged.data[at];
    vec4 a = widen(halves.xy), b = widen(halves.zw);
    float largest = max_or_nan(max_or_nan_lanes(max_or_nan(max_magnitude(a), max_magnitude(b)), HEAD_LANES), 1e-20);
    return uvec4(packSnorm4x8(a / largest), packSnorm4x8(b / largest), floatBitsToUint(largest), 0);
}

// Positions past the row's own repeat that.
void load_positions(uint page, uint own, uint position, uint head) {
    own = min(own, position);
    uint at = keys_in(page, own, head) + own_vector();
    UNROLLED(i, 4) {
        uint from = at + min(i, position - own) * HEAD_VECTORS;
        keys[i] = cached(from);
        values[i] = cached(from + KEYS_TO_VALUES);
    }
}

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
    const uint stride = SPLITS * POSITIONS_AT_ONCE;
    uint start = oldest_seen(row.position) / 4 * 4 + split * POSITIONS_AT_ONCE, offset = THREAD / HEAD_LANES * 4;
    uint page = page_of(row.sequence, min(start + offset, row.position));
    if (AHEAD) {
        load_positions(page, start + offset, row.position, first_head);
        page = page_of(row.sequence, min(start + offset + stride, row.position));
    }
    uvec4 own_key, own_value;
    if (STAGED) {
        uint line = (token / PAGE * KV_HEADS + first_head / (QUERY_HEADS / KV_HEADS)) * PAGE + token % PAGE;
        own_key = round_staged(line * HEAD_VECTORS + own_vector());
        own_value = round_staged(line * HEAD_VECTORS + own_vector() + push.staged_values_at / 4);
    }
    for (uint first = start; first <= row.position; first += stride) {
        uint own = first + offset, wanted = own + (AHEAD ? stride : 0);
        uvec4 held_keys[4] = keys, held_values[4] = values;
        load_positions(page, wanted, row.position, first_head);
        page = page_of(row.sequence, min(wanted + stride, row.position));
#ifdef SUBGROUPS
        subgroupBarrier();  // or NVIDIA's compiler waits for the keys before it asks for the values
#endif
        if (!AHEAD) {
            held_keys = keys;
            held_values = values;
        }
        if (STAGED && own + 3 >= row.position) UNROLLED(i, 4) if (own + i >= row.position) {
            held_keys[i] = own_key;
            held_values[i] = own_value;
        }
        attend(held_keys, held_values, sees(row.position, own));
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
