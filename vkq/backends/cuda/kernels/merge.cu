// Joins two layers that ran side by side, and have both added to the residual.
#include "common.cuh"

KERNEL(THREADS) merge(const float* first, const float* second, const float* residual, float* out, int count) {
    let_next_start();
    wait_for_inputs();
    int i = blockIdx.x * THREADS + THREAD;
    if (i < count) out[i] = first[i] + (second[i] - residual[i]);
}
