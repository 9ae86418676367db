// Transforms and rounds activations as prepare.cu does, and writes them as bit-planes.
// The grid is (tokens, spans of SPAN_RUNS runs), and a span is whole chunks.
#include "bits.cuh"
#include "input.cuh"

// Where a word of a token's plane goes. bits_many.cu reads each TILE of tokens as [run][plane][token].
// bits_few.cu has no TILE, and reads chunks of four runs as [chunk][token][plane], in the order of its lanes.
INLINE u32 word_index(u32 word, int plane, int token, int tokens) {
    const u32 run = word / 4;
    if constexpr (TILE > 0)
        return (((token / TILE * RUNS + run) * ACT_PLANES + plane) * TILE + token % TILE) * 4 + word % 4;
    return ((run / 4 * tokens + token) * ACT_PLANES + plane) * 16 + (GROUPED ? word % 4 * 4 + run % 4 : word % 16);
}

KERNEL(THREADS) bits_pack(Input input, Prepared to, const Step* step) {
    __shared__ uint4 values[8 * SPAN_RUNS];
    __shared__ float2 act_scales[2 * SPAN_RUNS];
    const int token = blockIdx.x, first_run = blockIdx.y * SPAN_RUNS, first_block = first_run * 128 / WIDTH;
    const bool live = !step || token < step->count;
    prefetch_table(input);
    let_next_start();
    wait_for_inputs();
    if (!live) return;
    prepare_token(input, token, first_block, {(u8*)values - 128 * first_run, act_scales - first_block, 1}, 0);
    __syncthreads();

    constexpr int PACKED_RUNS = TILE ? RUNS : CEIL_DIV(RUNS, 4) * 4;
    for (int own = THREAD; own < 4 * min(SPAN_RUNS, PACKED_RUNS - first_run); own += THREADS) {
        const int word = 4 * first_run + own, run = word / 4;
        const uint4 left = values[2 * own], right = values[2 * own + 1];
        u32 quads[8] = {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
        UNROLLED(j, 8) quads[j] = ((quads[j] ^ 0x80808080) - (128 - ACT_ZERO) * 0x01010101u) / ACT_STEP;
        UNROLLED(p, ACT_PLANES) {
            u32 bits = 0;
            UNROLLED(j, 8) bits |= (quads[j] >> p & 0x01010101) << j;
            ((u32*)to.values)[word_index(word, p, token, to.stride)] = bits & live_bits(word);
        }
        if (GROUPED && word % 4 == 0 && run < RUNS) to.act_scales[(u64)run * to.stride + token] = act_scales[own / 4];
    }
    if (GROUPED || WARP != THREADS / 32 - 1) return;
    float sum = 0;
    for (int block = LANE; block < BLOCKS; block += 32) sum += act_scales[block].y;
    sum = across_lanes<32>(sum, Sum());
    if (LANE == 0) to.act_scales[token] = {act_scales[0].x, sum};
}
