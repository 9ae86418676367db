// The functions of one number that epilogues and the elementwise kernel share.
#pragma once
#include "common.cuh"

constexpr int SILU = 0, RELU2 = 1, SIGMOID = 3, CLAMPED_SWIGLU = 4;

INLINE float sigmoid(float x) {
    return nan_unless_finite(__fdividef(1.0f, 1.0f + fast_exp2(fminf(-1.44269504089f * x, 100.0f))), x);
}

INLINE float activate(float x) {
    if (ACTIVATION == SIGMOID) return sigmoid(x);
    if (ACTIVATION == RELU2) return fmaxf(x, 0.0f) * x;
    float slope = ACTIVATION == SILU ? x : 1.5957691216f * (x + 0.044715f * x * x * x);
    return __fdividef(x, 1.0f + fast_exp2(fminf(-1.44269504089f * slope, 100.0f)));
}

INLINE float gated(float gate, float up) {
    if (ACTIVATION != CLAMPED_SWIGLU) return activate(gate) * up;
    float low = fminf(gate, 7.0f);
    return nan_unless_finite(low * sigmoid(1.702f * low) * (fminf(fmaxf(up, -7.0f), 7.0f) + 1.0f), gate + up);
}
