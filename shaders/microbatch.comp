#version 450
// Copies a run of a step's rows into a step of their own, for kernels that work on that run alone.
#include "common.glsl"

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) writeonly buffer Microbatch { uint count; uint unused[3]; Row row[]; } microbatch;

layout(push_constant) uniform Push {
    uint first;
    uint rows;
    uint staged;  // if set, each row's slot is its own index
} push;

void main() {
    uint index = gl_GlobalInvocationID.x;
    if (index == 0) microbatch.count = min(step.count - min(step.count, push.first), push.rows);
    if (index >= push.rows) return;
    Row row = step.row[push.first + index];
    if (push.staged != 0) row.slot = index;
    microbatch.row[index] = row;
}
