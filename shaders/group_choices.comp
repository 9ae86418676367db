#version 450
// Sorts a table of choices by expert, and pads each expert's rows to whole tiles. One workgroup does it.
// The order within an expert varies from run to run, and no result depends on it.
#extension GL_KHR_memory_scope_semantics : require
#include "common.glsl"

layout(constant_id = 2) const uint EXPERTS = 8;
layout(constant_id = 3) const uint TILE = 32;

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 1) writeonly buffer Table { uint count; uint unused[3]; Row row[]; } table;

shared uint counts[EXPERTS], next_row[EXPERTS];

// The default scope is the device, which needs a feature once the memory model is on.
#define INCREMENT(counter) atomicAdd(counter, 1u, gl_ScopeWorkgroup, 0, 0)

void main() {
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    barrier();
    for (uint i = THREAD; i < step.count; i += THREADS) INCREMENT(counts[step.row[i].sequence]);
    barrier();
    uint first = 0, summed = 0;
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        for (; summed < expert; ++summed) first += CEIL_DIV(counts[summed], TILE) * TILE;
        uint end = first + CEIL_DIV(counts[expert], TILE) * TILE;
        next_row[expert] = first;
        for (uint i = first + counts[expert]; i < end; ++i) table.row[i] = Row(NO_CHOICE, expert, 0, 0);
        if (expert == EXPERTS - 1) table.count = end;
    }
    barrier();
    for (uint i = THREAD; i < step.count; i += THREADS) table.row[INCREMENT(next_row[step.row[i].sequence])] = step.row[i];
}
