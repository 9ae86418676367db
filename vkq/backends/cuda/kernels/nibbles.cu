// Turns the four planes of a code table's indices into nibbles, in place, since `prmt` can look those
// up. Word p of 32 columns then has columns 8p to 8p + 7, in order. A thread does 32 columns of a row.
#include "common.cuh"

KERNEL(THREADS) nibbles(u32* planes, int count) {
    int index = blockIdx.x * THREADS + THREAD;
    if (index >= count) return;
    u32* first = planes + (u64)(index / (32 * WORDS)) * 4 * 32 * WORDS + index % (32 * WORDS);
    u32 words[4] = {};
    UNROLLED(p, 4) {
        u32 plane = first[p * 32 * WORDS];
        UNROLLED(column, 32) words[column / 8] |= (plane >> (column % 4 * 8 + column / 4) & 1) << (column % 8 * 4 + p);
    }
    UNROLLED(p, 4) first[p * 32 * WORDS] = words[p];
}
