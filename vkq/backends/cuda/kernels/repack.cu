// Gathers one part of a matrix's layout from rows as a file holds them: see vkq/weights/raw.py.
// A thread makes one half of the tile that the grid's second axis counts.
#include "common.cuh"

constexpr u32 INVERTED = 1u << 31, NO_BIT = (1u << 30) - 1;

struct Part {
    FIELD u32 out_at;
    FIELD u32 map_at;
    FIELD u32 halves;
    FIELD u32 chunks;
    FIELD u32 units;
    FIELD u32 unit_bytes;
    FIELD u32 row_bytes;
    FIELD u32 holds_floats;
};

// `staged` is as `Repacker` describes it.
KERNEL(THREADS) repack(Part part, const u32* staged, const u32* bit_maps, u16* result, u32* fault) {
    let_next_start();
    wait_for_inputs();
    u32 index = blockIdx.x * THREADS + THREAD, tile_halves = 32 * part.halves * part.chunks * part.units;
    if (index >= tile_halves) return;
    u32 chunk = index / part.halves / 32, unit = 8 * (chunk / part.chunks * part.unit_bytes), bits = 0;
    u32 row = blockIdx.y * 32 + index / part.halves % 32, start = staged[2 * row], word_step = staged[2 * row + 1];
    const u32* map = bit_maps + part.map_at + (chunk % part.chunks * part.halves + index % part.halves) * 16;
    UNROLLED(i, 16) {
        u32 entry = map[i], in_row = unit + (entry & NO_BIT), at = start + in_row / 32 * word_step + in_row % 32;
        bits |= ((in_row < 8 * part.row_bytes ? staged[at / 32] >> at % 32 & 1 : 0) ^ entry / INVERTED) << i;
    }
    if (part.holds_floats && (bits & 0x7c00) == 0x7c00) *fault = 1;
    result[2 * (u64)part.out_at + blockIdx.y * tile_halves + index] = bits;
}
