// A causal convolution of each column. A thread does one column of one row. The thread of a run's
// first row also does the others that reach back before the run, so it alone touches the state.
// A slot has the input of position p in line p % TAPS. With GATED, `before` multiplies the input, and
// `after` the result.
#include "functions.cuh"
#include "runs.cuh"

KERNEL(THREADS) short_conv(const float* source, const float* before, const float* after, const Step* step,
                           const Plan* plans, float* state, float* out, int width, int taps_at, int inputs_at) {
    int row = blockIdx.y, column = blockIdx.x * THREADS + THREAD;
    let_next_start();
    wait_for_inputs();
    if (row >= step->count || column >= width) return;

    float earlier[TAPS] = {};  // the inputs before the run, from the nearest back
    // The input `back` rows before row `index` of a run that begins at `first`.
    auto input_before = [&](int first, int index, int back) {
        if (back > index) return earlier[back - index - 1];
        u64 at = (u64)(first + index - back) * width + column;
        return source[at] * (GATED ? before[at] : 1.0f);
    };
    auto convolve = [&](int first, int index) {
        float y = 0;
        UNROLLED(tap, TAPS) y += state[taps_at + tap * width + column] * input_before(first, index, TAPS - 1 - tap);
        u64 at = (u64)(first + index) * width + column;
        out[at] = (ACTIVATE ? activate(y) : y) * (GATED ? after[at] : 1.0f);
    };
    int sequence = step->rows[row].sequence;
    if (row > 0 && step->rows[row - 1].sequence == sequence) {
        if (row + 1 >= TAPS && step->rows[row + 1 - TAPS].sequence == sequence) convolve(row + 1 - TAPS, TAPS - 1);
        return;
    }
    Run run = run_from(step, plans, row);
    auto line = [&](int slot, int offset) -> float& {
        return state[inputs_at + (slot * TAPS + (run.position + TAPS + offset) % TAPS) * width + column];
    };
    auto store = [&](int slot, int rows) {
        UNROLLED(back, TAPS - 1) line(slot, rows - 1 - back) = input_before(row, rows - 1, back);
    };
    if (run.position > 0) UNROLLED(back, TAPS - 1) earlier[back] = line(run.source, -1 - back);
    UNROLLED(index, TAPS - 1)
        if (index < run.rows) convolve(row, index);
    if (run.snapshot_rows > 0 && run.snapshot_rows <= run.rows) store(run.snapshot, run.snapshot_rows);
    store(run.target, run.rows);
}
