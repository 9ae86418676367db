// The sums of a prefill kernel's warp, for 16 pairs of rows and TOKENS tokens, and their epilogue.
#pragma once
#include "epilogue.cuh"

constexpr int OCTETS = TOKENS / 8;
constexpr int SLICE_THREADS = 32 * TILES;

// The bits of floats: [the pair's side][tokens / 8][two pairs, 8 apart, by two tokens]. With
// WHOLE_SUMS, one scale serves a whole row and one a whole token, so they are integers until the end.
using Sums = int[2][OCTETS][4];

// The first slice takes over the sums of the others.
INLINE void gather_slices(Sums& sums, int slice) {
    int* parts = (int*)dynamic_shared() + THREAD % SLICE_THREADS;
    auto part = [&](int slice, int octet, int i) -> int& {
        return parts[(((slice - 1) * OCTETS + octet) * 8 + i) * SLICE_THREADS];
    };
    __syncthreads();
    if (slice)
        UNROLLED(octet, OCTETS)
            UNROLLED(i, 8) part(slice, octet, i) = sums[i / 4][octet][i % 4];
    __syncthreads();
    if (slice) return;
    for (int other = 1; other < SLICES; ++other)
        UNROLLED(octet, OCTETS)
            UNROLLED(i, 8) {
                int& sum = sums[i / 4][octet][i % 4];
                sum = __float_as_int(add_sums(__int_as_float(sum), __int_as_float(part(other, octet, i))));
            }
}

// `factor(token)` is what a token's sums have yet to be multiplied by.
template <typename Factor>
INLINE void finish_tile(Sums& sums, const Epilogue& epi, int slice, int first_token, int first_pair, int live,
                        Factor factor) {
    if (SLICES > 1) gather_slices(sums, slice);
    if (slice) return;
    UNROLLED(batch, OCTETS / 4) {
        EpilogueInputs operands[16];
        float factors[16] = {};
        auto token_of = [&](int i) { return 32 * batch + i / 4 * 8 + LANE % 4 * 2 + i % 2; };
        auto pair_of = [&](int i) { return first_pair + i / 2 % 2 * 8 + LANE / 4; };
        auto sum_of = [&](int i, int side) {
            float sum = __int_as_float(sums[side][4 * batch + i / 4][i % 4]);
            return EXACT ? sum : sum * factors[i];
        };
        UNROLLED(i, 16) {
            int token = first_token + min(token_of(i), live - 1);
            operands[i] = load_epilogue_inputs(epi, token, pair_of(i));
            factors[i] = factor(token);
        }
        UNROLLED(i, 16)
            if (token_of(i) < live)
                apply_epilogue<RAGGED>(epi, first_token + token_of(i), pair_of(i), {sum_of(i, 0), sum_of(i, 1)},
                                       operands[i]);
    }
}
