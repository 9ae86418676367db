#version 450
// Starts the sums of attention_output.comp from the residual.
#include "common.glsl"
#include "fixed_point.glsl"

layout(constant_id = 2) const uint ROWS = 1;

layout(binding = 0) readonly buffer Residual { float data[]; } residual;
layout(binding = 1) writeonly buffer Result { uint data[]; } result;

void main() {
    uint row = gl_GlobalInvocationID.x;
    if (row >= ROWS) return;
    uvec2 words = to_fixed_point(residual.data[row]);
    UNROLLED(i, 2) result.data[i * ROWS + row] = words[i];
}
