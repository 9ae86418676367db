// The wide half of sampling: applies the repeat penalty, and summarizes one chunk of logits.
#include "sampling.cuh"

constexpr int PENALTY_WINDOW = 64;
constexpr float MAX_PENALIZED = 1e38f;

KERNEL(CHUNK) sample_scan(Sampler sampler, const Step* step, const int* history, float* logits, Summary* summaries) {
    __shared__ int recent[PENALTY_WINDOW];
    let_next_start();
    wait_for_inputs();
    int row = blockIdx.y, token = blockIdx.x * CHUNK + THREAD;
    if (row >= step->count) return;
    bool real = token < sampler.vocabulary;
    float* logit = logits + (u64)row * sampler.vocabulary + token;
    float x = real ? *logit : 0.0f, penalty = sampler.settings[row].repeat_penalty;

    if (penalty != 1.0f) {
        Row own = step->rows[row];
        if (THREAD < PENALTY_WINDOW)
            recent[THREAD] = history[slot_of(sampler, own.sequence, max(own.position - THREAD, 0))];
        __syncthreads();
        bool repeated = false;
        for (int seen : recent) repeated |= seen == token;
        if (repeated && is_ordinary(x))
            *logit = x = x > 0 ? fminf(x / penalty, MAX_PENALIZED) : fmaxf(x * penalty, -MAX_PENALIZED);
    }
    Summary summary = summarize(x, token, real);
    if (THREAD == 0) summaries[row * gridDim.x + blockIdx.x] = summary;
}
