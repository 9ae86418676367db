#version 450
// Attention for consecutive rows of one sequence, on f16 matrix units. A workgroup takes one head
// and a tile of rows; each subgroup owns UNIT_M of them. Scores go through shared memory for the
// softmax, since a cooperative matrix doesn't say which lane holds what. The sums of a wide head
// would not fit in registers, so PARTS workgroups each find all the scores and some of the sums.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "common.glsl"
#include "exchange.glsl"
#include "attention_inputs.glsl"
#include "soft_cap.glsl"

layout(constant_id = 2) const uint UNIT_M = 16;
layout(constant_id = 3) const uint UNIT_N = 16;
layout(constant_id = 4) const uint UNIT_K = 16;
layout(constant_id = 5) const uint PARTS = 1;
layout(constant_id = 54) const float CAP = 0.0;  // if not 0, a soft cap on the scaled scores

#define Left coopmat<float16_t, gl_ScopeSubgroup, UNIT_M, UNIT_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, UNIT_K, UNIT_N, gl_MatrixUseB>
#define Floats coopmat<float, gl_ScopeSubgroup, UNIT_M, UNIT_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const uint SUM_UNITS = HEAD_SIZE / UNIT_N / PARTS;
const uint SPAN = 32;  // positions at a time
const uint ROWS = THREADS / SUBGROUP * UNIT_M;  // at most 2 * SPAN
const uint LANES = SUBGROUP / UNIT_M;  // that share a row's softmax; at most 4
const uint OWN = SPAN / LANES;  // scores that a lane has
// Lines are padded to spread them over the banks.
const uint LINE = HEAD_VECTORS + 1, SCORE_LINE = SPAN / 4 + 1, WEIGHT_LINE = SPAN / 8 + 1;
const uint LOADS = CEIL_DIV(2 * SPAN * HEAD_VECTORS, THREADS);

shared uvec4 tile[2 * SPAN * LINE];  // keys, then values; at the start, queries
shared vec4 scores[ROWS * SCORE_LINE];
shared uvec4 weights[ROWS * WEIGHT_LINE];
shared float factors[ROWS];

uvec4 loaded[LOADS];

// Positions past `last` repeat it, so nothing stale is read.
void load_span(uint sequence, uint first, uint last, uint head) {
    uint at = keys_at(sequence, first, head);
    UNROLLED(i, LOADS) {
        uint index = i * THREADS + THREAD, line = index / HEAD_VECTORS % (2 * SPAN);
        uint offset = min(line % SPAN, last - first) * HEAD_VECTORS + line / SPAN * KEYS_TO_VALUES;
        loaded[i] = cached(at + offset + index % HEAD_VECTORS);
    }
}

void main() {
    // The last rows have the most work, so they start first.
    uint head = first_query_head() + gl_WorkGroupID.x;
    uint first_token = (gl_NumWorkGroups.y - 1 - gl_WorkGroupID.y) * ROWS;
    uint first_unit = PARTS == 1 ? 0 : gl_WorkGroupID.z * SUM_UNITS;
    if (first_token >= step.count) return;
    uint live = min(step.count - first_token, ROWS);
    Row start = step.row[first_token];
    uint last = start.position + live - 1;
    uint top_row = gl_SubgroupID * UNIT_M, row = THREAD / LANES, lane = THREAD % LANES;
    uint position = min(start.position + row, last);

    uint first = oldest_seen(start.position) / SPAN * SPAN;
    load_span(start.sequence, first, last, head);
    for (uint i = THREAD; i < ROWS * HEAD_VECTORS; i += THREADS) {
        uint token = first_token + min(i / HEAD_VECTORS, live - 1);
        uint at = ((token * QUERY_HEADS + head) * HEAD_VECTORS + i % HEAD_VECTORS) * 2;
        vec4 a = query.data[at] * push.scale, b = query.data[at + 1] * push.scale;
        tile[i / HEAD_VECTORS * LINE + i % HEAD_VECTORS] =
            uvec4(halves_or_nan(a.xy), halves_or_nan(a.zw), halves_or_nan(b.xy), halves_or_nan(b.zw));
    }
    barrier();
    Left q[HEAD_SIZE / UNIT_K];
    UNROLLED(k, HEAD_SIZE / UNIT_K) coopMatLoad(q[k], tile, top_row * LINE + k * UNIT_K / 8, LINE, BY_ROWS);
    Floats sums[SUM_UNITS], factor;
    UNROLLED(n, SUM_UNITS) sums[n] = Floats(0.0);
    float largest = LOWEST, mass = 0.0;

    for (; first <= last; first += SPAN) {
        barrier();
        UNROLLED(i, LOADS) {
            uint index = i * THREADS + THREAD;
            if (index < 2 * SPAN * HEAD_VECTORS) tile[index / HEAD_VECTORS * LINE + index % HEAD_VECTORS] = as_halves(loaded[i]);
        }
        barrier();
        if (first + SPAN <= last) load_span(start.sequence, first + SPAN, last, head);

        UNROLLED_ON_GPU(unit, SPAN / UNIT_N) {
            uint n = unit * UNIT_N;
            Floats score = Floats(0.0);
            UNROLLED(k, HEAD_SIZE / UNIT_K) {
                Right keys;
                coopMatLoad(keys, tile, n * LINE + k * UNIT_K / 8, LINE, BY_COLUMNS);
                score = coopMatMulAdd(q[k], keys, score);
            }
            coopMatStore(score, scores, top_row * SCORE_LINE + n / 4, SCORE_LINE, BY_ROWS);
        }
        subgroupBarrier();

        vec4 own[OWN / 4];
        float top = largest;
        UNROLLED(i, OWN / 4) {
            bvec4 seen = sees(position, first + lane * OWN + 4 * i);
            own[i] = scores[row * SCORE_LINE + lane * OWN / 4 + i];
            own[i] = mix(vec4(LOWEST), CAP == 0.0 ? own[i] : soft_cap(own[i], CAP), seen);
            top = max(top, max4(own[i]));
        }
        top = max_lanes(top, LANES);
        float shrink = exp2(largest - top);
        largest = top;
        mass *= shrink;
        UNROLLED(i, OWN / 4) {
            own[i] = exp2(own[i] - max(top, 0.5 * LOWEST));  // zero, even if nothing was seen yet
            mass += sum4(own[i]);
        }
        UNROLLED(i, OWN / 8) weights[row * WEIGHT_LINE + lane * OWN / 8 + i] = narrow(own[2 * i], own[2 * i + 1]);
        if (lane == 0) factors[row] = shrink;
        subgroupBarrier();

        coopMatLoad(factor, factors, top_row, 0, BY_COLUMNS);
        UNROLLED(n, SUM_UNITS) sums[n] = sums[n] * factor;
        UNROLLED_ON_GPU(unit, SPAN / UNIT_K) {
            uint k = unit * UNIT_K;
            Left weight;
            coopMatLoad(weight, weights, top_row * WEIGHT_LINE + k / 8, WEIGHT_LINE, BY_ROWS);
            UNROLLED(n, SUM_UNITS) {
                Right values;
                coopMatLoad(values, tile, (SPAN + k) * LINE + (first_unit + n) * UNIT_N / 8, LINE, BY_ROWS);
                sums[n] = coopMatMulAdd(weight, values, sums[n]);
            }
        }
    }

    if (SINKS && lane == 0) mass += exp2(min(sinks.data[head] - largest, 120.0));
    float inverse = 1.0 / sum_lanes(mass, LANES);
    uint out_at = ((first_token + row) * QUERY_HEADS + head) * HEAD_SIZE;
    [[dont_unroll]] for (uint n = 0; n < SUM_UNITS; ++n) {
        subgroupBarrier();
        // Indexing by n would move the sums out of registers.
        UNROLLED(i, SUM_UNITS) if (i == n) coopMatStore(sums[i], scores, top_row * SCORE_LINE, SCORE_LINE, BY_ROWS);
        subgroupBarrier();
        for (uint i = lane; i < UNIT_N / 4 && row < live; i += LANES) {
            vec4 y = scores[row * SCORE_LINE + i] * inverse;
            UNROLLED(c, 4) result.data[out_at + natural_order((first_unit + n) * UNIT_N + 4 * i + c)] = y[c];
        }
    }
}
