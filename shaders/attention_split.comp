#version 450
// Decode attention over one of SPLITS shares of a long context, on f16 matrix units. A matrix's lines
// are HEADS query heads of one KV head, for each of up to TILE consecutive rows of one sequence. The
// subgroups take spans of positions in turn, each with its own softmax, and meet only at the end.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
// Unless it is coherent, NVIDIA's compiler puts off the next span's loads until they are needed.
#define STREAMED readonly workgroupcoherent
#include "common.glsl"
#include "exchange.glsl"
#include "attention_inputs.glsl"
#include "soft_cap.glsl"

layout(constant_id = 2) const uint HEADS = 1;
layout(constant_id = 3) const uint TILE = 1;
layout(constant_id = 4) const uint SPLITS = 1;  // above 1, attention_combine.comp finishes the job
layout(constant_id = 5) const bool STAGED = false;  // as in attention.comp; then TILE is 1
layout(constant_id = 6) const uint UNIT_M = 16;
layout(constant_id = 7) const uint UNIT_N = 16;
layout(constant_id = 8) const uint UNIT_K = 16;
layout(constant_id = 54) const float CAP = 0.0;  // if not 0, a soft cap on the scaled scores

layout(binding = 6) readonly buffer Staged { uvec4 data[]; } staged;

#define Left coopmat<float16_t, gl_ScopeSubgroup, UNIT_M, UNIT_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, UNIT_K, UNIT_N, gl_MatrixUseB>
#define Floats coopmat<float, gl_ScopeSubgroup, UNIT_M, UNIT_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const uint SUBGROUP_COUNT = THREADS / SUBGROUP, SUM_UNITS = HEAD_SIZE / UNIT_N;
const uint SPAN = 16;  // positions that a subgroup has at a time; at least UNIT_M
const uint LANES = SUBGROUP / UNIT_M, OWN = SPAN / LANES;  // that share a line's softmax, and the scores of each
const uint PIECES = HEAD_SIZE / (BYTES ? 16 : 8), LOADS = CEIL_DIV(SPAN * PIECES, SUBGROUP);  // of 16 bytes
// Lines are padded to spread them over the banks. A head has at least 32 elements.
const uint LINE = HEAD_VECTORS + 1, SCORE_LINE = SPAN / 4 + 1, WEIGHT_LINE = SPAN / 8 + 1;
const uint AREA = SPAN * LINE, UNIT_VECTORS = UNIT_M * UNIT_N / 4, UNITS_IN_AREA = AREA / UNIT_VECTORS;

#define UNIT_BYTE (BYTES ? 128.0 / 127 : 1.0)  // a byte counts 127ths, but is widened as 128ths

shared uvec4 queries[UNIT_M * LINE];
shared uvec4 tile[SUBGROUP_COUNT * AREA];  // a subgroup's keys, scores and values in turn, and at last its sums
shared uvec4 weights[SUBGROUP_COUNT * UNIT_M * WEIGHT_LINE];
shared float factors[SUBGROUP_COUNT * UNIT_M], masses[SUBGROUP_COUNT * UNIT_M];
shared uvec4 newest[2 * PIECES];  // the staged key and value
shared float newest_magnitudes[2];

uint first_token, first_head, rows, last;
uvec4 loaded_keys[LOADS], loaded_values[LOADS];
float key_magnitudes[LOADS], value_magnitudes[LOADS];
Floats sums[SUM_UNITS];
float largest = LOWEST, mass = 0.0;

uint own_area() { return gl_SubgroupID * AREA; }
uint own_line() { return gl_SubgroupInvocationID / LANES; }
uint own_index(uint i) { return i * SUBGROUP + gl_SubgroupInvocationID; }
uint head_of(uint line) { return (first_token + line / HEADS) * QUERY_HEADS + first_head + line % HEADS; }

// With BYTES, a line has the first halves of all its pieces and then the second ones, which keeps its
// stores apart in the banks. `halves_of` swaps the middle two of each four elements.
uint vector_at(uint place) { return BYTES ? place % PIECES * 2 + place / PIECES : place; }
uint element_at(uint column) {
    return vector_at(column / 8) * 8 + (BYTES ? (column & 4) | (column & 1) << 1 | (column & 2) >> 1 : column % 8);
}

// A byte in the low bits of the half 1024.0 needs no conversion from an integer.
uvec4 halves_of(uvec2 bytes, float most) {
    f16vec2 scale = unpackFloat2x16(halves_or_nan(vec2(most)));
    uvec4 halves;
    REPEATED(i, 4, {
        f16vec2 raised = unpackFloat2x16(bytes[i / 2] >> 8 * (i % 2) & 0x00ff00ffu ^ 0x64806480u);  // 1152 + x
        precise f16vec2 fraction = fma(raised, f16vec2(1.0 / 128), f16vec2(-9.0));
        halves[i] = packFloat2x16(fraction * scale);
    })
    return halves;
}

// The rows from `first_token` on that this workgroup serves: none, if an earlier one serves them.
uint run_length(Row start) {
    if (TILE == 1) return 1;
    uint length = 1, most = min(TILE - first_token % TILE, step.count - first_token);
    Row before = step.row[max(first_token, 1) - 1];
    if (first_token % TILE > 0 && before.sequence == start.sequence && before.position + 1 == start.position) return 0;
    for (; length < most; ++length) {
        Row next = step.row[first_token + length];
        if (next.sequence != start.sequence || next.position != start.position + length) break;
    }
    return length;
}

// Positions past `last` repeat it, so nothing stale is read.
void load_span(uint side, uint page, uint first, out uvec4 pieces[LOADS], out float magnitudes[LOADS]) {
    first = min(first, last);
    uint first_line = (keys_in(page, first, first_head) + side * KEYS_TO_VALUES) / HEAD_VECTORS;
    UNROLLED(i, LOADS) {
        uint line = first_line + min(own_index(i) / PIECES, min(last - first, SPAN - 1));
        pieces[i] = cache.data[line * PIECES + own_index(i) % PIECES];
        if (BYTES) magnitudes[i] = cache_scales.data[push.values_at + line];
    }
}

void stage_span(uint side, uint first, uvec4 pieces[LOADS], float magnitudes[LOADS]) {
    subgroupBarrier();
    UNROLLED(i, LOADS) if (SPAN * PIECES % SUBGROUP == 0 || own_index(i) < SPAN * PIECES) {
        uint line = own_index(i) / PIECES, piece = own_index(i) % PIECES, at = own_area() + line * LINE + piece;
        if (STAGED && first + line >= last) pieces[i] = newest[side * PIECES + piece], magnitudes[i] = newest_magnitudes[side];
        tile[at] = BYTES ? halves_of(pieces[i].xy, magnitudes[i]) : pieces[i];
        if (BYTES) tile[at + PIECES] = halves_of(pieces[i].zw, magnitudes[i]);
    }
}

// The row's own key or value, as it will be stored. A lane has one piece.
void round_staged(uint side) {
    uint line = (first_token / PAGE * KV_HEADS + first_head / (QUERY_HEADS / KV_HEADS)) * PAGE + first_token % PAGE;
    uint at = line * HEAD_VECTORS + 2 * min(THREAD, PIECES - 1) + side * (push.staged_values_at / 4);
    vec4 quads[4];
    float most = 1e-20;
    REPEATED(i, 4, {
        uvec4 halves = staged.data[at + i / 2];
        quads[i] = widen(i % 2 == 0 ? halves.xy : halves.zw);
        most = max_or_nan(most, max_magnitude(quads[i]));
    })
    most = max_or_nan_lanes(most, SUBGROUP);
    if (THREAD < PIECES) REPEATED(i, 4, newest[side * PIECES + THREAD][i] = packSnorm4x8(quads[i] / most))
    if (THREAD == 0) newest_magnitudes[side] = most;
}

void stage_queries() {
    for (uint i = THREAD; i < UNIT_M * HEAD_VECTORS; i += THREADS) {
        uint at = (head_of(min(i / HEAD_VECTORS, rows * HEADS - 1)) * HEAD_VECTORS + vector_at(i % HEAD_VECTORS)) * 2;
        vec4 a = query.data[at] * (push.scale * UNIT_BYTE), b = query.data[at + 1] * (push.scale * UNIT_BYTE);
        if (BYTES) a = a.xzyw, b = b.xzyw;
        queries[i / HEAD_VECTORS * LINE + i % HEAD_VECTORS] =
            uvec4(halves_or_nan(a.xy), halves_or_nan(a.zw), halves_or_nan(b.xy), halves_or_nan(b.zw));
    }
}

void find_scores() {
    Floats scores[SPAN / UNIT_N];
    UNROLLED(n, SPAN / UNIT_N) {
        scores[n] = Floats(0.0);
        UNROLLED_ON_GPU(k, HEAD_SIZE / UNIT_K) {
            Left own;
            Right keys;
            coopMatLoad(own, queries, k * UNIT_K / 8, LINE, BY_ROWS);
            coopMatLoad(keys, tile, own_area() + n * UNIT_N * LINE + k * UNIT_K / 8, LINE, BY_COLUMNS);
            scores[n] = coopMatMulAdd(own, keys, scores[n]);
        }
    }
    subgroupBarrier();
    UNROLLED(n, SPAN / UNIT_N) coopMatStore(scores[n], tile, own_area() + n * UNIT_N / 4, SCORE_LINE, BY_ROWS);
}

// Scores go through shared memory, since a cooperative matrix doesn't say which lane holds what.
void find_weights(uint position, uint first) {
    uint lane = gl_SubgroupInvocationID % LANES, line = THREAD / LANES;
    vec4 own[OWN / 4];
    float top = largest;
    UNROLLED(i, OWN / 4) {
        own[i] = uintBitsToFloat(tile[own_area() + own_line() * SCORE_LINE + lane * OWN / 4 + i]);
        own[i] = mix(vec4(LOWEST), CAP == 0.0 ? own[i] : soft_cap(own[i], CAP), sees(position, first + lane * OWN + 4 * i));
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
    UNROLLED(i, OWN / 8) weights[line * WEIGHT_LINE + lane * OWN / 8 + i] = narrow(own[2 * i], own[2 * i + 1]);
    if (lane == 0) factors[line] = shrink;
}

void add_values() {
    Floats factor;
    coopMatLoad(factor, factors, gl_SubgroupID * UNIT_M, 0, BY_COLUMNS);
    UNROLLED(n, SUM_UNITS) sums[n] = sums[n] * factor;
    UNROLLED_ON_GPU(k, SPAN / UNIT_K) {
        Left weight;
        coopMatLoad(weight, weights, gl_SubgroupID * UNIT_M * WEIGHT_LINE + k * UNIT_K / 8, WEIGHT_LINE, BY_ROWS);
        UNROLLED(n, SUM_UNITS) {
            Right values;
            coopMatLoad(values, tile, own_area() + k * UNIT_K * LINE + n * UNIT_N / 8, LINE, BY_ROWS);
            sums[n] = coopMatMulAdd(weight, values, sums[n]);
        }
    }
}

// Merges one element of a line. `factors` now has each subgroup's largest scores.
void write_element(uint line, uint column, uint at) {
    uint split = gl_WorkGroupID.x, element = natural_order(element_at(column));
    float sink = SINKS && split == 0 ? sinks.data[first_head + line % HEADS] : LOWEST, top = sink;
    UNROLLED(s, SUBGROUP_COUNT) top = max(top, factors[s * UNIT_M + line]);
    float value = 0.0, total = SINKS && split == 0 ? exp2(sink - top) : 0.0;
    UNROLLED(s, SUBGROUP_COUNT) {
        float share = exp2(factors[s * UNIT_M + line] - top);
        total += share * masses[s * UNIT_M + line];
        value += share * uintBitsToFloat(tile[s * AREA + at / 4][at % 4]);
    }
    value *= UNIT_BYTE;
    if (SPLITS == 1) {
        result.data[head_of(line) * HEAD_SIZE + element] = value / total;
        return;
    }
    uint first = (head_of(line) * SPLITS + split) * (HEAD_SIZE + 2);
    result.data[first + element] = value;
    if (column < 2) result.data[first + HEAD_SIZE + column] = column == 0 ? top : total;
}

void write_lines() {
    mass = sum_lanes(mass, LANES);
    subgroupBarrier();
    if (THREAD % LANES == 0) factors[THREAD / LANES] = largest, masses[THREAD / LANES] = mass;
    UNROLLED(pass, CEIL_DIV(SUM_UNITS, UNITS_IN_AREA)) {
        const uint width = UNITS_IN_AREA * UNIT_N;
        if (pass > 0) barrier();
        UNROLLED(n, SUM_UNITS) if (n / UNITS_IN_AREA == pass)
            coopMatStore(sums[n], tile, own_area() + n % UNITS_IN_AREA * UNIT_N / 4, width / 4, BY_ROWS);
        barrier();
        for (uint i = THREAD; i < rows * HEADS * width; i += THREADS)
            if (pass * width + i % width < HEAD_SIZE) write_element(i / width, pass * width + i % width, i);
    }
}

void main() {
    first_token = gl_WorkGroupID.z;
    first_head = first_query_head() + gl_WorkGroupID.y * HEADS;
    Row start = step.row[first_token];
    if (first_token >= step.count || (rows = run_length(start)) == 0) return;
    last = start.position + rows - 1;
    uint position = min(start.position + own_line() / HEADS, last);

    // Shares are interleaved, so they stay even at any length of context.
    const uint stride = SPLITS * SUBGROUP_COUNT * SPAN;
    uint round = (oldest_seen(start.position) / SPAN + gl_WorkGroupID.x * SUBGROUP_COUNT) * SPAN, offset = gl_SubgroupID * SPAN;
    uint page = page_of(start.sequence, min(round + offset, last));
    load_span(0, page, round + offset, loaded_keys, key_magnitudes);
    load_span(1, page, round + offset, loaded_values, value_magnitudes);
    page = page_of(start.sequence, min(round + offset + stride, last));
    stage_queries();
    if (STAGED && gl_SubgroupID == 0) REPEATED(side, 2, round_staged(side))
    UNROLLED(n, SUM_UNITS) sums[n] = Floats(0.0);
    barrier();

    // Every subgroup makes as many rounds, since lavapipe counts a subgroup's barrier as a full one.
    [[dont_unroll]] for (; round <= last; round += stride) {
        uint first = round + offset;
        stage_span(0, first, loaded_keys, key_magnitudes);
        load_span(0, page, first + stride, loaded_keys, key_magnitudes);
        subgroupBarrier();
        find_scores();
        subgroupBarrier();
        find_weights(position, first);
        stage_span(1, first, loaded_values, value_magnitudes);
        load_span(1, page, first + stride, loaded_values, value_magnitudes);
        page = page_of(start.sequence, min(first + 2 * stride, last));
        subgroupBarrier();
        add_values();
    }
    write_lines();
}
