#version 450
// The plain kernel of unary and binary ops, of a look-up by position, of a concatenation, and of a slice,
// whose source has `operand_stride` and which starts at `constant`. A thread does one element.
#include "common.glsl"
#include "functions.glsl"
#include "soft_cap.glsl"

const uint ACTIVATE = 0, SCALE = 1, SOFT_CAP = 2, LOOK_UP = 3, ADD = 4, SUBTRACT = 5, MULTIPLY = 6, SLICE = 7;
const uint CONCAT = 8;
layout(constant_id = 2) const uint FUNCTION = 0;

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Source { float data[]; } source;
layout(binding = 2) readonly buffer Operand { float data[]; } operand;
layout(binding = 3) writeonly buffer Result { float data[]; } result;

layout(push_constant) uniform Push {
    uint width;
    uint stride;
    uint operand_width;  // the same, or 1; in a concatenation, any
    uint operand_stride;
    float constant;
} push;

void main() {
    uint column = gl_GlobalInvocationID.x, token = gl_WorkGroupID.y, at = token * push.stride + column;
    if (token >= step.count || column >= push.width) return;
    if (FUNCTION == CONCAT) {
        uint first = push.width - push.operand_width;
        if (column < first) result.data[at] = source.data[token * CEIL_DIV(first, 4) * 4 + column];
        else result.data[at] = operand.data[token * push.operand_stride + column - first];
        return;
    }
    uint from = FUNCTION == SLICE ? token * push.operand_stride + uint(push.constant) + column : at;
    float x = source.data[FUNCTION == LOOK_UP ? step.row[token].position * push.width + column : from];
    if (FUNCTION == ACTIVATE) x = activate(x);
    if (FUNCTION == SCALE) x *= push.constant;
    if (FUNCTION == SOFT_CAP) x = soft_cap(vec4(x), push.constant).x;
    if (FUNCTION >= ADD && FUNCTION <= MULTIPLY) {
        float y = operand.data[token * push.operand_stride + min(column, push.operand_width - 1)];
        x = FUNCTION == ADD ? x + y : FUNCTION == SUBTRACT ? x - y : ACTIVATION == CLAMPED_SWIGLU ? gated(x, y) : x * y;
    }
    result.data[at] = x;
}
