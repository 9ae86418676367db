// The wide half of scoring: summarizes one chunk of logits, and keeps them from the sampler's changes.
#include "sampling.cuh"

KERNEL(CHUNK) score_scan(const Step* step, const float* logits, float* kept, Summary* summaries, int vocabulary) {
    let_next_start();
    wait_for_inputs();
    int row = blockIdx.y, token = blockIdx.x * CHUNK + THREAD;
    if (row >= step->count) return;
    bool real = token < vocabulary;
    float x = real ? logits[(u64)row * vocabulary + token] : 0.0f;
    if (real) kept[(u64)row * vocabulary + token] = x;
    Summary summary = summarize(x, token, real);
    if (THREAD == 0) summaries[row * gridDim.x + blockIdx.x] = summary;
}
