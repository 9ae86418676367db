// Multiplies a stage into counts that run over whole rows.
//
// A small tile has registers for every diagonal. A large one, which L2 needs if it is to feed the
// tensor cores, has one for each output. To add planes of weight 2 ^ d, that is first rotated
// right by d bits: its low bits wait at the top, out of the carries' reach.
#pragma once
#include "bits_stage.cuh"

constexpr bool ROTATING = DIAGONALS * DOWN * ACROSS > 24;
// With one tile of rows, two planes of weights lie end to end and are one operand.
constexpr int JOINED = WARPGROUPS && !ROTATING && ROWS <= 64 && ROW_WARPS == 1 && PLANES % 2 == 0 ? 2 : 1;
constexpr int TURNS = DIAGONALS - JOINED + 1, SETS = ROTATING ? 1 : TURNS;

struct Sums {
    u32 counts[SETS][DOWN][JOINED * ACROSS][4];

    // Goes through the diagonals upwards or downwards, from where the last stage left off.
    template <bool UP, typename Fetch>
    __device__ __forceinline__ void add(const Stage& stage, const Matrix&, int, int token, int row, Fetch fetch_next) {
        if (!WARPGROUPS) fetch_next();
        UNROLLED(turn, TURNS) {
            add_diagonal(stage, UP ? turn : TURNS - 1 - turn, ROTATING && turn ? (UP ? 1 : 31) : 0, token, row);
            if (WARPGROUPS && turn == 0) fetch_next();  // while the tensor cores are busy
        }
    }

    __device__ __forceinline__ float output(int i, int j, int e, const RowTerms& row, float2 act_scale) const {
        u32 count = 0;
        UNROLLED(set, SETS) UNROLLED(p, JOINED) count += counts[set][i][p * ACROSS + j][e] << (set + p);
        return recover(count, row, act_scale);
    }

#if WARPGROUPS
    __device__ __forceinline__ void settle() {
        wait_for_products<0>();
        UNROLLED(set, SETS) UNROLLED(i, DOWN) UNROLLED(j, JOINED * ACROSS) UNROLLED(e, 4) hold(counts[set][i][j][e]);
    }

    // One 64 tokens' counts are rotated while the other's are being added to.
    __device__ __forceinline__ void add_diagonal(const Stage& stage, int diagonal, int rotation, int token, int row) {
        UNROLLED(i, DOWN) {
            auto& own = counts[diagonal % SETS][i];
            if (rotation) {
                wait_for_products<DOWN - 1>();
                UNROLLED(j, ACROSS) UNROLLED(e, 4) hold(own[j][e]);
                UNROLLED(j, ACROSS) UNROLLED(e, 4) own[j][e] = __funnelshift_r(own[j][e], own[j][e], rotation);
                UNROLLED(j, ACROSS) UNROLLED(e, 4) hold(own[j][e]);
            }
            begin_products();
            const u64 a = describe(&stage.acts[0][0][(token & ~63) + i * TOKEN_GAP], sizeof stage.acts[0]);
            const u64 w = describe(&stage.weights[0][0][row], sizeof stage.weights[0]);
            UNROLLED(p, PLANES) UNROLLED(half, DEPTH / 2) {
                const int q = diagonal - p, r = 2 * half;
                if (p % JOINED == 0 && q >= 0 && q < ACT_PLANES)
                    count_in_warpgroup(own, a + (r * ACT_PLANES + q) * TOKENS, w + (r * PLANES + p) * ROWS);
            }
            commit_products();
        }
    }
#else
    __device__ void settle() {}

    __device__ __forceinline__ void add_diagonal(const Stage& stage, int diagonal, int rotation, int token, int row) {
        auto& own = counts[diagonal % SETS];
        UNROLLED(i, DOWN) UNROLLED(j, ACROSS) UNROLLED(e, 4)
            if (rotation) own[i][j][e] = __funnelshift_r(own[i][j][e], own[i][j][e], rotation);
        UNROLLED(p, PLANES) UNROLLED(half, DEPTH / 2) {
            const int q = diagonal - p, r = 2 * half;
            if (q < 0 || q >= ACT_PLANES) continue;
            u32 a[DOWN][4], w[4];
            UNROLLED(i, DOWN) load_matrices(a[i], &stage.acts[r + LANE / 16][q][token + i * TOKEN_GAP + LANE % 16]);
            UNROLLED(j, ACROSS / 2) {
                load_matrices(w, &stage.weights[r + LANE / 8 % 2][p][row + 16 * j + LANE / 16 * 8 + LANE % 8]);
                UNROLLED(i, DOWN) UNROLLED(n, 2) count_256(own[i][2 * j + n], a[i], w[2 * n], w[2 * n + 1]);
            }
        }
    }
#endif
};
