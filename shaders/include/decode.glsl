// A matrix times 1 to 8 tokens. Threads run across PAIRS pairs of rows, so a subgroup reads whole
// planes of one block, and the blocks of a row are dealt out to THREADS / PAIRS slices.
// With SUBGROUPS, each workgroup also quantizes the input, which saves a dispatch and a barrier.
#if !defined(POPCOUNT) && !defined(FLOATS)
#extension GL_EXT_integer_dot_product : require
#endif
#define STAGES_GRID
#include "common.glsl"
#include "shape.glsl"
#include "weights.glsl"
#include "epilogue.glsl"

layout(constant_id = 2) const uint TOKENS = 1;
layout(constant_id = 3) const uint PAIRS = 16;
layout(constant_id = 4) const uint AHEAD = 1;  // blocks that a thread has in flight
// If not, a thread loads a block only once it is done with the last, and others hide the wait. AHEAD is 1.
layout(constant_id = 5) const bool LOADS_EARLY = true;
layout(constant_id = 58) const bool FEW_REGISTERS = false;

#define SIDES 2
#include "matmul.glsl"

const uint SLICES = THREADS / PAIRS;
const uint ROUNDS = CEIL_DIV(BLOCKS, SLICES) * PARTS;
const uint LEAD = LOADS_EARLY ? AHEAD : 0;  // rounds from a load to its use

// For experts, TOKENS is 1, and each row of the table has its own workgroups. Floats may have
// several tiles of tokens.
#ifdef FLOATS
#define FIRST_TOKEN (gl_WorkGroupID.y * TOKENS)
#else
#define FIRST_TOKEN (EXPERT_ROWS > 0 ? gl_WorkGroupID.y : 0)
#endif

shared ivec2 partial[TOKENS * THREADS];

#ifdef SUBGROUPS
#include "quantize_in_workgroup.glsl"
#else
#include "prepared.glsl"

uvec4 activation(uint token, uint block, uint index) {
    return prepared.data[((FIRST_TOKEN + token) * BLOCKS + block) * VECTORS + index];
}
uint activation_word(uint token, uint block, uint index) {
    return prepared.data[((FIRST_TOKEN + token) * BLOCKS + block) * VECTORS + index / 4][index % 4];
}
uvec2 act_scale(uint token, uint block, uint group) {
    return act_scales.data[((FIRST_TOKEN + token) * BLOCKS + block) * GROUPS + group];
}
void choose_input(uint choice) {}
void request_input(uint pass) {}
void take_input() {
    if (SHARED_GRID > 0) barrier();
}
float input_factor(uint token) { return 1.0; }
#endif

uint block_in(uint round) { return round / PARTS * SLICES + THREAD / PAIRS; }

void load_pair(uint pair, uint round, out Strip strips[2]) {
    // Clamping is cheaper than a branch, which would also keep loads from being issued together.
    uint block = BLOCKS % SLICES != 0 ? min(block_in(round), BLOCKS - 1) : block_in(round);
    UP_TO_2(side, 2, strips[side] = load_part(row_to_load(pair, side), block, round % PARTS))
}

Strip held[AHEAD][2];

// The input is asked for first, or it would queue behind the weights. They are then on their way
// while `take_input` quantizes it.
void request_operands(uint pair) {
    request_input(0);
    UP_TO_1(i, LEAD, if (i < ROUNDS) load_pair(pair, i, held[i]))
    stage_grid();
}

void multiply_held(uint pair, uint round) {
    UP_TO_1(i, AHEAD, {
        uint block = block_in(round + i);
        Strip strips[2] = held[i];
        if (round + i + LEAD < ROUNDS || !LOADS_EARLY) load_pair(pair, round + i + LEAD, held[i]);
        if (!LOADS_EARLY) strips = held[i];
        if (BLOCKS % (SLICES * AHEAD) == 0 || block < BLOCKS) {
            if (SQ) multiply_highs(strips, block);
            multiply(strips, block);
        }
    })
}

void multiply_pair(uint pair) {
    UNROLLED(token, TOKENS) UNROLLED(side, 2) sums[token][side] = 0;
    // For several tokens, or SQ-format, unrolled code outgrows the instruction cache and takes twice
    // as long. NVIDIA's compiler ignores [[dont_unroll]], so the count is hidden from it. With few
    // registers, a compiler would fill them with the loads of unrolled rounds.
    uint rounds = ROUNDS + ((TOKENS > 1 || SQ || FEW_REGISTERS) && ROUNDS > AHEAD ? push.rows >> 31 : 0);
#ifndef SUBGROUPS
    [[dont_unroll]]
#endif
    for (uint first = 0; first < rounds; first += AHEAD) multiply_held(pair, first);

    UNROLLED(token, TOKENS) partial[token * THREADS + THREAD] = ivec2(sums[token][0], sums[token][1]);
    barrier();
}

ivec2 sum_of_slices(uint token) {
    ivec2 total = ivec2(0);
    UNROLLED(s, SLICES) {
        ivec2 part = partial[token * THREADS + s * PAIRS + THREAD % PAIRS];
        total = ivec2(add_sums(total.x, part.x), add_sums(total.y, part.y));
    }
    return total;
}
