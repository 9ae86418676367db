// A product of 8 or 16 TOKENS on f16 tensor cores, so that they cost little more than one. A warp has 16
// pairs of rows. A block of threads has TILES warps across the rows, times SLICES along the columns.
#include "epilogue.cuh"
#include "halves.cuh"

constexpr int PAIRS = 16 * TILES, OCTETS = TOKENS / 8, SLICE_BLOCKS = CEIL_DIV(BLOCKS, SLICES);

KERNEL(THREADS, THREADS <= 256 ? 2 : 1) decode_half(Matrix matrix, Prepared x, Epilogue epi) {
    __shared__ float parts[SLICES][TOKENS][2 * PAIRS + 4];
    int slice = WARP / TILES, own_pair = WARP % TILES * 16 + LANE / 4, first_token = blockIdx.y * TOKENS;
    int first = slice * SLICE_BLOCKS, count = min(SLICE_BLOCKS, BLOCKS - first);
    Strip strips[DEPTH][2][2];
    auto load_side = [&](int i, int side, int block) {
        UNROLLED(lower, 2) {
            int row = min(pair_row(blockIdx.x * PAIRS + own_pair + 8 * lower, side), matrix.rows - 1);
            strips[i][side][lower] = load_strip<false>(matrix, row, block, LANE % 4);
        }
    };
    UNROLLED(i, DEPTH) UNROLLED(side, 2) load_side(i, side, min(first + i, BLOCKS - 1));
    matrix = with_shared_grid(matrix);
    int live = min(live_tokens(epi) - first_token, TOKENS);
    wait_for_inputs();
    let_next_start();
    if (live <= 0) return;
    if (GRID_ENTRIES) __syncthreads();

    float sums[2][OCTETS][4] = {};
    const uint4* values = (const uint4*)x.values + 4 * first_token + LANE;
#pragma unroll 1
    for (int done = 0; done < count; done += DEPTH)
        UNROLLED(i, DEPTH)
            if (int block = first + done + i; done + i < count) {
                uint4 b[4][OCTETS];
                UNROLLED(k, 4) UNROLLED(octet, OCTETS) b[k][octet] = values[(4 * block + k) * 4 * x.stride + 32 * octet];
                UNROLLED(side, 2) {
                    Operand a;
                    UNROLLED(lower, 2) unpack(a, matrix, strips[i][side][lower], lower);
                    if (done + i + DEPTH < count) load_side(i, side, block + DEPTH);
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
        EpilogueInputs operands = load_epilogue_inputs(epi, first_token + token, pair);
        float y[2] = {}, factor = x.act_scales[first_token + token].x;
        UNROLLED(s, SLICES) UNROLLED(side, 2) y[side] += parts[s][token][side * PAIRS + index % PAIRS];
        apply_epilogue(epi, first_token + token, pair, {y[0] * factor, y[1] * factor}, operands);
    }
}
