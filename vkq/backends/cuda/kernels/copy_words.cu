// Copies weights from host memory. A thread issues all its loads first, as the bus is slow to answer.
#include "common.cuh"

KERNEL(THREADS) copy_words(const u32* source, u32* out, int blocks, int last_words) {
    let_next_start();
    wait_for_inputs();
    u64 first = (u64)blockIdx.x * LOADS * THREADS;
    int count = (int)blockIdx.x == blocks - 1 ? last_words : LOADS * THREADS;
    u32 words[LOADS];
    UNROLLED(i, LOADS) words[i] = source[first + min(i * THREADS + (int)THREAD, count - 1)];
    UNROLLED(i, LOADS)
        if (i * THREADS + (int)THREAD < count) out[first + i * THREADS + THREAD] = words[i];
}
