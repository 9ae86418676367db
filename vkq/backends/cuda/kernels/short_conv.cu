// A causal convolution of each column. A thread does one column of ROWS rows. The thread of a run's
// first row also does the others that reach back before the run, so it alone touches the state.
// A slot has the input of position p in line p % TAPS. With GATED, `before` multiplies the input, and
// `after` the result.
#include "functions.cuh"
#include "runs.cuh"

KERNEL(THREADS) short_conv(const float* source, const float* before, const float* after, const Step* step,
                           const Plan* plans, float* state, float* out, int width, int taps_at, int inputs_at) {
    int top = blockIdx.y * ROWS, column = blockIdx.x * THREADS + THREAD;
    let_next_start();
    wait_for_inputs();
    if (top >= step->count || column >= width) return;

    float earlier[TAPS] = {};  // the inputs before the run, from the nearest back
    // The input `back` rows before row `index` of a run that begins at `first`.
    auto input_before = [&](int first, int index, int back) {
        if (back > index) return earlier[back - index - 1];
        u64 at = (u64)(first + index - back) * width + column;
        return source[at] * (GATED ? before[at] : 1.0f);
    };
    auto finish = [&](int row, float y) {
        u64 at = (u64)row * width + column;
        out[at] = (ACTIVATE ? activate(y) : y) * (GATED ? after[at] : 1.0f);
    };
    auto convolve = [&](int first, int index) {
        float y = 0;
        UNROLLED(tap, TAPS) y += state[taps_at + tap * width + column] * input_before(first, index, TAPS - 1 - tap);
        finish(first + index, y);
    };
    auto begin_run = [&](int row) {
        Run run = run_from(step, plans, row);
        auto line = [&](int slot, int offset) -> float& {
            return state[inputs_at + (slot * TAPS + (run.position + TAPS + offset) % TAPS) * width + column];
        };
        auto store = [&](int slot, int rows) {
            UNROLLED(back, TAPS - 1) line(slot, rows - 1 - back) = input_before(row, rows - 1, back);
        };
        UNROLLED(back, TAPS - 1) earlier[back] = run.position > 0 ? line(run.source, -1 - back) : 0.0f;
        UNROLLED(index, TAPS - 1)
            if (index < run.rows) convolve(row, index);
        if (run.snapshot_rows > 0 && run.snapshot_rows <= run.rows) store(run.snapshot, run.snapshot_rows);
        store(run.target, run.rows);
    };
    auto in_one_run = [&](int first, int last) {
        return first >= 0 && last < step->count && step->rows[first].sequence == step->rows[last].sequence;
    };
    if (in_one_run(top + 1 - TAPS, top + ROWS - 1)) {  // each input is then loaded once, and all at once
        float x[ROWS + TAPS - 1], y[ROWS] = {};
        UNROLLED(i, ROWS + TAPS - 1) x[i] = input_before(top + 1 - TAPS, i, 0);
        UNROLLED(tap, TAPS) UNROLLED(i, ROWS) y[i] += state[taps_at + tap * width + column] * x[i + tap];
        UNROLLED(i, ROWS) finish(top + i, y[i]);
        return;
    }
#pragma unroll 1
    for (int row = top; row < min(top + ROWS, step->count); ++row) {
        if (!in_one_run(row - 1, row)) begin_run(row);
        else if (in_one_run(row + 1 - TAPS, row)) convolve(row + 1 - TAPS, TAPS - 1);
    }
}
