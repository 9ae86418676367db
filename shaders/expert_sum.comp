#version 450
// The weighted sum of a token's experts' outputs. A thread does four columns.
#include "common.glsl"
#include "functions.glsl"

layout(constant_id = 2) const uint USED = 2;
layout(constant_id = 3) const bool ADD = false;  // whether the residual is added to the result
layout(constant_id = 4) const bool SHARED = false;  // and a shared expert's output, times its gate

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) readonly buffer Source { vec4 data[]; } source;
layout(binding = 2) readonly buffer Choices { float data[]; } choices;
layout(binding = 3) readonly buffer Residual { vec4 data[]; } residual;
layout(binding = 4) writeonly buffer Result { vec4 data[]; } result;
layout(binding = 5) readonly buffer SharedOutput { vec4 data[]; } shared_output;
layout(binding = 6) readonly buffer SharedGate { vec4 data[]; } shared_gate;

layout(push_constant) uniform Push { uint quads; } push;

void main() {
    uint quad = gl_GlobalInvocationID.x, token = gl_WorkGroupID.y;
    if (token >= step.count || quad >= push.quads) return;
    vec4 sum = ADD ? residual.data[token * push.quads + quad] : vec4(0);
    if (SHARED) sum += shared_output.data[token * push.quads + quad] * sigmoid(shared_gate.data[token].x);
    UNROLLED(i, USED)
        sum += choices.data[token * CEIL_DIV(2 * USED, 4) * 4 + USED + i] * source.data[(token * USED + i) * push.quads + quad];
    result.data[token * push.quads + quad] = sum;
}
