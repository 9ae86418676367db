// Unpacks weights to f16 with their scales multiplied in, straight into a tensor core's left operand.
// Four lanes share a row, and each takes one word of its block. So an instruction's 16 columns are
// quad j of each word, and `prepare` puts the activations in that order.
#pragma once
#include "weights.cuh"

constexpr int MIDDLE = OFFSETS ? 1 << (MAX_PLANES - 1) : ZERO_CODE;

using Operand = u32[8][4];  // of one side of the pairs: [instruction][register]

// A code in the low bits of 1024.0 makes the half 1024 + code. The middle code comes off exactly,
// and leaves little for the offset to cancel. `lower` is 1 for the row that is 8 further down.
INLINE void unpack(Operand& a, const Matrix& matrix, const Strip& strip, int lower) {
    Codes codes(matrix, strip, 0);
    UNROLLED(j, 8) {
        float2 affine = scale_and_offset(matrix, strip, 4 * j / GROUP);
        float offset = affine.y + affine.x * MIDDLE;
        u32 x = to_halves(affine.x, affine.x), y = OFFSETS ? to_halves(offset, offset) : 0;
        UNROLLED(odd, 2) {
            u32 shifted = codes.words[j % CODE_BITS] >> (j - j % CODE_BITS + 8 * odd);
            u32 raised = select_bits(CODE_MASK & 0x00ff00ff, shifted, 0x64006400);
            a[j][2 * odd + lower] = fma_halves(subtract_halves(raised, 0x10001u * (0x6400 + MIDDLE)), x, y);
        }
    }
}
