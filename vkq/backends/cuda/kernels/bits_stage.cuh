// The buffers through which bits_many.cu passes its operands, and how they are filled.
#pragma once
#include "bits_recover.cuh"

constexpr int WARP_ROWS = ROWS / ROW_WARPS;
constexpr int DOWN = TOKENS / TOKEN_WARPS / 16, ACROSS = WARP_ROWS / 8;  // a warp's instructions
constexpr int TOKEN_GAP = 16 * TOKEN_WARPS;                              // between two of them
constexpr int DIAGONALS = PLANES + ACT_PLANES - 1;  // planes i and j together weigh 2 ^ (i + j)

// DEPTH runs of every plane of a tile. Both instructions read rows of 16 bytes that lie like this.
struct Stage {
    uint4 acts[DEPTH][ACT_PLANES][TOKENS];
    uint4 weights[DEPTH][PLANES][ROWS];
#if GROUPED
    float2 act_scales[DEPTH][TOKENS];
#endif
#if GROUPED && SCALES
    u8 tables[1 + OFFSETS][DEPTH][2 * SCALES * ROWS];  // scales, and offsets
#endif
};

// Of every 16 places among a tile's rows, 8 are one side of 8 pairs, and 8 the other side. So
// neighbours read neighbouring rows, and a thread ends with both sides of its pairs.
INLINE int pair_in(u32 place) { return place / 16 * 8 + place % 8; }
INLINE int side_in(u32 place) { return place / 8 % 2; }

// Calls `visit(run, item)` for this thread's share of the ITEMS in each run of a stage.
template <int ITEMS, typename Visit>
INLINE void share_out(Visit visit) {
    const u32 own = THREAD;
    UNROLLED(turn, CEIL_DIV(DEPTH * ITEMS, THREADS)) {
        const int first = turn * THREADS;
        if (DEPTH * ITEMS % THREADS && first + own >= DEPTH * ITEMS) break;
        if (THREADS % ITEMS == 0) visit(first / ITEMS + own / ITEMS, own % ITEMS);
        else visit(first / ITEMS, first % ITEMS + own);
    }
}

// Whatever lies past an edge of the matrix, or of the activations, arrives as zeros.
INLINE void fetch_weights(Stage& stage, const Matrix& matrix, int first_pair, int first_run) {
    share_out<ROWS>([&](int r, int place) {
        const int row = pair_row(first_pair + pair_in(place), side_in(place));
        UNROLLED(half, 128 / WIDTH) {
            const int block = (first_run + r) * (128 / WIDTH) + half;
            const bool exists = row < matrix.rows && (BLOCKS % (DEPTH * 128 / WIDTH) == 0 || block < BLOCKS);
            UNROLLED(p, PLANES) {
                const u32* from = strip_at(matrix, row, block) + p * WIDTH;
                if (WIDTH == 128) copy_async(&stage.weights[r][p][place], from, exists);
                else copy_8_async((uint2*)&stage.weights[r][p][place] + half, from, exists);
            }
        }
    });
#if GROUPED && SCALES
    share_out<ROWS * SCALES / 8>([&](int r, int piece) {  // PAIR_GAP keeps eight rows together
        const int place = piece * 8 / SCALES, row = pair_row(first_pair + pair_in(place), side_in(place));
        UNROLLED(t, 1 + OFFSETS) {
            const u8* from = (t ? matrix.offsets : matrix.scales) + 2 * SCALES * table_index(row, first_run + r);
            copy_async(&stage.tables[t][r][16 * piece], from, row < matrix.rows && first_run + r < RUNS);
        }
    });
#endif
}

INLINE void fetch_acts(Stage& stage, const Prepared& acts, int first_token, int tokens, int first_run) {
    share_out<TOKENS>([&](int r, int place) {
        const int run = first_run + r, token = first_token + place;
        const bool exists = token < tokens && (RUNS % DEPTH == 0 || run < RUNS);
        const uint4* from = (const uint4*)acts.values + (first_token * (RUNS * ACT_PLANES) + place);
        from += (long long)run * (ACT_PLANES * TOKENS);
        UNROLLED(q, ACT_PLANES) copy_async(&stage.acts[r][q][place], from + q * TOKENS, exists);
#if GROUPED
        copy_8_async(&stage.act_scales[r][place], acts.act_scales + (run * acts.stride + token), exists);
#endif
    });
}

// Each thread does the words that it fetched, so no barrier need come first.
INLINE void to_codes(Stage& stage) {
    if (MODE == TERNARY) share_out<ROWS>([&](int r, int place) {
        uint4 low = stage.weights[r][0][place], high = stage.weights[r][PLANES - 1][place];
        to_code(low.x, high.x), to_code(low.y, high.y), to_code(low.z, high.z), to_code(low.w, high.w);
        stage.weights[r][0][place] = low, stage.weights[r][PLANES - 1][place] = high;
    });
}
