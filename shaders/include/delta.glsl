// What the kernels of the gated delta rule share. docs/internals/architecture.md has the chunked form.
#include "functions.glsl"
#include "runs.glsl"

layout(constant_id = 2) const uint KEY_HEADS = 1;
layout(constant_id = 3) const uint VALUE_HEADS = 1;
layout(constant_id = 4) const uint KEY_SIZE = 16;
layout(constant_id = 5) const uint VALUE_SIZE = 16;
layout(constant_id = 6) const bool TILED = false;

layout(binding = 2) readonly buffer Source { vec4 data[]; } source;

const uint SHARING = VALUE_HEADS / KEY_HEADS, KEY_QUADS = KEY_SIZE / 4;
const uint SOURCE_QUADS = 2 * KEY_HEADS * KEY_QUADS + VALUE_HEADS * VALUE_SIZE / 4;
const uint SCALAR_STRIDE = CEIL_DIV(VALUE_HEADS, 4) * 4;

// A chunk, in uvec4s, has each key head's queries and keys of length 1, as halves. Then each value head
// has what the residual of each row adds to each row's update and output, and the decay so far.
const uint CHUNK_ROWS = 16, KEY_VECTORS = KEY_SIZE / 8, TO_OUTPUT = 32, DECAYS = 64, MIXER_VECTORS = 68;
const uint HEAD_VECTORS = 2 * CHUNK_ROWS * KEY_VECTORS;
const uint CHUNK_VECTORS = KEY_HEADS * HEAD_VECTORS + VALUE_HEADS * MIXER_VECTORS;

uint key_head_of(uint head) { return TILED ? head % KEY_HEADS : head / SHARING; }
uint queries_at(uint chunk, uint key_head) { return chunk * CHUNK_VECTORS + key_head * HEAD_VECTORS; }
uint mixers_at(uint chunk, uint head) { return queries_at(chunk, KEY_HEADS) + head * MIXER_VECTORS; }

uvec4 narrow(vec4 a, vec4 b) { return uvec4(halves_or_nan(a.xy), halves_or_nan(a.zw), halves_or_nan(b.xy), halves_or_nan(b.zw)); }

// `rates` has the rate and the bias of two heads. log(1 + small) loses the slowest heads' decay to
// rounding, so that has a series.
float decay_of(float a, vec4 rates, uint head) {
    vec2 own = head % 2 == 0 ? rates.xy : rates.zw;
    float x = a + own.y, small = exp(-abs(x));
    float softplus = max(x, 0.0) + (small < 0.02 ? small * (1.0 - small * (0.5 - small * (1.0 / 3))) : log(1.0 + small));
    return nan_unless_finite(exp(own.x * softplus), a);
}

// A run's chunks begin anew after its snapshot.
uint cut_of(Run run) { return run.snapshot_rows < run.rows ? run.snapshot_rows : 0; }
uint chunks_of(Run run) { return CEIL_DIV(cut_of(run), CHUNK_ROWS) + CEIL_DIV(run.rows - cut_of(run), CHUNK_ROWS); }

// The first row of one of a run's chunks, and the number of its rows.
uvec2 span_of(Run run, uint index) {
    uint cut = cut_of(run), before = CEIL_DIV(cut, CHUNK_ROWS);
    uint first = index < before ? index * CHUNK_ROWS : cut + (index - before) * CHUNK_ROWS;
    return uvec2(first, min((index < before ? cut : run.rows) - first, CHUNK_ROWS));
}
