// Applies a grammar's mask and sparse biases. dispatch/adjustments.py packs them.
// A thread masks the token of its own number, and adds the bias of its own number. Only allowed
// tokens get a bias, so no logit is touched twice.
#include "sampling.cuh"

KERNEL(CHUNK) adjust_logits(const Step* step, const u32* adjustments, float* logits, int vocabulary) {
    let_next_start();
    wait_for_inputs();
    int row = blockIdx.y, own = blockIdx.x * CHUNK + THREAD;
    if (row >= step->count || own >= vocabulary) return;
    u32 mask = adjustments[3 * row], list = adjustments[3 * row + 1], count = adjustments[3 * row + 2];
    auto is_allowed = [&](u32 token) { return mask == 0 || (adjustments[mask + token / 32] >> token % 32 & 1); };
    logits += (u64)row * vocabulary;

    if (!is_allowed(own) && is_ordinary(logits[own])) logits[own] = float_of(MASKED_KEY);
    if (own < count) {
        u32 token = adjustments[list + own];
        if (is_allowed(token)) logits[token] += __uint_as_float(adjustments[list + count + own]);
    }
}
