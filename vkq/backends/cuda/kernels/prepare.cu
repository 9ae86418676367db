// Turns activations into what a product reads. The grid is (tokens, runs of blocks).
#include "input.cuh"

KERNEL(THREADS) prepare(Input input, Prepared to, const Step* step) {
    int token = blockIdx.x;
    if (CHOICES_PER_INPUT) wait_for_inputs();
    bool live = !step || token < step->count;
    prefetch_table(input);
    let_next_start();
    wait_for_inputs();
    if (live) prepare_token(input, input_row(step, token), blockIdx.y * PASSES * BLOCKS_AT_ONCE, to, token);
}
