// The weighted sum of a token's experts' outputs, plus any residual, and any shared expert's output times
// its gate. A thread does one column.
#include "functions.cuh"

KERNEL(THREADS) expert_sum(const float* source, const float* choices, const float* residual, const float* shared_output,
                           const float* shared_gate, const Step* step, float* out, int width) {
    int token = blockIdx.y, column = blockIdx.x * THREADS + THREAD;
    bool live = token < step->count && column < width;
    let_next_start();
    wait_for_inputs();
    if (!live) return;
    float sum = residual ? residual[(u64)token * width + column] : 0.0f;
    if (shared_output) sum += shared_output[(u64)token * width + column] * sigmoid(shared_gate[token]);
    UNROLLED(i, USED) sum += choices[2 * USED * token + USED + i] * source[((u64)token * USED + i) * width + column];
    out[(u64)token * width + column] = sum;
}
