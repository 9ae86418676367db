#version 450
// A matrix times many tokens on f16 matrix units. Small groups would make int8 units wait for the
// scaling of their sums, so here the scales go into the weights as they are unpacked.
// In a round, each thread unpacks one word of one row: THREADS / ROWS words of each.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
// Unless it is coherent, NVIDIA's compiler puts off the next round's loads until they are needed.
#define STREAMED readonly workgroupcoherent
#define STAGES_GRID
#include "common.glsl"
#include "shape.glsl"
#include "weights.glsl"
#include "epilogue.glsl"
#include "prepared.glsl"

layout(constant_id = 2) const uint TOKENS = 128;  // in the workgroup's tile
layout(constant_id = 3) const uint PAIRS = 64;
layout(constant_id = 4) const uint TOKEN_UNITS = 4;  // matrices that a subgroup holds, each way
layout(constant_id = 5) const uint PAIR_UNITS = 2;
layout(constant_id = 6) const uint UNIT_M = 16;  // the shape that the device multiplies
layout(constant_id = 7) const uint UNIT_N = 16;
layout(constant_id = 8) const uint UNIT_K = 16;
layout(constant_id = 9) const uint BUFFERS = 2;  // with two, a round needs one barrier

#define Tokens coopmat<float16_t, gl_ScopeSubgroup, UNIT_M, UNIT_K, gl_MatrixUseA>
#define Rows coopmat<float16_t, gl_ScopeSubgroup, UNIT_K, UNIT_N, gl_MatrixUseB>
#define Floats coopmat<float, gl_ScopeSubgroup, UNIT_M, UNIT_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const uint ROWS = 2 * PAIRS, ROW_UNITS = 2 * PAIR_UNITS, UNIT = UNIT_M * UNIT_N;
const uint ROUND_WORDS = THREADS / ROWS, ROUNDS = BLOCKS * WORDS / ROUND_WORDS;
const uint VECTORS = 4 * ROUND_WORDS, LINE = VECTORS + 1;  // the padding spreads lines over the banks
const uint TOKEN_LOADS = CEIL_DIV(TOKENS * VECTORS, THREADS);
const uint BUFFER = (ROWS + TOKENS) * LINE, RESULTS = THREADS / SUBGROUP * UNIT / 2;

// Rows, then tokens. Afterwards it carries the results from the matrix units to `apply_epilogue`.
shared uvec4 tile[BUFFERS * BUFFER > RESULTS ? BUFFERS * BUFFER : RESULTS];

uint first_token, first_pair, token_count;
Strip strip;
uvec4 loaded_tokens[8], halves[4];
Floats sums[TOKEN_UNITS][ROW_UNITS];

// Neighbouring threads have neighbouring rows, so that their stores fall in different banks.
uint own_row() { return THREAD / (8 * ROUND_WORDS) * 8 + THREAD % 8; }
uint own_word() { return THREAD / 8 % ROUND_WORDS; }

void load_weights(uint round) {
    uint word = min(round, ROUNDS - 1) * ROUND_WORDS + own_word();
    strip = load_word(row_to_load(first_pair + own_row() % PAIRS, own_row() / PAIRS), word / WORDS, word % WORDS);
}

void load_tokens(uint round) {
    UNROLLED(i, TOKEN_LOADS) {
        uint index = i * THREADS + THREAD, token = min(first_token + index / VECTORS, token_count - 1);
        loaded_tokens[i] = prepared.data[(token * ROUNDS + min(round, ROUNDS - 1)) * VECTORS + index % VECTORS];
    }
}

// A code in the low bits of 1024.0 makes the half 1024 + code. The middle code comes off exactly,
// and leaves little for the offset to cancel.
void unpack_weights() {
    uint codes[8] = codes_of(strip, 0);
    float weight_step = float(step_of(MODE)), zero = (float(zero_of(MODE)) + CENTER) / weight_step;
    float middle = OFFSETS ? float(1u << MAX_PLANES - 1) : floor(zero);
    UNROLLED(j, 8) {
        vec2 line = line_of(strip, 4 * j / GROUP);
        float scale = line.x * weight_step;
        f16vec2 x = f16vec2(scale), y = f16vec2(line.y + scale * (middle - zero));
        UNROLLED(odd, 2) {
            uint shifted = codes[j % MAX_FIELD] >> j - j % MAX_FIELD + 8 * odd;
            uint raised = (shifted & unknown(field_mask(MAX_FIELD) & 0x00ff00ffu)) | 0x64006400u;
            precise f16vec2 centered = unpackFloat2x16(raised) - f16vec2(1024.0 + middle);
            halves[j / 2][j % 2 * 2 + odd] = packFloat2x16(OFFSETS || middle != zero ? fma(centered, x, y) : centered * x);
        }
    }
}

void stage(uint round) {
    uint first = round % BUFFERS * BUFFER;
    UNROLLED(i, 4) tile[first + own_row() * LINE + 4 * own_word() + i] = halves[i];
    UNROLLED(i, TOKEN_LOADS) {
        uint index = i * THREADS + THREAD;
        if (TOKENS * VECTORS % THREADS == 0 || index < TOKENS * VECTORS)
            tile[first + (ROWS + index / VECTORS) * LINE + index % VECTORS] = loaded_tokens[i];
    }
}

#include "matrix_tile.glsl"

void multiply_step(uint first) {
    Rows rows[ROW_UNITS];
    UNROLLED(n, ROW_UNITS) coopMatLoad(rows[n], tile, first + row_at(n) * LINE, LINE, BY_COLUMNS);
    UNROLLED(m, TOKEN_UNITS) {
        Tokens tokens;
        coopMatLoad(tokens, tile, first + (ROWS + token_at(m)) * LINE, LINE, BY_ROWS);
        UNROLLED(n, ROW_UNITS) sums[m][n] = coopMatMulAdd(tokens, rows[n], sums[m][n]);
    }
}

void multiply(uint round) {
    const uint steps = 32 * ROUND_WORDS / UNIT_K, at_once = ON_CPU ? 1 : 2;
    UNROLLED_ON_GPU(run, steps / at_once)
        REPEATED(k, at_once, multiply_step(round % BUFFERS * BUFFER + (run * at_once + k) * UNIT_K / 8))
}

void store_sums(uint m, uint n, uint at) { coopMatStore(sums[m][n], tile, at / 4, UNIT_N / 4, BY_ROWS); }
int stored_sum(uint at) { return int(tile[at / 4][at % 4]); }
float token_factor(uint token) { return scale_of(act_scales.data[token]); }

void main() {
    first_token = gl_WorkGroupID.x * TOKENS;
    first_pair = gl_WorkGroupID.y * PAIRS;
    token_count = step.count;
    if (first_token >= token_count || !choose_expert(first_token)) return;

    UNROLLED(m, TOKEN_UNITS) UNROLLED(n, ROW_UNITS) sums[m][n] = Floats(0.0);
    load_weights(0);
    load_tokens(0);
    stage_grid();
    if (SHARED_GRID > 0) barrier();
    unpack_weights();
    load_weights(1);
    [[dont_unroll]] for (uint round = 0; round < ROUNDS; ++round) {
        stage(round);
        barrier();
        // The next round's weights are unpacked while the matrix units work.
        unpack_weights();
        load_tokens(round + 1);
        load_weights(round + 2);
        multiply(round);
        if (BUFFERS == 1) barrier();
    }
    barrier();
    // Times a 1 that the compiler cannot see. Otherwise NVIDIA's copies every sum, in every round,
    // to where the stores want it.
    UNROLLED(m, TOKEN_UNITS) UNROLLED(n, ROW_UNITS) sums[m][n] = sums[m][n] * float(min(push.rows, 1));
    tile_epilogue();
}
