// The plain kernel of RoPE, which may rotate only a part of each head. A thread does one element.
#include "common.cuh"

KERNEL(THREADS) rope(const float* source, const float2* rope_table, const Step* step, float* out, int width) {
    let_next_start();
    wait_for_inputs();
    int token = blockIdx.y, column = blockIdx.x * THREADS + THREAD, element = column % HEAD_SIZE;
    if (token >= step->count || column >= width) return;
    u64 at = (u64)token * width + column;
    float x = source[at];
    if (element < 2 * PAIRS) {
        float2 angle = rope_table[(u64)step->rows[token].position * PAIRS + element % PAIRS];
        x = angle.x * x + angle.y * (element < PAIRS ? -source[at + PAIRS] : source[at - PAIRS]);
    }
    out[at] = x;
}
