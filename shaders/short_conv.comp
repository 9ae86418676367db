#version 450
// A causal convolution of each column. A thread does one column of one row. The thread of a run's
// first row also does the others that reach back before the run, so it alone touches the state.
// A slot has the input of position p in line p % TAPS.
#include "common.glsl"
#include "functions.glsl"
#include "runs.glsl"

layout(constant_id = 2) const uint TAPS = 4;
layout(constant_id = 3) const bool ACTIVATE = false;
layout(constant_id = 4) const bool GATED = false;  // by `before` and `after`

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

void convolve(uint first, uint index) {
    float y = 0.0;
    UNROLLED(tap, TAPS) y += state.data[push.taps_at + tap * push.width + COLUMN] * input_before(first, index, TAPS - 1 - tap);
    uint at = (first + index) * push.stride + COLUMN;
    result.data[at] = (ACTIVATE ? activate(y) : y) * (GATED ? after.data[at] : 1.0);
}

void store(uint slot, uint first, uint position, uint rows) {
    UNROLLED(back, TAPS - 1) state.data[line_at(slot, position + rows - 1 + TAPS - back)] = input_before(first, rows - 1, back);
}

void main() {
    uint row = gl_WorkGroupID.y;
    if (row >= step.count || COLUMN >= push.width) return;
    uint sequence = step.row[row].sequence;
    if (row > 0 && step.row[row - 1].sequence == sequence) {
        if (row + 1 >= TAPS && step.row[row + 1 - TAPS].sequence == sequence) convolve(row + 1 - TAPS, TAPS - 1);
        return;
    }
    Run run = run_from(row);
    UNROLLED(back, TAPS - 1)
        earlier[back] = run.position == 0 ? 0.0 : state.data[line_at(run.source, run.position - 1 + TAPS - back)];
    UNROLLED(index, TAPS - 1) if (index < run.rows) convolve(row, index);
    if (run.snapshot_rows - 1 < run.rows) store(run.snapshot, row, run.position, run.snapshot_rows);
    store(run.target, row, run.position, run.rows);
}
