// Ends a product that was computed as plain sums [tokens, stride], each token's under a scale.
#include "epilogue.cuh"

KERNEL(THREADS) epilogue(const float* sums, int stride, const float2* act_scales, Epilogue epi) {
    int token = blockIdx.y, pair = blockIdx.x * THREADS + THREAD;
    bool live = token < live_tokens(epi) && pair_row(pair, 0) < epi.rows;
    let_next_start();
    wait_for_inputs();
    if (!live) return;
    float scale = act_scales[token].x, y[2];
    UNROLLED(side, 2) y[side] = scale * sums[(u64)token * stride + min(pair_row(pair, side), epi.rows - 1)];
    apply_epilogue(epi, token, pair, {y[0], y[1]}, load_epilogue_inputs(epi, token, pair));
}
