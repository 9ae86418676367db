// What every kernel shares. The host finds constants, bindings and push constants by their names.
#extension GL_EXT_control_flow_attributes : require

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

#ifdef SUBGROUPS
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
// The pipeline is created with full subgroups of exactly this size.
layout(constant_id = 1) const uint SUBGROUP = 32;
#define THREAD (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)
#else
#define THREAD gl_LocalInvocationID.x
#endif

// How a product reads its weights and activations. A kernel may define it first.
#ifndef STREAMED
#define STREAMED readonly
#endif

#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)
// For loops around matrix products. A CPU's driver emulates those, and takes ten times as long to
// compile them unrolled, so the count is hidden from it.
layout(constant_id = 60) const bool ON_CPU = false;
#define UNROLLED_ON_GPU(i, n) UNROLLED(i, (n) + (ON_CPU ? step.count >> 31 : 0))
// NVIDIA's compiler leaves some loops rolled in a large shader, whatever the hint, and then keeps their
// arrays in memory. This is for those: it runs `body` for up to four values of i, with no loop.
#define REPEATED(i, count, body) { \
    if ((count) > 0) { const uint i = 0; body; } \
    if ((count) > 1) { const uint i = 1; body; } \
    if ((count) > 2) { const uint i = 2; body; } \
    if ((count) > 3) { const uint i = 3; body; } \
}
// The Raspberry Pi's compiler moves an array to memory before it unrolls the loops that index it.
// These are loops of up to 1, 2 and 8 rounds, which a module for it has written out.
#ifdef WRITTEN_OUT
#define UP_TO_1(i, count, body) if ((count) > 0) { const uint i = 0; body; }
#define UP_TO_2(i, count, body) { UP_TO_1(i, count, body) if ((count) > 1) { const uint i = 1; body; } }
#define UP_TO_8(i, count, body) UP_TO_2(i##_4, 2, REPEATED(i##_1, 4, { const uint i = 4 * i##_4 + i##_1; if (i < (count)) body; }))
#else
#define UP_TO_1(i, count, body) UNROLLED(i, count) body;
#define UP_TO_2 UP_TO_1
#define UP_TO_8 UP_TO_1
#endif
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

const uint PAGE = 64;  // positions in a page of the KV cache
const float LOWEST = -3.0e38;

float sum4(vec4 v) { return (v.x + v.y) + (v.z + v.w); }
float max4(vec4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }
vec4 widen(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }

#include "not_finite.glsl"

struct Row {
    uint token;
    uint sequence;
    uint position;
    uint slot;  // page * PAGE + position % PAGE
};

// In a table of experts' rows, `token` counts all tokens' choices, and `sequence` is the expert.
const uint NO_CHOICE = 0xffffffffu;  // such a row fills up a tile

// A step is recorded for a fixed number of rows, of which the first `count` are live.
#define STEP_BLOCK Step { uint count; uint unused[3]; Row row[]; } step
