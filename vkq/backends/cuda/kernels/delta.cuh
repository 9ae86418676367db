// What the kernels of the gated delta rule share. docs/internals/architecture.md has the chunked form.
#pragma once
#include "functions.cuh"
#include "runs.cuh"

constexpr int SOURCE_WIDTH = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE;
constexpr int SHARING = VALUE_HEADS / KEY_HEADS;
constexpr int CHUNK_ROWS = 16;

struct Parts {  // of the state's buffer, in floats
    FIELD int taps_at;
    FIELD int inputs_at;
    FIELD int rates_at;
    FIELD int gains_at;
    FIELD int matrices_at;
};

// What a chunk's residual r of each row j adds to each row's update and output, and the decay so far.
struct alignas(16) Mixers {
    u16 to_update[CHUNK_ROWS][CHUNK_ROWS], to_output[CHUNK_ROWS][CHUNK_ROWS];
    float decays[CHUNK_ROWS];
};

struct Chunk {
    u16 heads[KEY_HEADS][2][CHUNK_ROWS][KEY_SIZE];  // queries and keys of length 1
    Mixers mixers[VALUE_HEADS];
};

INLINE int key_head_of(int head) { return TILED ? head % KEY_HEADS : head / SHARING; }

INLINE float dot(float4 a, float4 b, float sum) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum)))); }

// log(1 + small) loses the slowest heads' decay to rounding, so that has a series.
INLINE float decay_of(float a, float rate, float bias) {
    float x = a + bias, small = expf(-fabsf(x));
    float softplus = fmaxf(x, 0.0f) + (small < 0.02f ? small * (1 - small * (0.5f - small * (1.0f / 3))) : logf(1 + small));
    return nan_unless_finite(expf(rate * softplus), a);
}

// A run's chunks begin anew after its snapshot.
INLINE int cut_of(const Run& run) { return run.snapshot_rows > 0 && run.snapshot_rows < run.rows ? run.snapshot_rows : 0; }
INLINE int chunks_of(const Run& run) { return CEIL_DIV(cut_of(run), CHUNK_ROWS) + CEIL_DIV(run.rows - cut_of(run), CHUNK_ROWS); }

// The first row of one of a run's chunks, and the number of its rows.
INLINE int2 span_of(const Run& run, int index) {
    int cut = cut_of(run), after = index - CEIL_DIV(cut, CHUNK_ROWS);
    int first = after < 0 ? index * CHUNK_ROWS : cut + after * CHUNK_ROWS;
    return {first, min((after < 0 ? cut : run.rows) - first, CHUNK_ROWS)};
}
