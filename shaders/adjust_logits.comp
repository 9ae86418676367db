#version 450
// Applies a grammar's mask and sparse biases. dispatch/adjustments.py packs them.
// A thread masks the token of its own number, and adds the bias of its own number. Only allowed
// tokens get a bias, so no logit is touched twice.
#include "common.glsl"
#include "masked.glsl"

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Adjustments { uint data[]; } adjustments;
layout(binding = 2) buffer Logits { float data[]; } logits;

layout(push_constant) uniform Push {
    uint vocabulary;
    uint stride;
} push;

bool is_allowed(uint mask, uint token) {
    return mask == 0 || (adjustments.data[mask + token / 32] >> token % 32 & 1) != 0;
}

void main() {
    uint row = gl_WorkGroupID.y, own = gl_WorkGroupID.x * THREADS + THREAD;
    if (row >= step.count || own >= push.vocabulary) return;
    uint mask = adjustments.data[3 * row], list = adjustments.data[3 * row + 1];
    uint count = adjustments.data[3 * row + 2], first = row * push.stride;

    if (!is_allowed(mask, own) && is_ordinary(logits.data[first + own])) logits.data[first + own] = MASKED;
    if (own < count) {
        uint token = adjustments.data[list + own];
        if (is_allowed(mask, token))
            logits.data[first + token] += uintBitsToFloat(adjustments.data[list + count + own]);
    }
}
