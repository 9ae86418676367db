#version 450
// The plain kernel of RoPE, which may rotate only a part of each head. A thread does one element.
#include "common.glsl"

layout(constant_id = 2) const uint HEAD_SIZE = 128;
layout(constant_id = 3) const uint PAIRS = 64;

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Source { float data[]; } source;
layout(binding = 2) readonly buffer RopeTable { vec2 data[]; } rope_table;
layout(binding = 3) writeonly buffer Result { float data[]; } result;

layout(push_constant) uniform Push {
    uint width;
    uint stride;
} push;

void main() {
    uint column = gl_GlobalInvocationID.x, token = gl_WorkGroupID.y, at = token * push.stride + column;
    if (token >= step.count || column >= push.width) return;
    uint element = column % HEAD_SIZE;
    float x = source.data[at];
    if (element < 2 * PAIRS) {
        vec2 angle = rope_table.data[step.row[token].position * PAIRS + element % PAIRS];
        x = angle.x * x + angle.y * (element < PAIRS ? -source.data[at + PAIRS] : source.data[at - PAIRS]);
    }
    result.data[at] = x;
}
