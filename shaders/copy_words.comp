#version 450
// Copies weights from host memory. A thread issues all its loads first, as the bus is slow to answer.
#include "common.glsl"

const uint LOADS = 8;

layout(binding = 0) readonly buffer Source { uint data[]; } source;
layout(binding = 1) writeonly buffer Result { uint data[]; } result;

layout(push_constant) uniform Push {
    uint words;
    uint height;  // of the grid, as one axis may be too short
} push;

void main() {
    uint group = gl_WorkGroupID.x * push.height + gl_WorkGroupID.y;
    uint first = group * LOADS * THREADS + THREAD, words[LOADS];
    UNROLLED(i, LOADS) words[i] = source.data[min(first + i * THREADS, push.words - 1)];
    UNROLLED(i, LOADS)
        if (first + i * THREADS < push.words) result.data[first + i * THREADS] = words[i];
}
