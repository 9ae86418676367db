#version 450
// A causal convolution of each column. A thread does one column of ROWS rows. The thread of a run's
// first row also does the others that reach back before the run, so it alone touches the state.
// A slot has the input of position p in line p % TAPS.
#include "common.glsl"
#include "functions.glsl"
#include "runs.glsl"

layout(constant_id = 2) const uint TAPS = 4;
layout(constant_id = 3) const bool ACTIVATE = false;
layout(constant_id = 4) const bool GATED = false;  // by `before` and `after`
layout(constant_id = 5) const uint ROWS = 1;

layout(binding = 2) readonly buffer Source { float data[]; } source;
layout(binding = 3) readonly buffer Before { float data[]; } before;
layout(binding = 4) readonly buffer After { float data[]; } after;
layout(binding = 5) buffer State { float data[]; } state;
layout(binding = 6) writeonly buffer Result { float data[]; } result;

layout(push_constant) uniform Push {
    uint width;
    uint stride;
    uint taps_at;
    uint inputs_at;
} push;

#define COLUMN gl_GlobalInvocationID.x

float earlier[TAPS];  // the inputs before the run, from the nearest back

float input_of(uint row) {
    uint at = row * push.stride + COLUMN;
    return source.data[at] * (GATED ? before.data[at] : 1.0);
}

// The input `back` rows before row `index` of a run that begins at `first`.
float input_before(uint first, uint index, uint back) {
    return back <= index ? input_of(first + index - back) : earlier[back - index - 1];
}

uint line_at(uint slot, uint position) { return push.inputs_at + (slot * TAPS + position % TAPS) * push.width + COLUMN; }

float tap_of(uint tap) { return state.data[push.taps_at + tap * push.width + COLUMN]; }

void finish(uint row, float y) {
    uint at = row * push.stride + COLUMN;
    result.data[at] = (ACTIVATE ? activate(y) : y) * (GATED ? after.data[at] : 1.0);
}

void convolve(uint first, uint index) {
    float y = 0.0;
    UNROLLED(tap, TAPS) y += tap_of(tap) * input_before(first, index, TAPS - 1 - tap);
    finish(first + index, y);
}

void store(uint slot, uint first, uint position, uint rows) {
    UNROLLED(back, TAPS - 1) state.data[line_at(slot, position + rows - 1 + TAPS - back)] = input_before(first, rows - 1, back);
}

void begin_run(uint row) {
    Run run = run_from(row);
    UNROLLED(back, TAPS - 1)
        earlier[back] = run.position == 0 ? 0.0 : state.data[line_at(run.source, run.position - 1 + TAPS - back)];
    UNROLLED(index, TAPS - 1) if (index < run.rows) convolve(row, index);
    if (run.snapshot_rows - 1 < run.rows) store(run.snapshot, row, run.position, run.snapshot_rows);
    store(run.target, row, run.position, run.rows);
}

// Whether this row ends a stretch of so many rows of one run.
bool ends_stretch(uint last, uint rows) {
    return last + 1 >= rows && last < step.count && step.row[last + 1 - rows].sequence == step.row[last].sequence;
}

void main() {
    uint top = gl_WorkGroupID.y * ROWS;
    if (COLUMN >= push.width) return;
    if (ends_stretch(top + ROWS - 1, ROWS + TAPS - 1)) {  // each input is then loaded once, and all at once
        float x[ROWS + TAPS - 1], y[ROWS];
        UNROLLED(i, ROWS + TAPS - 1) x[i] = input_of(top + 1 - TAPS + i);
        UNROLLED(i, ROWS) y[i] = 0.0;
        UNROLLED(tap, TAPS) UNROLLED(i, ROWS) y[i] += tap_of(tap) * x[i + tap];
        UNROLLED(i, ROWS) finish(top + i, y[i]);
        return;
    }
    for (uint row = top; row < min(top + ROWS, step.count); ++row) {
        if (!ends_stretch(row, 2)) begin_run(row);
        else if (ends_stretch(row, TAPS)) convolve(row + 1 - TAPS, TAPS - 1);
    }
}
