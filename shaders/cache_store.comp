#version 450
// Moves a step's keys and values from where the product staged them into one shard of the cache.
// A workgroup does the key or the value of one head of one row.
#include "common.glsl"
#include "exchange.glsl"

layout(constant_id = 2) const uint HEAD_SIZE = 128;
layout(constant_id = 3) const uint KV_HEADS = 1;
layout(constant_id = 4) const uint SHARD_HEADS = 1;
layout(constant_id = 5) const bool BYTES = false;

layout(binding = 0) readonly buffer Staged { uvec2 data[]; } staged;  // a cache with a slot for each row
layout(binding = 1) readonly buffer STEP_BLOCK;
layout(binding = 2) writeonly buffer Cache { uint data[]; } cache;

layout(push_constant) uniform Push {
    uint first_head;
    uint values_at;  // in words of halves, so with BYTES it is where the scales begin
    uint staged_values_at;
} push;

const uint QUADS = HEAD_SIZE / 4;

uint cache_line(uint slot, uint head, uint heads, uint values_at) {
    uint first = gl_WorkGroupID.x < SHARD_HEADS ? 0 : values_at / (HEAD_SIZE / 2);
    return first + (slot / PAGE * heads + head) * PAGE + slot % PAGE;
}

void main() {
    uint head = gl_WorkGroupID.x % SHARD_HEADS, token = gl_WorkGroupID.y;
    if (token >= step.count) return;
    uint from = cache_line(token, push.first_head + head, KV_HEADS, push.staged_values_at) * QUADS;
    uint line = cache_line(step.row[token].slot, head, SHARD_HEADS, push.values_at);
    if (!BYTES) {
        for (uint i = THREAD; i < QUADS; i += THREADS)
            UNROLLED(c, 2) cache.data[(line * QUADS + i) * 2 + c] = staged.data[from + i][c];
        return;
    }
    float largest = 0.0;
    for (uint i = THREAD; i < QUADS; i += THREADS)
        largest = max_or_nan(largest, max_magnitude(widen(staged.data[from + i])));
    largest = max_or_nan(max_or_nan_lanes(largest, THREADS), 1e-20);
    if (THREAD == 0) cache.data[push.values_at + line] = floatBitsToUint(largest);
    for (uint i = THREAD; i < QUADS; i += THREADS)
        cache.data[line * QUADS + i] = packSnorm4x8(widen(staged.data[from + i]) / largest);
}
