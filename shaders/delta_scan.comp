#version 450
// The chunked delta rule for one run, on f16 matrix units. A workgroup is one subgroup, and keeps UNIT_M
// columns of one head's state as sums, transposed. Sums become operands by way of shared memory, where
// each key or row has a line of those columns.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "common.glsl"
#include "delta.glsl"

layout(constant_id = 7) const uint UNIT_M = 16;
layout(constant_id = 8) const uint UNIT_N = 16;
layout(constant_id = 9) const uint UNIT_K = 16;

layout(binding = 3) readonly buffer Chunks { uvec4 data[]; } chunks;
layout(binding = 4) buffer State { vec4 data[]; } state;
layout(binding = 5) writeonly buffer Result { vec4 data[]; } result;

layout(push_constant) uniform Push { uint matrices_at; } push;

#define Left coopmat<float16_t, gl_ScopeSubgroup, UNIT_M, UNIT_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, UNIT_K, UNIT_N, gl_MatrixUseB>
#define Floats coopmat<float, gl_ScopeSubgroup, UNIT_M, UNIT_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const uint STATE_UNITS = KEY_SIZE / UNIT_N, ROW_UNITS = CHUNK_ROWS / UNIT_N, ROW_STEPS = CHUNK_ROWS / UNIT_K;
const uint VECTORS = UNIT_M / 8, FLOAT_LINE = 2 * VECTORS + 1, HALF_LINE = VECTORS | 1;
const uint OWN = CEIL_DIV(CHUNK_ROWS * VECTORS, THREADS);

shared vec4 floats[(KEY_SIZE + CHUNK_ROWS) * FLOAT_LINE];
shared uvec4 halves[KEY_SIZE * HALF_LINE];
// The chunk's queries, keys and mixers. Loaded one by one from memory, each would make the unit wait.
const uint KEY_LINE = KEY_VECTORS + 1, KEYS = CHUNK_ROWS * KEY_LINE, MIXERS = 2 * KEYS;
shared uvec4 operands[MIXERS + DECAYS];

uint head, first_column;
Floats matrix[STATE_UNITS];

uint matrix_at(uint slot, uint unit) {
    uint key = unit * UNIT_N, line = ((slot * VALUE_HEADS + head) * (KEY_SIZE / 16) + key / 16) * VALUE_SIZE + first_column;
    return push.matrices_at / 4 + 4 * line + key % 16 / 4;
}

void store_matrix(uint slot) { UNROLLED(n, STATE_UNITS) coopMatStore(matrix[n], state.data, matrix_at(slot, n), 4, BY_ROWS); }

#define SPILL(sums, line) coopMatStore(sums, floats, (line) * FLOAT_LINE, FLOAT_LINE, BY_COLUMNS)
#define OPERAND(name, k) Left name; coopMatLoad(name, halves, (k) * UNIT_K * HALF_LINE, HALF_LINE, BY_COLUMNS)
#define ADD_PRODUCT(sums, left, at, stride, order) { \
    Right right; \
    coopMatLoad(right, operands, at, stride, order); \
    sums = coopMatMulAdd(left, right, sums); \
}

// Vector i of the lines has eight columns.
uint floats_at(uint i) { return i / VECTORS * FLOAT_LINE + i % VECTORS * 2; }
uint halves_at(uint i) { return i / VECTORS * HALF_LINE + i % VECTORS; }

// These sums are about as large as the residuals, so only those are checked for overflow.
void narrow_lines(uint lines) {
    barrier();
    UNROLLED(pass, CEIL_DIV(lines * VECTORS, THREADS)) {
        uint i = pass * THREADS + THREAD;
        if (lines * VECTORS % THREADS == 0 || i < lines * VECTORS) {
            vec4 a = floats[floats_at(i)], b = floats[floats_at(i) + 1];
            halves[halves_at(i)] = uvec4(packHalf2x16(a.xy), packHalf2x16(a.zw), packHalf2x16(b.xy), packHalf2x16(b.zw));
        }
    }
    barrier();
}

void advance(uint chunk, uint first, uint rows) {
    uint queries = queries_at(chunk, key_head_of(head)), mixers = mixers_at(chunk, head);
    vec4 values[OWN][2];
    float decays[OWN], whole_decay = uintBitsToFloat(chunks.data[mixers + DECAYS + 3].w);
    UNROLLED(pass, OWN) {
        uint i = pass * THREADS + THREAD, t = min(i / VECTORS, rows - 1);
        uint at = (first + t) * SOURCE_QUADS + 2 * KEY_HEADS * KEY_QUADS + (head * VALUE_SIZE + first_column) / 4 + i % VECTORS * 2;
        UNROLLED(side, 2) values[pass][side] = source.data[at + side];
        decays[pass] = uintBitsToFloat(chunks.data[mixers + DECAYS + t / 4][t % 4]);
    }
    UNROLLED_ON_GPU(pass, CEIL_DIV(HEAD_VECTORS + DECAYS, THREADS)) {
        uint i = min(pass * THREADS + THREAD, HEAD_VECTORS + DECAYS - 1);
        uvec4 loaded = chunks.data[i < HEAD_VECTORS ? queries + i : mixers + i - HEAD_VECTORS];
        if (i == pass * THREADS + THREAD) operands[i + min(i / KEY_VECTORS, 2 * CHUNK_ROWS)] = loaded;
    }
    UNROLLED(n, STATE_UNITS) SPILL(matrix[n], n * UNIT_N);
    narrow_lines(KEY_SIZE);

    Floats recalled[ROW_UNITS], outputs[ROW_UNITS], updates[ROW_UNITS], added[ROW_UNITS];
    UNROLLED(n, ROW_UNITS) recalled[n] = outputs[n] = updates[n] = added[n] = Floats(0.0);
    UNROLLED_ON_GPU(k, KEY_SIZE / UNIT_K) {
        OPERAND(left, k);
        UNROLLED(n, ROW_UNITS) {
            uint at = n * UNIT_N * KEY_LINE + k * UNIT_K / 8;
            ADD_PRODUCT(recalled[n], left, KEYS + at, KEY_LINE, BY_COLUMNS)
            ADD_PRODUCT(outputs[n], left, at, KEY_LINE, BY_COLUMNS)
        }
    }
    UNROLLED(n, ROW_UNITS) {
        SPILL(recalled[n], n * UNIT_N);
        SPILL(outputs[n], CHUNK_ROWS + n * UNIT_N);
    }
    barrier();
    // A row past the end repeats the last one's values. Its mixers are zero.
    UNROLLED(pass, OWN) if (pass * THREADS + THREAD < CHUNK_ROWS * VECTORS) {
        uint i = pass * THREADS + THREAD, at = floats_at(i);
        halves[halves_at(i)] = narrow(values[pass][0] - decays[pass] * floats[at], values[pass][1] - decays[pass] * floats[at + 1]);
        UNROLLED(side, 2) values[pass][side] = decays[pass] * floats[CHUNK_ROWS * FLOAT_LINE + at + side];
    }
    barrier();
    UNROLLED_ON_GPU(k, ROW_STEPS) {
        OPERAND(left, k);
        UNROLLED(n, ROW_UNITS) {
            uint at = MIXERS + k * UNIT_K * 2 + n * UNIT_N / 8;
            ADD_PRODUCT(updates[n], left, at, 2, BY_ROWS)
            ADD_PRODUCT(added[n], left, at + TO_OUTPUT, 2, BY_ROWS)
        }
    }
    UNROLLED(n, ROW_UNITS) {
        SPILL(updates[n], n * UNIT_N);
        SPILL(added[n], CHUNK_ROWS + n * UNIT_N);
    }
    narrow_lines(CHUNK_ROWS);
    UNROLLED(n, STATE_UNITS) matrix[n] = matrix[n] * whole_decay;
    UNROLLED_ON_GPU(k, ROW_STEPS) {
        OPERAND(left, k);
        UNROLLED(n, STATE_UNITS) ADD_PRODUCT(matrix[n], left, KEYS + k * UNIT_K * KEY_LINE + n * UNIT_N / 8, KEY_LINE, BY_ROWS)
    }
    UNROLLED(pass, OWN) if (pass * THREADS + THREAD < rows * VECTORS) {
        uint i = pass * THREADS + THREAD, at = (((first + i / VECTORS) * VALUE_HEADS + head) * VALUE_SIZE + first_column) / 4;
        UNROLLED(side, 2) {
            vec4 y = values[pass][side] + floats[CHUNK_ROWS * FLOAT_LINE + floats_at(i) + side];
            result.data[at + i % VECTORS * 2 + side] = y * inversesqrt(float(KEY_SIZE));
        }
    }
    barrier();
}

void main() {
    head = gl_WorkGroupID.x / (VALUE_SIZE / UNIT_M);
    first_column = gl_WorkGroupID.x % (VALUE_SIZE / UNIT_M) * UNIT_M;
    uint row = 0, first_chunk = 0;
    for (uint i = 0; i < gl_WorkGroupID.y && row < step.count; ++i) {
        Run before = run_from(row);
        row += before.rows, first_chunk += chunks_of(before);
    }
    if (row >= step.count) return;
    Run run = run_from(row);
    UNROLLED(n, STATE_UNITS) matrix[n] = Floats(0.0);
    if (run.position > 0) UNROLLED(n, STATE_UNITS) coopMatLoad(matrix[n], state.data, matrix_at(run.source, n), 4, BY_ROWS);
    for (uint index = 0; index < chunks_of(run); ++index) {
        uvec2 span = span_of(run, index);
        advance(first_chunk + index, row + span.x, span.y);
        if (span.x + span.y == run.snapshot_rows) store_matrix(run.snapshot);
    }
    store_matrix(run.target);
}
