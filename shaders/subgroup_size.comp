#version 450
// Each thread reports on its subgroup. Where subgroups are not as the driver says, other kernels
// would index past their arrays, so the self-test runs this one first.
#include "common.glsl"

layout(binding = 0) readonly buffer Source { uint data[]; } source;
layout(binding = 1) writeonly buffer Result { uvec4 data[]; } result;

void main() {
    uint i = gl_LocalInvocationID.x, one = source.data[i];
    result.data[i] = uvec4(THREAD, subgroupAdd(one), subgroupShuffleXor(THREAD, SUBGROUP / 2), gl_NumSubgroups);
}
