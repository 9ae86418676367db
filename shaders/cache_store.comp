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
    uint scales_at;
} push;

const uint QUADS = HEAD_SIZE / 4;

uint cache_line(uint slot, uint plane, uint heads) { return (slot / PAGE * 2 * heads + plane) * PAGE + slot % PAGE; }

void main() {
    uint plane = gl_WorkGroupID.x, token = gl_WorkGroupID.y;
    if (token >= step.count) return;
    uint source_plane = plane / SHARD_HEADS * KV_HEADS + push.first_head + plane % SHARD_HEADS;
    uint from = cache_line(token, source_plane, KV_HEADS) * QUADS;
    uint line = cache_line(step.row[token].slot, plane, SHARD_HEADS);
    if (!BYTES) {
        for (uint i = THREAD; i < QUADS; i += THREADS)
            UNROLLED(c, 2) cache.data[(line * QUADS + i) * 2 + c] = staged.data[from + i][c];
        return;
    }
    float largest = 0.0;
    for (uint i = THREAD; i < QUADS; i += THREADS) largest = max(largest, max4(abs(widen(staged.data[from + i]))));
    largest = max(max_lanes(largest, THREADS), 1e-20);
    if (THREAD == 0) cache.data[push.scales_at + line] = floatBitsToUint(largest);
    for (uint i = THREAD; i < QUADS; i += THREADS)
        cache.data[line * QUADS + i] = packSnorm4x8(widen(staged.data[from + i]) / largest);
}
