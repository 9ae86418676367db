#version 450
// RMSNorm or LayerNorm, for a norm that no matmul takes in. A workgroup does SIZE elements of one
// token: its whole row, or one head. Everything is loaded before the first barrier.
#include "common.glsl"
#include "exchange.glsl"
#include "functions.glsl"

layout(constant_id = 2) const uint SIZE = 128;
layout(constant_id = 3) const bool LAYER_NORM = false;
layout(constant_id = 4) const bool ADD = false;  // whether the residual is added to the result
layout(constant_id = 5) const bool GATE = false;  // or its activation multiplies the result
layout(constant_id = 6) const bool SCALED = false;  // a factor of the result follows the gains

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Source { float data[]; } source;
layout(binding = 2) readonly buffer Gains { float data[]; } gains;  // then a LayerNorm's bias
layout(binding = 3) readonly buffer Residual { float data[]; } residual;
layout(binding = 4) writeonly buffer Result { float data[]; } result;

layout(push_constant) uniform Push {
    uint stride;
    float eps;
} push;

const uint OWN = CEIL_DIV(SIZE, THREADS);

void main() {
    uint token = gl_WorkGroupID.y, first = token * push.stride + gl_WorkGroupID.x * SIZE;
    if (token >= step.count) return;
    float x[OWN], gain[OWN], added[OWN], total = 0.0, squares = 0.0;
    UNROLLED(i, OWN) {
        uint element = min(i * THREADS + THREAD, SIZE - 1);
        x[i] = source.data[first + element];
        gain[i] = gains.data[element] * (GATE ? activate(residual.data[first + element]) : 1.0);
        added[i] = (LAYER_NORM ? gains.data[SIZE + element] : 0.0) + (ADD ? residual.data[first + element] : 0.0);
    }
    if (SCALED) UNROLLED(i, OWN) {
        gain[i] *= gains.data[SIZE];
        added[i] *= gains.data[SIZE];
    }
    if (LAYER_NORM) {
        UNROLLED(i, OWN) if (i * THREADS + THREAD < SIZE) total += x[i];
        float mean = sum_lanes(total, THREADS) / SIZE;
        UNROLLED(i, OWN) x[i] -= mean;
    }
    UNROLLED(i, OWN) if (i * THREADS + THREAD < SIZE) squares += x[i] * x[i];
    float factor = inverse_rms(sum_lanes(squares, THREADS) / SIZE, push.eps);
    UNROLLED(i, OWN) if (i * THREADS + THREAD < SIZE)
        result.data[first + i * THREADS + THREAD] = x[i] * factor * gain[i] + added[i];
}
