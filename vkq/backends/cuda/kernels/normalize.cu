// RMSNorm or LayerNorm, for a norm that no matmul takes in. A block does LENGTH elements of one token:
// its whole row, or one head. With ADD, the residual is added to the result; with GATE, its
// activation multiplies the result.
#include "functions.cuh"

#ifndef SCALED
#define SCALED false  // whether a factor of the result follows the gains
#endif

constexpr int OWN = CEIL_DIV(LENGTH, THREADS);

// A LayerNorm's bias follows its gains.
KERNEL(THREADS) normalize(const float* source, const float* gains, const float* residual, const Step* step,
                          float* out, float eps) {
    bool live = (int)blockIdx.y < step->count;
    float x[OWN], gain[OWN], added[OWN], total = 0, squares = 0;
    auto element = [](int i) { return min(i * THREADS + THREAD, LENGTH - 1); };
    auto exists = [](int i) { return i * THREADS + THREAD < LENGTH; };
    UNROLLED(i, OWN) gain[i] = gains[element(i)], added[i] = LAYER_NORM ? gains[LENGTH + element(i)] : 0.0f;
    float last_factor = SCALED ? gains[LENGTH] : 1.0f;
    let_next_start();
    wait_for_inputs();
    if (!live) return;
    u64 first = ((u64)blockIdx.y * gridDim.x + blockIdx.x) * LENGTH;
    UNROLLED(i, OWN) {
        x[i] = source[first + element(i)];
        if (ADD) added[i] += residual[first + element(i)];
        if (SCALED) gain[i] *= last_factor, added[i] *= last_factor;
        if (GATE) gain[i] *= activate(residual[first + element(i)]);
    }
    if (LAYER_NORM) {
        UNROLLED(i, OWN) total += exists(i) ? x[i] : 0.0f;
        float mean = across_threads(total, Sum()) / LENGTH;
        UNROLLED(i, OWN) x[i] -= mean;
    }
    UNROLLED(i, OWN) squares += exists(i) ? x[i] * x[i] : 0.0f;
    float factor = inverse_rms(across_threads(squares, Sum()) / LENGTH, eps);
    UNROLLED(i, OWN)
        if (exists(i)) out[first + element(i)] = x[i] * factor * gain[i] + added[i];
}
