// A 1-bit product for many tokens. All the planes of TOKENS tokens and of ROWS rows pass together
// through a ring of stages in shared memory, and the results are recovered in registers.
#if GROUPED
#include "bits_groups.cuh"
#else
#include "bits_rows.cuh"
#endif

constexpr int STEPS = CEIL_DIV(RUNS, DEPTH);
// AHEAD stages are on their way while one is multiplied. Warpgroups may still be reading the last.
constexpr int STAGES = AHEAD + 1 + WARPGROUPS < STEPS ? AHEAD + 1 + WARPGROUPS : STEPS;
static_assert(ROWS <= THREADS && TOKENS <= THREADS);

// 32 adjacent rows of one token, of which a lane has two in every 8. For halves, four lanes first
// trade words so that each stores 16 bytes.
INLINE void store_wide(const Epilogue& epi, int token, int row, bool live, const float (&y)[4][2]) {
    const u64 start = (u64)token * epi.stride + row;
    if (OUT_TYPE != F16) {
        UNROLLED(j, 4) if (live && row + 8 * j < epi.rows)
            ((float2*)((float*)epi.out + start))[4 * j + LANE % 4] = {y[j][0], y[j][1]};
        return;
    }
    u32 words[4];
    UNROLLED(j, 4) words[j] = to_halves(y[j][0], y[j][1]);
    UNROLLED(round, 2) UNROLLED(j, 4) {
        const int gap = 1 << round;
        if (j & gap) continue;
        const u32 traded = __shfl_xor_sync(ALL_LANES, LANE & gap ? words[j] : words[j | gap], gap);
        words[j] = LANE & gap ? traded : words[j], words[j | gap] = LANE & gap ? words[j | gap] : traded;
    }
    if (live && row + LANE % 4 * 8 < epi.rows)
        ((uint4*)((u16*)epi.out + start))[LANE % 4] = {words[0], words[1], words[2], words[3]};
}

KERNEL(THREADS, 1) bits_many(Matrix matrix, const u32* code_sums, Prepared acts, Epilogue epi) {
    Stage* stages = (Stage*)dynamic_shared();
    RowTerms* row_terms = (RowTerms*)(stages + STAGES);
    float2* act_scales = (float2*)(row_terms + ROWS);
    const int warp = __shfl_sync(ALL_LANES, WARP, 0);  // tells the compiler that all lanes agree
    const int warp_token = warp % TOKEN_WARPS * 16, warp_row = warp / TOKEN_WARPS * WARP_ROWS;
    const int first_pair = blockIdx.x * (ROWS / 2), first_token = blockIdx.y * TOKENS, tokens = live_tokens(epi);
    let_next_start();
    if (blockIdx.y && first_token >= tokens) return;

    RowEntries entries;
    float2 act_scale;
    fetch_weights(stages[0], matrix, first_pair, 0);
    if (!GROUPED && THREAD < ROWS)
        entries = load_row_entries(matrix, code_sums, first_pair + pair_in(THREAD), side_in(THREAD));
    wait_for_inputs();
    if (!GROUPED && THREAD < TOKENS) act_scale = acts.act_scales[min(first_token + THREAD, tokens - 1)];
    const auto fetch = [&](int step) {
        if (step < STEPS) {
            if (step) fetch_weights(stages[step % STAGES], matrix, first_pair, step * DEPTH);
            fetch_acts(stages[step % STAGES], acts, first_token, tokens, step * DEPTH);
        }
        commit_copies();
    };
    UNROLLED(step, AHEAD) fetch(step);
    if (!GROUPED && THREAD < ROWS) row_terms[THREAD] = entries.terms(matrix);
    if (!GROUPED && THREAD < TOKENS) act_scales[THREAD] = act_scale;

    const auto receive = [&](int step) -> const Stage& {
        wait_for_copies<AHEAD - 1>();
        to_codes(stages[step % STAGES]);
#if WARPGROUPS
        publish_shared();
        wait_for_products<1>();
#endif
        __syncthreads();
        return stages[step % STAGES];
    };
    Sums sums = {};
    // Stages go up and down the diagonals in turn, and the last goes down.
    if (STEPS % 2 && !GROUPED) sums.add<false>(receive(0), matrix, 0, warp_token, warp_row, [&] { fetch(AHEAD); });
#pragma unroll 1
    for (int step = GROUPED ? 0 : STEPS % 2; step < STEPS; ++step) {
        const auto fetch_next = [&] { fetch(step + AHEAD); };
        sums.add<true>(receive(step), matrix, step * DEPTH, warp_token, warp_row, fetch_next);
        if (GROUPED) continue;
        ++step;
        sums.add<false>(receive(step), matrix, step * DEPTH, warp_token, warp_row, fetch_next);
    }
    sums.settle();

    UNROLLED(band, ACROSS / 4) {
        const int first_place = warp_row + 32 * band, own_place = first_place + LANE % 4 * 2;
        const auto place_of = [&](int line) { return warp_token + line / 2 * TOKEN_GAP + line % 2 * 8 + LANE / 4; };
        const auto pair_of = [&](int n) { return first_pair + pair_in(own_place + n / 2 * 16 + n % 2); };
        RowTerms terms[4][2];
        EpilogueInputs operands[2 * DOWN][4];
        if (!GROUPED) UNROLLED(j, 4) UNROLLED(e, 2) terms[j][e] = row_terms[own_place + 8 * j + e];
        if (!WIDE_STORES) UNROLLED(line, 2 * DOWN) UNROLLED(n, 4)
            operands[line][n] = load_epilogue_inputs(epi, min(first_token + place_of(line), tokens - 1), pair_of(n));
        UNROLLED(line, 2 * DOWN) {
            const int token = first_token + place_of(line);
            float y[4][2];
            if (!GROUPED) act_scale = act_scales[place_of(line)];
            UNROLLED(j, 4) UNROLLED(e, 2)
                y[j][e] = sums.output(line / 2, 4 * band + j, line % 2 * 2 + e, terms[j][e], act_scale);
            if (WIDE_STORES) store_wide(epi, token, 2 * first_pair + first_place, token < tokens, y);
            else if (token < tokens) UNROLLED(n, 4)
                apply_epilogue(epi, token, pair_of(n), {y[n & 2][n % 2], y[n | 1][n % 2]}, operands[line][n]);
        }
    }
}
