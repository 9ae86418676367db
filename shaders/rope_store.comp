#version 450
// The RoPE and store epilogue as a kernel of its own, which can first normalize each query and key:
// a matmul's threads hold too little of a head for that. A workgroup does one head of one token.
#include "common.glsl"
#include "shape.glsl"
#include "weights.glsl"  // here, the gains of queries, then of keys, and then of any values
#include "epilogue.glsl"
#include "exchange.glsl"

layout(constant_id = 2) const bool NORM = true;
layout(constant_id = 90) const bool NORM_VALUES = false;

layout(binding = 1) readonly buffer Source { float data[]; } source;

vec2 load_pair(uint token, uint pair) {
    uint at = token * push.rows;
    return vec2(source.data[at + pair_row(pair, 0)], source.data[at + pair_row(pair, 1)]);
}

void main() {
    uint first = gl_WorkGroupID.x * PAIR_GAP, token = gl_WorkGroupID.y;
    if (token >= step.count) return;
    uint head = push.first_row / (2 * PAIR_GAP) + gl_WorkGroupID.x;

    float squares = 0.0;
    for (uint i = THREAD; NORM && i < PAIR_GAP; i += THREADS) {
        vec2 y = load_pair(token, first + i);
        squares += dot(y, y);
    }
    float factor = NORM ? inverse_rms(sum_lanes(squares, THREADS) / (2 * PAIR_GAP), push.eps) : 1.0;

    for (uint i = THREAD; i < PAIR_GAP; i += THREADS) {
        vec2 y = load_pair(token, first + i);
        uint gain = (head < QUERY_HEADS ? 0 : 2 * PAIR_GAP) + i;
        if (NORM_VALUES && head >= QUERY_HEADS + KV_HEADS) gain += 2 * PAIR_GAP;
        if (NORM && (NORM_VALUES || head < QUERY_HEADS + KV_HEADS))
            y *= factor * uintBitsToFloat(uvec2(weights.data[gain], weights.data[gain + PAIR_GAP]));
        rope_and_store(token, first + i, y, load_epilogue_inputs(token, first + i));
    }
}
