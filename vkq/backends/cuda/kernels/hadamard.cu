// The Hadamard transform of BLOCK columns of one token, which may be more than a matrix's block.
// One warp holds them. The table has the factors and then the order; with INVERSE, the factors come
// after the transform.
#include "common.cuh"

constexpr int SPREAD = BLOCK < 32 ? BLOCK : 32, OWN = BLOCK / SPREAD;

KERNEL(THREADS) hadamard(const float* source, const float* table, const Step* step, float* out, float eps) {
    bool live = (int)blockIdx.y < step->count;
    int first = blockIdx.x * BLOCK + LANE % SPREAD, from[OWN];
    float x[OWN], factors[OWN], squares = 0;
    if (WARP == 0) UNROLLED(i, OWN) {
        int column = first + i * SPREAD;
        factors[i] = table[column], from[i] = PERMUTE ? (int)table[WIDTH + column] : column;
    }
    let_next_start();
    wait_for_inputs();
    if (!live) return;
    source += (u64)blockIdx.y * WIDTH, out += (u64)blockIdx.y * WIDTH;
    if (WARP == 0) UNROLLED(i, OWN) x[i] = source[from[i]] * (INVERSE ? 1.0f : factors[i]);
    if (NORM) UNROLLED(i, CEIL_DIV(WIDTH, THREADS))
        if (int column = i * THREADS + THREAD; column < WIDTH) squares += source[column] * source[column];
    float factor = NORM ? inverse_rms(across_threads(squares, Sum()) / WIDTH, eps) : 1.0f;
    if (WARP > 0) return;
    rotate<SPREAD>(x);
    if (LANE < SPREAD) UNROLLED(i, OWN) out[first + i * SPREAD] = x[i] * factor * (INVERSE ? factors[i] : 1.0f);
}
