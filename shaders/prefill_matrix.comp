#version 450
// A matrix times many tokens on int8 matrix units. For each block, the workgroup unpacks its rows'
// planes to int8 in shared memory once, and every subgroup multiplies a part of the tile.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
// Unless it is coherent, NVIDIA's compiler puts off the next block's loads until they are needed.
#define STREAMED readonly workgroupcoherent
#include "common.glsl"
#include "shape.glsl"
#include "weights.glsl"
#include "sq.glsl"
#include "epilogue.glsl"
#include "prepared.glsl"
#include "matrix_units.glsl"

layout(constant_id = 2) const uint TOKENS = 128;  // in the workgroup's tile
layout(constant_id = 3) const uint PAIRS = 64;
layout(constant_id = 4) const uint TOKEN_UNITS = 4;  // matrices that a subgroup holds, each way
layout(constant_id = 5) const uint PAIR_UNITS = 1;

const uint ROWS = 2 * PAIRS, ROW_UNITS = 2 * PAIR_UNITS;
const uint VECTORS = WIDTH / 16;
#ifndef UNPADDED
const uint LINE = WIDTH / 4 + 4;  // words; the padding spreads a unit's lines over the banks
#else  // for `vkq bench ablation`
const uint LINE = WIDTH / 4;
#endif
const uint ROW_PARTS = THREADS > ROWS ? THREADS / ROWS : 1;  // threads that share a row's block
const uint ROW_LOADS = CEIL_DIV(ROWS, THREADS);
const uint TOKEN_LOADS = CEIL_DIV(TOKENS * VECTORS, THREADS);
const uint SUMMARY_LOADS = CEIL_DIV(TOKENS * GROUPS, THREADS);
const uint OPERANDS = (ROWS + TOKENS) * LINE, RESULTS = THREADS / SUBGROUP * 2 * UNIT;

// Rows, then tokens. Afterwards it carries the results from the matrix units to `apply_epilogue`.
shared uint tile[OPERANDS > RESULTS ? OPERANDS : RESULTS];
shared uint row_scales[GROUPS * ROWS], row_offsets[GROUPS * ROWS];
shared uint token_scales[TOKEN_SCALES * TOKENS], token_sums[GROUPS * TOKENS];

uint first_token, first_pair, token_count;
Strip strips[2];
uvec4 loaded_tokens[16];
uvec2 loaded_act_scales[8];

uint own_row(uint i) { return (i * THREADS + THREAD) % ROWS; }

void load_block(uint block) {
    UNROLLED(i, ROW_LOADS) {
        uint row = own_row(i);
        strips[i] = load_strip(row_to_load(first_pair + row % PAIRS, row / PAIRS), block);
    }
    UNROLLED(i, TOKEN_LOADS) {
        uint index = i * THREADS + THREAD;
        uint token = min(first_token + index / VECTORS, token_count - 1);
        loaded_tokens[i] = prepared.data[(token * BLOCKS + block) * VECTORS + index % VECTORS];
    }
    UNROLLED(i, SUMMARY_LOADS) {
        uint index = i * THREADS + THREAD;
        uint token = min(first_token + index % TOKENS, token_count - 1);
        loaded_act_scales[i] = act_scales.data[(token * BLOCKS + block) * GROUPS + index / TOKENS % GROUPS];
    }
}

// Threads that share a row take whole spans of it.
bool stages(uint word) { return ROW_PARTS == 1 || word / (SPAN / 32) % ROW_PARTS == THREAD / ROWS; }

void stage_values(Strip strip, uint row, uint field) {
    uvec4 marks;
    if (SQ) marks = take_marks(strip);
    UNROLLED(word, WORDS) if (stages(word)) {
        uint bytes[8] = weight_bytes(strip, word, field, SQ ? ratio_of(strip) : 1);
        UNROLLED(j, 8) tile[row * LINE + word * 8 + j] = bytes[j];
    }
    // High weights go into the zeros at their marks, so the matrix units see one int8 matrix. No
    // other thread writes these words, but an atomic needs no load to wait for.
    if (SQ) UNROLLED(span, WIDTH / SPAN) if (stages(span * SPAN / 32))
        WITH_HIGHS(strip, marks, span, atomicOr(tile[row * LINE + high.quad], placed(high)))
}

void stage_table_values(Strip strip, uint row) {
    UNROLLED(word, WORDS) if (stages(word)) {
        uint bytes[8] = table_bytes(strip, word);
        UNROLLED(j, 8) tile[row * LINE + word * 8 + j] = bytes[j];
    }
}

void stage_scales(Strip strip, uint row) {
    UNROLLED(g, GROUPS) {
        uvec2 affine = scale_and_offset(strip, g);
        row_scales[g * ROWS + row] = affine.x;
        if (NEEDS_SUMS) row_offsets[g * ROWS + row] = affine.y;
    }
}

void stage_block() {
    UNROLLED(i, ROW_LOADS) {
        if (CODE_PLANES > 0) stage_table_values(strips[i], own_row(i));
        else { WITH_FIELD(planes_of(strips[i].mode), stage_values(strips[i], own_row(i), field)) }
        if (ROW_PARTS == 1 || THREAD < ROWS) stage_scales(strips[i], own_row(i));
    }
    UNROLLED(i, TOKEN_LOADS) {
        uint index = i * THREADS + THREAD, at = (ROWS + index / VECTORS) * LINE + index % VECTORS * 4;
        if (TOKENS * VECTORS % THREADS == 0 || index < TOKENS * VECTORS)
            UNROLLED(c, 4) tile[at + c] = loaded_tokens[i][c];
    }
    UNROLLED(i, SUMMARY_LOADS) {
        uint index = i * THREADS + THREAD;
        if (index < TOKEN_SCALES * TOKENS) token_scales[index] = loaded_act_scales[i].x;
        if (NEEDS_SUMS && index < TOKENS * GROUPS) token_sums[index] = token_sum_of(loaded_act_scales[i]);
    }
}

#include "matrix_tile.glsl"

Floats float_sums[TOKEN_UNITS][ROW_UNITS];
Ints int_sums[TOKEN_UNITS][ROW_UNITS];

// Each product loads its own operands. Once unrolled, a GPU's compiler merges the repeated loads.
void multiply_block() {
    UNROLLED(m, TOKEN_UNITS) {
        UNROLLED(n, ROW_UNITS) {
            Floats block_sum = Floats(-0.0);  // adding to -0 changes nothing, so the add folds away
            UNROLLED(g, GROUPS) {
                Ints product = Ints(0);
                UNROLLED_ON_GPU(i, STEPS / GROUPS) {
                    uint k = g * (STEPS / GROUPS) + i;
                    Tokens tokens;
                    Rows rows;
                    coopMatLoad(rows, tile, row_at(n) * LINE + k * UNIT_K / 4, LINE, BY_COLUMNS);
                    coopMatLoad(tokens, tile, (ROWS + token_at(m)) * LINE + k * UNIT_K / 4, LINE, BY_ROWS);
                    product = coopMatMulAdd(tokens, rows, product);
                }
                uint row = g * ROWS + row_at(n), token = g * TOKENS + token_at(m);
                if (EXACT) SCALED(Ints, product, row, token, int_sums[m][n])
                else SCALED(Floats, product, row, token, block_sum)
                if (!EXACT && (ACT_GROUP > 0 || g == GROUPS - 1))
                    ADD_TIMES_TOKEN_SCALE(float_sums[m][n], block_sum, g % TOKEN_SCALES * TOKENS + token_at(m))
            }
        }
    }
}

void store_sums(uint m, uint n, uint at) {
    if (EXACT) coopMatStore(int_sums[m][n], tile, at, UNIT_N, BY_ROWS);
    else coopMatStore(float_sums[m][n], tile, at, UNIT_N, BY_ROWS);
}
int stored_sum(uint at) { return without_lift(ivec2(tile[at])).x; }
float token_factor(uint token) { return 1.0; }

void main() {
    first_token = gl_WorkGroupID.y * TOKENS;
    first_pair = gl_WorkGroupID.x * PAIRS;
    token_count = step.count;
    if (first_token >= token_count || !choose_expert(first_token)) return;

    UNROLLED(m, TOKEN_UNITS) UNROLLED(n, ROW_UNITS) {
        float_sums[m][n] = Floats(0.0);
        int_sums[m][n] = Ints(0);
    }
    load_block(0);
    [[dont_unroll]] for (uint block = 0; block < BLOCKS; ++block) {
        stage_block();
        barrier();
        load_block(min(block + 1, BLOCKS - 1));  // in flight while the matrix units work
        multiply_block();
        barrier();
    }
    // Times a 1 that the compiler cannot see. Otherwise NVIDIA's copies every sum, in every round,
    // to where the stores want it.
    UNROLLED(m, TOKEN_UNITS) UNROLLED(n, ROW_UNITS) float_sums[m][n] = float_sums[m][n] * float(min(push.rows, 1));
    tile_epilogue();
}
