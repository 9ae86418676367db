// A product of up to 16 tokens on f16 tensor cores, with the weights loaded early. A warp has 16
// pairs of rows. A block of threads has TILES warps across the rows, times SLICES along the columns.
#include "epilogue.cuh"
#include "halves.cuh"

constexpr int TOKENS = 16, PAIRS = 16 * TILES, OCTETS = TOKENS / 8, SLICE_BLOCKS = CEIL_DIV(BLOCKS, SLICES);

KERNEL(THREADS, THREADS <= 256 ? 2 : 1) decode_half(Matrix matrix, Prepared x, Epilogue epi) {
    __shared__ float parts[SLICES][TOKENS][2 * PAIRS + 4];
    int slice = WARP / TILES, own_pair = WARP % TILES * 16 + LANE / 4;
    int first = slice * SLICE_BLOCKS, end = min(first + SLICE_BLOCKS, BLOCKS);
    Strip strips[2][2];
    auto load_side = [&](int side, int block) {
        UNROLLED(lower, 2) {
            int row = min(pair_row(blockIdx.x * PAIRS + own_pair + 8 * lower, side), matrix.rows - 1);
            strips[side][lower] = load_strip<false>(matrix, row, block, LANE % 4);
        }
    };
    UNROLLED(side, 2) load_side(side, min(first, BLOCKS - 1));
    matrix = with_shared_grid(matrix);
    int live = live_tokens(epi);
    wait_for_inputs();
    let_next_start();
    if (live <= 0) return;
    if (GRID_ENTRIES) __syncthreads();

    float sums[2][OCTETS][4] = {};
    const uint4* values = (const uint4*)x.values + LANE;
#pragma unroll 1
    for (int block = first; block < end; ++block) {
        uint4 b[4][OCTETS];
        UNROLLED(k, 4) UNROLLED(octet, OCTETS) b[k][octet] = values[(4 * block + k) * 4 * TOKENS + 32 * octet];
        UNROLLED(side, 2) {
            Operand a;
            UNROLLED(lower, 2) unpack(a, matrix, strips[side][lower], lower);
            if (block + 1 < end) load_side(side, block + 1);
            UNROLLED(k, 4) UNROLLED(octet, OCTETS) {
                mma_f16(sums[side][octet], a[2 * k], b[k][octet].x, b[k][octet].y);
                mma_f16(sums[side][octet], a[2 * k + 1], b[k][octet].z, b[k][octet].w);
            }
        }
    }
    UNROLLED(side, 2) UNROLLED(octet, OCTETS) UNROLLED(i, 4)
        parts[slice][8 * octet + LANE % 4 * 2 + i % 2][side * PAIRS + own_pair + i / 2 * 8] = sums[side][octet][i];
    __syncthreads();
    UNROLLED(pass, CEIL_DIV(TOKENS * PAIRS, THREADS)) {
        int index = pass * THREADS + THREAD, token = index / PAIRS, pair = blockIdx.x * PAIRS + index % PAIRS;
        if (token >= live) return;
        EpilogueInputs operands = load_epilogue_inputs(epi, token, pair);
        float y[2] = {}, factor = x.act_scales[token].x;
        UNROLLED(s, SLICES) UNROLLED(side, 2) y[side] += parts[s][token][side * PAIRS + index % PAIRS];
        apply_epilogue(epi, token, pair, {y[0] * factor, y[1] * factor}, operands);
    }
}
