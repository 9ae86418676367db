// Chooses one token's experts, and lists the choices in a table. Each expert has a thread, which
// counts those that beat it. Keys are compared as integers, so that even NaN gives a valid choice.
#include "functions.cuh"

// `settings` has each bias, and then each scale.
KERNEL(THREADS) route(const float* scores, const float* settings, const Step* step, float* out, Step* table) {
    __shared__ int keys[EXPERTS];
    __shared__ float chosen[USED];
    int token = blockIdx.x, expert = min(THREAD, EXPERTS - 1), count = step->count, rank = 0;
    float bias = settings[expert], scale = settings[EXPERTS + expert];
    let_next_start();
    wait_for_inputs();
    if (token == 0 && THREAD == 0) table->count = count * USED;
    if (token >= count) return;

    bool exists = THREAD < EXPERTS;
    float score = scores[(u64)token * EXPERTS + expert];
    int bits = __float_as_int(BY_SIGMOID ? sigmoid(score) + bias : score), key = bits < 0 ? -(bits & 0x7fffffff) : bits;
    if (exists) keys[expert] = key;
    __syncthreads();
    for (int other = 0; other < EXPERTS; ++other) rank += keys[other] > key - (other < expert);
    bool is_chosen = exists && rank < USED;
    if (is_chosen) chosen[rank] = score;
    __syncthreads();

    // The sum is not finite if any score is not.
    float weight = BY_SIGMOID ? sigmoid(score) : expf(score - chosen[0]);
    float total = across_threads(nan_unless_finite((NORMALIZE ? is_chosen : exists) ? weight : 0.0f, score), Sum());
    if (!is_chosen) return;
    float divisor = !BY_SIGMOID ? total : NORMALIZE ? total + 1e-6f : 1.0f;
    out[2 * USED * token + rank] = expert;
    out[2 * USED * token + USED + rank] = nan_unless_finite(weight / divisor * scale, total);
    table->rows[USED * token + rank] = {USED * token + rank, expert, 0, 0};
}
