#version 450
// A matrix times many tokens. A workgroup stages one block of a tile of tokens in shared memory;
// each thread unpacks its rows once, and multiplies them by TOKENS of them.
#if !defined(POPCOUNT) && !defined(FLOATS)
#extension GL_EXT_integer_dot_product : require
#endif
#include "common.glsl"
#include "shape.glsl"
#include "weights.glsl"
#include "epilogue.glsl"
#include "prepared.glsl"

layout(constant_id = 2) const uint TOKENS = 8;
layout(constant_id = 3) const uint PAIRS = 32;  // in the workgroup's tile
layout(constant_id = 4) const uint PAIR_UNITS = 1;  // pairs that a thread has

const uint SIDES = 2 * PAIR_UNITS, ACROSS = PAIRS / PAIR_UNITS;
#include "matmul.glsl"

const uint TILE_TOKENS = THREADS / ACROSS * TOKENS;

#ifndef PADDED
const uint LINE = VECTORS;  // neighbouring threads read the same token, so no two clash in a bank
#else  // for `vkq bench ablation`
const uint LINE = VECTORS + 1;
#endif

shared uvec4 tile[TILE_TOKENS * LINE];
shared uvec2 tile_act_scales[TILE_TOKENS * GROUPS];

uint in_tile(uint token) { return THREAD / ACROSS * TOKENS + token; }
uvec4 activation(uint token, uint block, uint index) { return tile[in_tile(token) * LINE + index]; }
uint activation_word(uint token, uint block, uint index) { return tile[in_tile(token) * LINE + index / 4][index % 4]; }
uvec2 act_scale(uint token, uint block, uint group) { return tile_act_scales[in_tile(token) * GROUPS + group]; }

void stage_tokens(uint first, uint count, uint block) {
    barrier();
    for (uint i = THREAD; i < TILE_TOKENS * VECTORS; i += THREADS) {
        uint token = min(first + i / VECTORS, count - 1);
        tile[i + i / VECTORS * (LINE - VECTORS)] = prepared.data[(token * BLOCKS + block) * VECTORS + i % VECTORS];
    }
#ifndef FLOATS
    for (uint i = THREAD; i < TILE_TOKENS * GROUPS; i += THREADS) {
        uint token = min(first + i / GROUPS, count - 1);
        tile_act_scales[i] = act_scales.data[(token * BLOCKS + block) * GROUPS + i % GROUPS];
    }
#endif
    barrier();
}

void main() {
    uint first = gl_WorkGroupID.y * TILE_TOKENS, count = step.count;
    if (first >= count || !choose_expert(first)) return;
    uint pair = gl_WorkGroupID.x * PAIRS + THREAD % ACROSS;

    UNROLLED(token, TOKENS) UNROLLED(side, SIDES) sums[token][side] = 0;
    for (uint round = 0; round < BLOCKS * PARTS + (BY_WORD ? push.zero : 0); ++round) {
        uint block = round / PARTS;
        Strip strips[SIDES];
        UNROLLED(side, SIDES) strips[side] = load_part(row_to_load(pair + side / 2 * ACROSS, side % 2), block, round % PARTS);
        if (round % PARTS == 0) stage_tokens(first, count, block);
        if (first + in_tile(0) < count) {
            if (SQ) multiply_highs(strips, block);
            multiply(strips, block);
        }
    }

    // One copy of `apply_epilogue` keeps the code small. The sums are picked by comparison, since indexing
    // would move them out of registers.
    [[dont_unroll]] for (uint i = 0; i < TOKENS * PAIR_UNITS; ++i) {
        ivec2 both = ivec2(0);
        UNROLLED(t, TOKENS) UNROLLED(u, PAIR_UNITS)
            both = t * PAIR_UNITS + u == i ? ivec2(sums[t][2 * u], sums[t][2 * u + 1]) : both;
        uint token = first + in_tile(i / PAIR_UNITS), own = pair + i % PAIR_UNITS * ACROSS;
        if (token < count) apply_epilogue(token, own, both, 1.0, load_epilogue_inputs(token, own));
    }
}
