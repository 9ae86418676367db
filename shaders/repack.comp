#version 450
// Gathers one part of a matrix's layout from rows as a file holds them: see vkq/weights/raw.py.
// A thread makes one word of the tile that the grid's second axis counts.
#include "common.glsl"

const uint INVERTED = 1u << 31, NO_BIT = (1u << 30) - 1;

layout(binding = 0) readonly buffer Staged { uint data[]; } staged;  // as `Repacker` describes it
layout(binding = 1) readonly buffer BitMaps { uvec4 data[]; } bit_maps;
layout(binding = 2) writeonly buffer Result { uint data[]; } result;
layout(binding = 3) writeonly buffer Fault { uint found; } fault;

layout(push_constant) uniform Push {
    uint out_at;
    uint map_at;
    uint halves;
    uint chunks;
    uint units;
    uint unit_bytes;
    uint row_bytes;
    uint holds_floats;
} push;

uint gather_half(uint index) {
    uint chunk = index / push.halves / 32, row = gl_WorkGroupID.y * 32 + index / push.halves % 32;
    uint start = staged.data[2 * row], word_step = staged.data[2 * row + 1];
    uint unit = 8 * (chunk / push.chunks * push.unit_bytes), row_bits = 8 * push.row_bytes;
    uint map = push.map_at / 4 + (chunk % push.chunks * push.halves + index % push.halves) * 4, bits = 0;
    UNROLLED(i, 4) {
        uvec4 entries = bit_maps.data[map + i];
        UNROLLED(c, 4) {
            uint in_row = unit + (entries[c] & NO_BIT);
            uint at = start + (in_row < row_bits ? in_row / 32 * word_step + in_row % 32 : 0);
            uint bit = staged.data[at / 32] >> at % 32 & uint(in_row < row_bits);
            bits |= (bit ^ entries[c] / INVERTED) << 4 * i + c;
        }
    }
    if (push.holds_floats != 0 && (bits & 0x7c00u) == 0x7c00u) fault.found = 1;
    return bits;
}

void main() {
    uint word = gl_GlobalInvocationID.x, tile_words = 16 * push.halves * push.chunks * push.units;
    if (word < tile_words)
        result.data[push.out_at + gl_WorkGroupID.y * tile_words + word] = gather_half(2 * word) | gather_half(2 * word + 1) << 16;
}
