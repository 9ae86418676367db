#version 450
// The part of the chunked delta rule that needs no state, for one chunk and one key head. A thread takes
// the products of one pair of rows. Then 16 threads for each value head solve its triangular system.
#include "common.glsl"
#include "delta.glsl"

layout(binding = 3) readonly buffer Betas { float data[]; } betas;
layout(binding = 4) readonly buffer Alphas { float data[]; } alphas;
layout(binding = 5) readonly buffer State { vec4 data[]; } state;
layout(binding = 6) writeonly buffer Chunks { uvec4 data[]; } chunks;

layout(push_constant) uniform Push { uint rates_at; } push;

const uint LINE = KEY_QUADS + 1;

shared vec4 lines[2 * CHUNK_ROWS * LINE];  // queries, then keys
shared float factors[2 * CHUNK_ROWS];
shared vec2 products[CHUNK_ROWS * CHUNK_ROWS];  // of a row's query and key with a row's key
shared vec2 scalars[SHARING * CHUNK_ROWS];
shared float decays[SHARING * CHUNK_ROWS];

// The rule itself, as if only row j had a residual. Earlier updates decay in place.
void solve(uint own_head, uint j, uint at) {
    vec4 updates[4], outputs[4];
    float decay = 1.0;
    UNROLLED(i, 4) updates[i] = vec4(0);
    UNROLLED(now, CHUNK_ROWS) {
        vec2 own = scalars[own_head * CHUNK_ROWS + now], sums = vec2(0);
        UNROLLED(s, CHUNK_ROWS) if (s < now) {
            updates[s / 4][s % 4] *= own.x;
            sums += products[now * CHUNK_ROWS + s] * updates[s / 4][s % 4];
        }
        float update = own.y * (float(now == j) - sums.y);
        updates[now / 4][now % 4] = update;
        outputs[now / 4][now % 4] = sums.x + products[now * CHUNK_ROWS + now].x * update;
        if (now <= j) decay *= own.x;
    }
    decays[THREAD] = decay;
    UNROLLED(i, 2) {
        chunks.data[at + 2 * j + i] = narrow(updates[2 * i], updates[2 * i + 1]);
        chunks.data[at + TO_OUTPUT + 2 * j + i] = narrow(outputs[2 * i], outputs[2 * i + 1]);
    }
}

void main() {
    uint key_head = gl_WorkGroupID.x, index = gl_WorkGroupID.y, row = 0, t = THREAD / CHUNK_ROWS, j = THREAD % CHUNK_ROWS;
    Run run = run_from(0);
    while (row < step.count && index >= chunks_of(run)) {
        index -= chunks_of(run), row += run.rows;
        if (row < step.count) run = run_from(row);
    }
    if (row >= step.count) return;
    uint first = row + span_of(run, index).x, rows = span_of(run, index).y;
    uint head = TILED ? key_head + t * KEY_HEADS : key_head * SHARING + t;

    UNROLLED(pass, CEIL_DIV(2 * CHUNK_ROWS * KEY_QUADS, THREADS)) {
        uint i = pass * THREADS + THREAD, line = min(i / KEY_QUADS, 2 * CHUNK_ROWS - 1);
        uint at = (first + min(line % CHUNK_ROWS, rows - 1)) * SOURCE_QUADS + (line / CHUNK_ROWS * KEY_HEADS + key_head) * KEY_QUADS;
        vec4 x = source.data[at + i % KEY_QUADS];
        if (line == i / KEY_QUADS) lines[line * LINE + i % KEY_QUADS] = line % CHUNK_ROWS < rows ? x : vec4(0);
    }
    if (t < SHARING) {
        uint at = (first + min(j, rows - 1)) * SCALAR_STRIDE + head;
        vec2 own = vec2(decay_of(alphas.data[at], state.data[push.rates_at / 4 + head / 2], head), sigmoid(betas.data[at]));
        scalars[THREAD] = j < rows ? own : vec2(1, 0);
    }
    barrier();
    vec3 sums = vec3(0);
    for (uint quad = 0; quad < KEY_QUADS; quad += 4) UNROLLED(i, 4) {
        vec4 query = lines[t * LINE + quad + i], key = lines[(CHUNK_ROWS + j) * LINE + quad + i];
        sums += vec3(dot(query, key), dot(lines[(CHUNK_ROWS + t) * LINE + quad + i], key), dot(query, query));
    }
    if (t == j) {
        factors[t] = inverse_rms(sums.z, 1.0e-6);
        factors[CHUNK_ROWS + t] = inverse_rms(sums.y, 1.0e-6);
    }
    barrier();
    products[THREAD] = sums.xy * vec2(factors[t], factors[CHUNK_ROWS + t]) * factors[CHUNK_ROWS + j];
    for (uint i = THREAD; i < HEAD_VECTORS; i += THREADS) {
        uint line = i / KEY_VECTORS, at = line * LINE + i % KEY_VECTORS * 2;
        chunks.data[queries_at(gl_WorkGroupID.y, key_head) + i] = narrow(lines[at] * factors[line], lines[at + 1] * factors[line]);
    }
    barrier();
    uint at = mixers_at(gl_WorkGroupID.y, head);
    if (t < SHARING) solve(t, j, at);
    barrier();
    if (t < SHARING && j % 4 == 0)
        chunks.data[at + DECAYS + j / 4] = floatBitsToUint(vec4(decays[THREAD], decays[THREAD + 1], decays[THREAD + 2], decays[THREAD + 3]));
}
