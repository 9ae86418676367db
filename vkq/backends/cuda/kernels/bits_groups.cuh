// Multiplies a stage run by run, as each has its own scales.
#pragma once
#include "bits_stage.cuh"

// The sum of u * v over a run, by Horner's rule, into `counts` of zero.
template <int ACTS>
INLINE void count_run(u32 (&counts)[4], const u32 (&a)[ACTS][2], const u32 (&w)[PLANES]) {
    UNROLLED(turn, PLANES + ACTS - 1) {
        UNROLLED(e, 4) counts[e] *= 2;
        UNROLLED(q, ACTS) {
            const int p = PLANES + ACTS - 2 - turn - q;
            if (p >= 0 && p < PLANES) count_128(counts, a[q][0], a[q][1], w[p]);
        }
    }
}

struct Sums {
    float sums[DOWN][ACROSS][4];

    template <bool, typename Fetch>
    __device__ __forceinline__ void add(const Stage& stage, const Matrix& matrix, int first_run, int token, int row,
                                        Fetch fetch_next) {
        fetch_next();
        constexpr int AT_ONCE = DOWN * ACROSS <= 4 ? 4 : 1;  // small tiles have little else to overlap
#pragma unroll AT_ONCE
        for (int r = 0; r < DEPTH; ++r) add_run(stage, matrix, r, first_run + r, token, row);
    }

    __device__ void settle() {}

    __device__ __forceinline__ float output(int i, int j, int e, const RowTerms&, float2) const {
        return sums[i][j][e] / UNIT;
    }

    __device__ __forceinline__ void add_run(const Stage& stage, const Matrix& matrix, int r, int run, int token,
                                            int row) {
        const u32 live = COLUMNS % 128 ? live_bits(4 * run + LANE % 4) : ~0u, ones[1][2] = {{live, live}};
        u32 a[DOWN][ACT_PLANES][2];
        float2 act_scales[DOWN][2];
        UNROLLED(i, DOWN) UNROLLED(half, 2) {
            const int own = token + i * TOKEN_GAP + 8 * half + LANE / 4;
            UNROLLED(q, ACT_PLANES) a[i][q][half] = ((const u32*)&stage.acts[r][q][own])[LANE % 4];
            act_scales[i][half] = stage.act_scales[r][own];
        }
        UNROLLED(j, ACROSS) {
            u32 w[PLANES], codes[4] = {};
            UNROLLED(p, PLANES) w[p] = ((const u32*)&stage.weights[r][p][row + 8 * j])[LANE];
            count_run(codes, ones, w);
            GroupTerms terms[2];
            UNROLLED(e, 2) {
                u32 entries[2] = {};
#if SCALES
                UNROLLED(t, 1 + OFFSETS) entries[t] = entry_bits(stage.tables[t][r], row + 8 * j + LANE % 4 * 2 + e);
#endif
                terms[e] = group_terms(matrix, entries[0], entries[1], codes[e]);
            }
            UNROLLED(i, DOWN) {
                u32 counts[4] = {};
                count_run(counts, a[i], w);
                UNROLLED(e, 4) {
                    const float2 act_scale = act_scales[i][e / 2];
                    sums[i][j][e] += act_scale.x * (terms[e % 2].counted(counts[e]) + terms[e % 2].rest(act_scale));
                }
            }
        }
    }
};
