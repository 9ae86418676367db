#version 450
// Copies a run of a step's rows into a step of their own, for kernels that work on that run alone.
#include "common.glsl"

layout(constant_id = 92) const uint RING_PAGES = 0;  // if not 0, slots are those of each sequence's ring
const uint RING_SLOTS = RING_PAGES == 0 ? PAGE : RING_PAGES * PAGE;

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
    if (RING_PAGES != 0) row.slot = row.sequence * RING_SLOTS + row.position % RING_SLOTS;
    microbatch.row[index] = row;
}
