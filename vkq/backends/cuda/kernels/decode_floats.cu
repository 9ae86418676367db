// A short float matrix, such as a router, times one token: what cuBLAS needs three launches for. A block
// prepares the input itself, and multiplies PAIRS pairs of rows.
#include "epilogue.cuh"
#include "input.cuh"

constexpr int IN_VECTOR = ELEMENT == F16 ? 8 : 4, VECTORS = PADDED / IN_VECTOR;
constexpr int ROW_THREADS = THREADS / (2 * PAIRS), OWN = CEIL_DIV(VECTORS, ROW_THREADS);

KERNEL(THREADS) decode_floats(const uint4* weights, Input input, Epilogue epi) {
    __shared__ float4 values[PADDED / 4];
    __shared__ float2 unused_scales[BLOCKS];
    __shared__ float parts[2 * PAIRS][ROW_THREADS / 32];
    int token = blockIdx.y, own = THREAD / ROW_THREADS, first_pair = blockIdx.x * PAIRS;
    int row = min(pair_row(first_pair + own / 2, own % 2), epi.rows - 1);
    uint4 held[OWN];
    auto vector = [](int i) { return i * ROW_THREADS + THREAD % ROW_THREADS; };
    UNROLLED(i, OWN) held[i] = load_once(weights + (u64)row * VECTORS + min(vector(i), VECTORS - 1));
    prefetch_table(input);
    bool live = token < live_tokens(epi);
    wait_for_inputs();
    let_next_start();
    if (!live) return;
    prepare_token(input, token, 0, {(u8*)values, unused_scales, 1}, 0);
    __syncthreads();

    float sum = 0;
    UNROLLED(i, OWN)
        if (vector(i) < VECTORS) {
            u32 words[4] = {held[i].x, held[i].y, held[i].z, held[i].w};
            float x[IN_VECTOR];
            UNROLLED(quad, IN_VECTOR / 4) unpack(x + 4 * quad, values[vector(i) * IN_VECTOR / 4 + quad]);
            UNROLLED(j, IN_VECTOR)
                sum += x[j] * (ELEMENT == F16 ? from_half(words[j / 2] >> j % 2 * 16) : __uint_as_float(words[j % 4]));
        }
    sum = across_lanes<32>(sum, Sum());
    if (LANE == 0) parts[own][WARP % (ROW_THREADS / 32)] = sum;
    __syncthreads();
    if (THREAD >= PAIRS) return;
    float2 y = {};
    UNROLLED(i, ROW_THREADS / 32) y.x += parts[2 * THREAD][i], y.y += parts[2 * THREAD + 1][i];
    apply_epilogue(epi, token, first_pair + THREAD, y, load_epilogue_inputs(epi, token, first_pair + THREAD));
}
