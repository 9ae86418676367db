#version 450
// The wide half of scoring: summarizes one chunk of logits, and keeps them from the sampler's changes.
#include "common.glsl"
#include "ranking.glsl"

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Logits { float data[]; } logits;
layout(binding = 2) writeonly buffer Kept { float data[]; } kept;
layout(binding = 3) writeonly buffer Summaries { Summary data[]; } summaries;

layout(push_constant) uniform Push {
    uint vocabulary;
    uint stride;
} push;

void main() {  // THREADS is 64
    uint row = gl_WorkGroupID.y, first = gl_WorkGroupID.x * CHUNK + THREAD;
    if (row >= step.count) return;

    float x[CHUNK / 64];
    uvec2 best = uvec2(0, ~0u);
    UNROLLED(i, CHUNK / 64) if (first + i * 64 < push.vocabulary) {
        x[i] = logits.data[row * push.stride + first + i * 64];
        kept.data[row * push.vocabulary + first + i * 64] = x[i];
        bool finite = (floatBitsToUint(x[i]) & MAGNITUDE_BITS) < INFINITY_BITS;
        keep_best(best, finite ? key_of(x[i]) : INFINITE_KEY, first + i * 64);
    }
    best = best_of_workgroup(best);

    float mass = 0.0;
    UNROLLED(i, CHUNK / 64) if (first + i * 64 < push.vocabulary) mass += exp(x[i] - float_of(best.x));
    mass = sum_lanes(mass, THREADS);
    if (THREAD == 0) summaries.data[row * gl_NumWorkGroups.x + gl_WorkGroupID.x] = Summary(best.x, best.y, mass);
}
