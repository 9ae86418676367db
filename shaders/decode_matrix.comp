#version 450
// A matrix times UNIT_M tokens on int8 matrix units. So few tokens make few tiles, so the blocks of
// a row are dealt out to the subgroups. Each unpacks its own, and they meet only to add their sums.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "common.glsl"
#include "shape.glsl"
#include "weights.glsl"
#include "epilogue.glsl"
#include "prepared.glsl"
#include "matrix_units.glsl"

layout(constant_id = 3) const uint PAIRS = 16;

const uint STAGED = 2;  // words of a row that are unpacked at a time
const uint SLICES = THREADS / SUBGROUP, ROWS = 2 * PAIRS;
const uint ROW_UNITS = ROWS / UNIT_N, ROW_LOADS = ROWS / SUBGROUP;
const uint VECTORS = WIDTH / 16, TOKEN_LOADS = UNIT_M * VECTORS / SUBGROUP;
// A group of 16 is half of a product of 32. Zeros then lie between two groups of a token, so that
// one load sees the first and the zeros, and another the zeros and the second.
const bool HALVED = GROUP < UNIT_K;
const uint STEP_COLUMNS = HALVED ? GROUP : UNIT_K, PRODUCTS = WIDTH / STEP_COLUMNS;
// In words. The padding spreads a unit's lines over the banks.
const uint LINE = 8 * STAGED + 4, TOKEN_LINE = (HALVED ? 3 : 2) * WIDTH / 8 + 4;
const uint ROW_AREA = ROWS * (LINE > UNIT_M ? LINE : UNIT_M);
const uint AREA = ROW_AREA > UNIT_M * TOKEN_LINE ? ROW_AREA : UNIT_M * TOKEN_LINE;
const uint STAGED_STEPS = 32 * STAGED / STEP_COLUMNS, GROUP_STEPS = GROUP / STEP_COLUMNS;

// Each subgroup has its own part of these. The tile holds in turn its tokens, its rows and its sums.
shared uint tile[SLICES * AREA];
shared uint row_scales[SLICES * GROUPS * ROWS], row_offsets[SLICES * GROUPS * ROWS];
shared uint token_scales[SLICES * TOKEN_SCALES * UNIT_M], token_sums[SLICES * GROUPS * UNIT_M];

uint first_token, first_pair, token_count;
Strip next_strips[2];
uvec4 loaded_tokens[8];
uvec2 loaded_act_scales[8];
Floats float_sums[ROW_UNITS];
Ints int_sums[ROW_UNITS];

uint own_index(uint i) { return i * SUBGROUP + gl_SubgroupInvocationID; }
uint own_group(uint g) { return gl_SubgroupID * GROUPS + g; }
uint own_token_scales(uint g) { return (gl_SubgroupID * TOKEN_SCALES + g % TOKEN_SCALES) * UNIT_M; }

void load_block(uint block) {
    block = min(block, BLOCKS - 1);
    UNROLLED(i, ROW_LOADS)
        next_strips[i] = load_strip(row_to_load(first_pair + own_index(i) % PAIRS, own_index(i) / PAIRS), block);
    UNROLLED(i, TOKEN_LOADS) {
        uint token = min(first_token + own_index(i) / VECTORS, token_count - 1);
        loaded_tokens[i] = prepared.data[(token * BLOCKS + block) * VECTORS + own_index(i) % VECTORS];
    }
    uint token = min(first_token + gl_SubgroupInvocationID % UNIT_M, token_count - 1);
    UNROLLED(g, GROUPS) if (g < TOKEN_SCALES || NEEDS_SUMS)
        loaded_act_scales[g] = act_scales.data[(token * BLOCKS + block) * GROUPS + g];
}

void stage_values(Strip strip, uint row, uint stage, uint field) {
    UNROLLED(word, STAGED) {
        uint bytes[8] = weight_bytes(strip, stage * STAGED + word, field, 1);
        UNROLLED(j, 8) tile[gl_SubgroupID * AREA + row * LINE + word * 8 + j] = bytes[j];
    }
}

void stage_table_values(Strip strip, uint row, uint stage) {
    UNROLLED(word, STAGED) {
        uint bytes[8] = table_bytes(strip, stage * STAGED + word);
        UNROLLED(j, 8) tile[gl_SubgroupID * AREA + row * LINE + word * 8 + j] = bytes[j];
    }
}

// A block past the end of the row counts for nothing.
void stage_scales(bool live) {
    uint token = gl_SubgroupInvocationID;
    UNROLLED(g, GROUPS) {
        if (g < TOKEN_SCALES && token < UNIT_M) token_scales[own_token_scales(g) + token] = loaded_act_scales[g].x;
        if (NEEDS_SUMS && token < UNIT_M)
            token_sums[own_group(g) * UNIT_M + token] = token_sum_of(loaded_act_scales[g]);
        UNROLLED(i, ROW_LOADS) {
            uvec2 affine = live ? scale_and_offset(next_strips[i], g) : uvec2(0);
            row_scales[own_group(g) * ROWS + own_index(i)] = affine.x;
            if (NEEDS_SUMS) row_offsets[own_group(g) * ROWS + own_index(i)] = affine.y;
        }
    }
}

Tokens tokens[PRODUCTS];
Ints products[ROW_UNITS];
Floats block_sums[ROW_UNITS];

// Product `k` of the block, which is `i` of those that are staged.
void multiply_unit(Tokens own, uint k, uint i, uint n) {
    Rows rows;
    coopMatLoad(rows, tile, gl_SubgroupID * AREA + n * UNIT_N * LINE + (HALVED ? i / 2 : i) * UNIT_K / 4, LINE, BY_COLUMNS);
    if (k % GROUP_STEPS == 0) products[n] = Ints(0);
    products[n] = coopMatMulAdd(own, rows, products[n]);
    if ((k + 1) % GROUP_STEPS != 0) return;
    uint group = own_group(k / GROUP_STEPS), row = group * ROWS + n * UNIT_N;
    if (EXACT) SCALED(Ints, products[n], row, group * UNIT_M, int_sums[n])
    else SCALED(Floats, products[n], row, group * UNIT_M, block_sums[n])
    if (!EXACT && (ACT_GROUP > 0 || k + 1 == PRODUCTS))
        ADD_TIMES_TOKEN_SCALE(float_sums[n], block_sums[n], own_token_scales(k / GROUP_STEPS))
}

void multiply_step(uint stage, uint i) {
    Tokens own = tokens[stage * STAGED_STEPS];  // as tokens[k], but with no index to compute
    UNROLLED(j, STAGED_STEPS) if (j == i) own = tokens[stage * STAGED_STEPS + j];
    UNROLLED(n, ROW_UNITS) multiply_unit(own, stage * STAGED_STEPS + i, i, n);
}

void stage_rows(Strip strip, uint row, uint stage) {
    if (CODE_PLANES > 0) stage_table_values(strip, row, stage);
    else { WITH_FIELD(planes_of(strip.mode), stage_values(strip, row, stage, field)) }
}

void multiply_stage(Strip strips[2], uint stage) {
    subgroupBarrier();
    UNROLLED(i, ROW_LOADS) stage_rows(strips[i], own_index(i), stage);
    subgroupBarrier();
    const uint at_once = ON_CPU ? 1 : STAGED_STEPS;
    UNROLLED_ON_GPU(run, STAGED_STEPS / at_once) REPEATED(i, at_once, multiply_step(stage, run + i))
}

void multiply_block(uint block) {
    subgroupBarrier();
    UNROLLED(i, TOKEN_LOADS) {
        uint line = gl_SubgroupID * AREA + own_index(i) / VECTORS * TOKEN_LINE, v = own_index(i) % VECTORS;
        UNROLLED(c, 4) tile[line + (HALVED ? v / 2 * 12 + v % 2 * 8 : v * 4) + c] = loaded_tokens[i][c];
        if (HALVED) UNROLLED(c, 2) tile[line + v / 2 * 12 + 4 + v % 2 * 2 + c] = 0;
    }
    stage_scales(BLOCKS % SLICES == 0 || block < BLOCKS);
    Strip strips[2] = next_strips;
    if (block + SLICES < BLOCKS) load_block(block + SLICES);
    subgroupBarrier();
    UNROLLED(k, PRODUCTS) {
        uint at = HALVED ? k / 2 * 12 + k % 2 * 4 : k * UNIT_K / 4;
        coopMatLoad(tokens[k], tile, gl_SubgroupID * AREA + at, TOKEN_LINE, BY_ROWS);
    }
    UNROLLED(n, ROW_UNITS) block_sums[n] = Floats(-0.0);  // adding to -0 folds away
    multiply_stage(strips, 0);
    if (WORDS > STAGED) multiply_stage(strips, 1);
}

void main() {
    first_token = gl_WorkGroupID.y * UNIT_M;
    first_pair = gl_WorkGroupID.x * PAIRS;
    token_count = step.count;
    if (first_token >= token_count) return;

    load_block(gl_SubgroupID);
    UNROLLED(n, ROW_UNITS) {
        float_sums[n] = Floats(0.0);
        int_sums[n] = Ints(0);
    }
    // Every subgroup makes as many rounds, since lavapipe counts a subgroup's barrier as a full one.
    [[dont_unroll]] for (uint first = 0; first < BLOCKS; first += SLICES) multiply_block(first + gl_SubgroupID);

    subgroupBarrier();
    UNROLLED(n, ROW_UNITS) {
        float_sums[n] = float_sums[n] * float(min(push.rows, 1));  // as in prefill_matrix.comp
        if (EXACT) coopMatStore(int_sums[n], tile, gl_SubgroupID * AREA + n * UNIT, UNIT_N, BY_ROWS);
        else coopMatStore(float_sums[n], tile, gl_SubgroupID * AREA + n * UNIT, UNIT_N, BY_ROWS);
    }
    barrier();
    for (uint i = THREAD; i < UNIT_M * PAIRS; i += THREADS) {
        uint token = first_token + i % UNIT / UNIT_N, pair = first_pair + i / UNIT * UNIT_N + i % UNIT_N;
        if (token >= token_count) continue;
        EpilogueInputs operands = load_epilogue_inputs(token, pair);
        ivec2 total = ivec2(0);
        UNROLLED(s, SLICES) UNROLLED(side, 2)
            total[side] = add_sums(total[side], int(tile[s * AREA + side * UNIT_M * PAIRS + i]));
        apply_epilogue(token, pair, without_lift(total), 1.0, operands);
    }
}
