#version 450
// The wide half of sampling: applies the repeat penalty, and summarizes one chunk of logits.
#include "common.glsl"
#include "sampling.glsl"

const uint PENALTY_WINDOW = 64;
const float MAX_PENALIZED = 1e38;

layout(binding = 2) readonly buffer STEP_BLOCK;
layout(binding = 3) readonly buffer History { uint data[]; } history;
layout(binding = 4) buffer Logits { float data[]; } logits;
layout(binding = 5) writeonly buffer Summaries { Summary data[]; } summaries;

shared bool repeated[CHUNK];

void main() {  // THREADS is 64, as is the window
    uint row = gl_WorkGroupID.y, first = gl_WorkGroupID.x * CHUNK;
    if (row >= step.count) return;
    float penalty = settings.data[row].repeat_penalty;

    float x[CHUNK / 64];
    UNROLLED(i, CHUNK / 64)
        x[i] = logits.data[row * push.stride + min(first + i * 64 + THREAD, push.vocabulary - 1)];

    if (penalty != 1.0) {
        UNROLLED(i, CHUNK / 64) repeated[i * 64 + THREAD] = false;
        barrier();
        Row own = step.row[row];
        if (THREAD < PENALTY_WINDOW && THREAD <= own.position) {
            uint token = history.data[slot_of(own.sequence, own.position - THREAD)];
            if (token - first < CHUNK) repeated[token - first] = true;
        }
        barrier();
        UNROLLED(i, CHUNK / 64) if (repeated[i * 64 + THREAD] && is_ordinary(x[i])) {
            x[i] = clamp(x[i] > 0.0 ? x[i] / penalty : x[i] * penalty, -MAX_PENALIZED, MAX_PENALIZED);
            logits.data[row * push.stride + first + i * 64 + THREAD] = x[i];
        }
    }

    uvec2 best = uvec2(0, ~0u);
    UNROLLED(i, CHUNK / 64) if (first + i * 64 + THREAD < push.vocabulary) {
        bool finite = (floatBitsToUint(x[i]) & 0x7f800000u) != 0x7f800000u;
        keep_best(best, finite ? key_of(x[i]) : INFINITE_KEY, first + i * 64 + THREAD);
    }
    best = best_of_workgroup(best);

    float mass = 0.0;
    UNROLLED(i, CHUNK / 64) if (first + i * 64 + THREAD < push.vocabulary) mass += exp(x[i] - float_of(best.x));
    mass = sum_lanes(mass, THREADS);
    if (THREAD == 0) summaries.data[row * gl_NumWorkGroups.x + gl_WorkGroupID.x] = Summary(best.x, best.y, mass);
}
