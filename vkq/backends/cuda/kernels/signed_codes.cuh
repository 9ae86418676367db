// Most formats have their zero at the middle code, or just below it. At the top of a byte their codes
// are then the signed weights, which spares the term in a token's sum.
#pragma once
#include "weights.cuh"

constexpr int AT_MIDDLE = 1, BELOW_BY_HALF = 2, BELOW_BY_ONE = 3;  // as SIGNED. The last are negated.
constexpr int LIFT = SIGNED ? 8 - MAX_PLANES : 0;
constexpr float BYTE_FACTOR = (SIGNED == BELOW_BY_ONE ? -1.0f : 1.0f) / (1 << LIFT);  // takes a byte to a code's scale

// Turns COUNT words of each plane into those of two's complements.
template <int COUNT>
INLINE void make_signed(Strip& strip) {
    UNROLLED(word, COUNT) {
        if constexpr (MODE == TERNARY) {  // as the codes 1 to 3
            u32 sign = strip.planes[0][word], mask = strip.planes[1][word];
            strip.planes[0][word] = mask, strip.planes[1][word] = sign | ~mask;
        }
        UNROLLED(p, STORED_PLANES)
            if ((p == STORED_PLANES - 1) != (SIGNED == BELOW_BY_ONE)) strip.planes[p][word] ^= ~0u;
    }
    if (MODE == TERNARY) strip.mode = QUATERNARY;
}

INLINE u32 signed_quad(const Codes& codes, int j) {
    constexpr u32 TOPS = BYTE_ONES * (255 << LIFT & 255), HALVES = BYTE_ONES * (SIGNED == BELOW_BY_HALF ? (1 << LIFT) / 2 : 0);
    return select_bits(TOPS, codes.words[j % CODE_BITS] << (LIFT - j + j % CODE_BITS), HALVES);
}
