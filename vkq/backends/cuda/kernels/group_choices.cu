// Sorts a table of choices by expert, and pads each expert's rows to whole tiles. One block does it,
// with a thread for each expert. The order within an expert varies, and no result depends on it.
#include "common.cuh"

KERNEL(THREADS) group_choices(const Step* choices, Step* table) {
    __shared__ int counts[THREADS], next_row[THREADS];
    counts[THREAD] = 0;
    let_next_start();
    wait_for_inputs();
    __syncthreads();
    for (int i = THREAD; i < choices->count; i += THREADS) atomicAdd(&counts[choices->rows[i].sequence], 1);
    __syncthreads();
    if (THREAD < EXPERTS) {
        int first = 0;
        for (int other = 0; other < THREAD; ++other) first += CEIL_DIV(counts[other], TILE) * TILE;
        int end = first + CEIL_DIV(counts[THREAD], TILE) * TILE;
        next_row[THREAD] = first;
        for (int i = first + counts[THREAD]; i < end; ++i) table->rows[i] = {NO_CHOICE, THREAD, 0, 0};
        if (THREAD == EXPERTS - 1) table->count = end;
    }
    __syncthreads();
    for (int i = THREAD; i < choices->count; i += THREADS) {
        Row own = choices->rows[i];
        table->rows[atomicAdd(&next_row[own.sequence], 1)] = own;
    }
}
