// Ends a product that was computed as plain sums [tokens, stride], each token's under a scale.
#include "finish.cuh"

KERNEL(THREADS) finish(const float* sums, int stride, const float2* summaries, Ending end) {
    int token = blockIdx.y, pair = blockIdx.x * THREADS + THREAD;
    bool live = token < live_tokens(end) && pair_row(pair, 0) < end.rows;
    let_next_start();
    wait_for_inputs();
    if (!live) return;
    float scale = summaries[token].x, y[2];
    UNROLLED(side, 2) y[side] = scale * sums[(u64)token * stride + min(pair_row(pair, side), end.rows - 1)];
    finish_pair(end, token, pair, {y[0], y[1]}, fetch_for_finish(end, token, pair));
}
