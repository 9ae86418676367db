// The sum of each row's codes, worked out once for a matrix.
#include "bits_weights.cuh"

KERNEL(THREADS) bits_sums(Matrix matrix, u32* code_sums) {
    const int row = blockIdx.x * THREADS + THREAD;
    if (row >= matrix.rows) return;
    u32 sum = 0;
    for (int word = 0; word < CEIL_DIV(COLUMNS, 32); ++word) {
        u32 bits[PLANES];
        UNROLLED(p, PLANES) bits[p] = strip_at(matrix, row, word / WORDS)[p * WIDTH + word % WORDS];
        to_code(bits[0], bits[PLANES - 1]);
        UNROLLED(p, PLANES) sum += __popc(bits[p] & live_bits(word)) << p;
    }
    code_sums[row] = sum;
}
