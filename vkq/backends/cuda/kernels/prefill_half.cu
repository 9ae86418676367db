// A product of many tokens, on Hopper's f16 tensor cores. Small groups would make int8 ones wait for
// the scaling of their sums, so here the scales go into the weights, which are unpacked straight into
// registers. The tile is as in prefill.cu, with TILES a multiple of 4 and blocks of 128 columns.
#include "halves.cuh"
#include "prefill_tile.cuh"

constexpr int ROUNDS = CEIL_DIV(BLOCKS, SLICES);
constexpr int STAGE_BYTES = 256 * TOKENS;  // [2][TOKENS] lines of 64 halves, swizzled

KERNEL(THREADS, 1) prefill_half(Matrix matrix, Prepared x, Epilogue epi) {
    int slice = SLICES == 1 ? 0 : __shfl_sync(ALL_LANES, THREAD / SLICE_THREADS, 0);  // known to be uniform
    u32 own = (u32)THREAD % SLICE_THREADS;
    int first_token = blockIdx.x * TOKENS, first_pair = 16 * (blockIdx.y * TILES + WARP % TILES);
    auto block_of = [&](int round) { return round * SLICES + slice; };
    auto stage = [&](u32 round) { return dynamic_shared() + (round % DEPTH * SLICES + slice) * STAGE_BYTES; };

    Strip strips[2][2];
    auto load_side = [&](int side, int round) {
        UNROLLED(lower, 2) {
            int row = pair_row(first_pair + 8 * lower + LANE / 4, side);
            strips[side][lower] = load_strip<false>(matrix, RAGGED ? min(row, matrix.rows - 1) : row,
                                                    min(block_of(round), BLOCKS - 1), LANE % 4);
        }
    };
    UNROLLED(side, 2) load_side(side, 0);
    matrix = with_shared_grid(matrix);
    int live = min(live_tokens(epi) - first_token, TOKENS);
    wait_for_inputs();
    let_next_start();
    if (live <= 0) return;

    // A block past the end of the row gets zeros.
    const u8* values = x.values + (u64)(first_token + own / 16) * BLOCKS * 256 + own % 16 * 16;
    u32 place = own / 8 % 2 * (STAGE_BYTES / 2) + own / 16 * 128 + 16 * ((own ^ own / 16) % 8);
    auto request = [&](int round) {
        constexpr int AT_ONCE = SLICE_THREADS / 16;
        const u8* from = values + min(block_of(round), BLOCKS - 1) * 256;
        if (round < ROUNDS)
            UNROLLED(i, TOKENS / AT_ONCE)
                copy_async(stage(round) + place + i * AT_ONCE * 128, from + (u64)i * AT_ONCE * BLOCKS * 256,
                           BLOCKS % SLICES == 0 || block_of(round) < BLOCKS);
        commit_copies();
    };
    UNROLLED(round, DEPTH - 1) request(round);
    wait_for_copies<DEPTH - 2>();
    publish_shared();
    __syncthreads();

    // The tensor cores work on one side while the threads unpack the other.
    float totals[2][OCTETS][4] = {};
    Operand a[2];
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
        u64 b = describe_lines<128>(stage(round));
        UNROLLED(side, 2) {
            UNROLLED(lower, 2) unpack(a[side], matrix, strips[side][lower], lower);
            load_side(side, round + 1);
            begin_products();
            UNROLLED(j, 8)
                warpgroup_mma_halves(totals[side], a[side][j], b + j / 4 * (STAGE_BYTES / 32) + j % 4 * 2);
            commit_products();
            wait_for_products<1>();
            if (side == 1) continue;
            // The round before this one is done, so its stage is free.
            wait_for_copies<DEPTH - 3>();
            publish_shared();
            __syncthreads();
            request(round + DEPTH - 1);
        }
    }
    wait_for_products<0>();
    Sums sums;
    UNROLLED(side, 2)
        UNROLLED(octet, OCTETS)
            UNROLLED(i, 4) {
                hold(totals[side][octet][i]);
                sums[side][octet][i] = __float_as_int(totals[side][octet][i]);
            }
    finish_tile(sums, epi, slice, first_token, first_pair, live, [&](int token) { return x.act_scales[token].x; });
}
