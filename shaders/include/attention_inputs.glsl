// What the attention kernels bind.
layout(constant_id = 10) const uint HEAD_SIZE = 128;
layout(constant_id = 11) const uint QUERY_HEADS = 1;
layout(constant_id = 12) const uint KV_HEADS = 1;
layout(constant_id = 13) const uint WINDOW = 0;  // positions that a row sees; 0 is all
layout(constant_id = 14) const uint SHARD_HEADS = 1;
layout(constant_id = 15) const bool BYTES = false;
layout(constant_id = 91) const bool SINKS = false;

const uint HEAD_VECTORS = HEAD_SIZE / 8;
#define PAGES_PER_SEQUENCE push.pages_per_sequence

layout(binding = 0) readonly buffer Query { vec4 data[]; } query;
layout(binding = 1) STREAMED buffer Cache { uvec4 data[]; } cache;
layout(binding = 1) readonly buffer Cache2 { uvec2 data[]; } cache2;
layout(binding = 1) STREAMED buffer CacheScales { float data[]; } cache_scales;
layout(binding = 2) readonly buffer STEP_BLOCK;
layout(binding = 3) readonly buffer Pages { uint data[]; } pages;
layout(binding = 4) writeonly buffer Result { float data[]; } result;
layout(binding = 5) readonly buffer Sinks { float data[]; } sinks;  // a score for each query head

layout(push_constant) uniform Push {
    uint pages_per_sequence;
    float scale;  // includes log2(e), since the softmax uses exp2
    uint first_head;  // of this shard, among the KV heads
    uint values_at;  // in words of halves, so with BYTES it is where the scales begin
    uint staged_values_at;
} push;

// The first query head that this dispatch serves.
uint first_query_head() { return SHARD_HEADS == KV_HEADS ? 0 : push.first_head * (QUERY_HEADS / KV_HEADS); }

uvec4 narrow(vec4 a, vec4 b) {
    return uvec4(packHalf2x16(a.xy), packHalf2x16(a.zw), packHalf2x16(b.xy), packHalf2x16(b.zw));
}

// Eight elements: halves, or two words of bytes and their line's largest magnitude.
uvec4 cached(uint at) {
    if (!BYTES) return cache.data[at];
    return uvec4(cache2.data[at], floatBitsToUint(cache_scales.data[push.values_at + at / HEAD_VECTORS]), 0);
}

uvec4 as_halves(uvec4 stored) {
    float largest = uintBitsToFloat(stored.z);
    return BYTES ? narrow(unpackSnorm4x8(stored.x) * largest, unpackSnorm4x8(stored.y) * largest) : stored;
}

#include "cache.glsl"
