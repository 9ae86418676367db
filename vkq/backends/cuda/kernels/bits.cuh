// What the 1-bit kernels share. A weight is STEP * u - ZERO and an activation ACT_STEP * v -
// ACT_ZERO, where u and v are unsigned codes. Tensor cores give the sum of u * v, plane by plane.
// The sums of u and of the activations then turn that into the sum of the products.
//
// Columns go in runs of 128: one block, or two of WIDTH 64. With GROUPED each run has its own
// scales and act_scales. Otherwise a token has one act_scale, and floats enter only once.
#pragma once
#include "bits_ptx.cuh"
#include "shape.cuh"

constexpr int RUNS = CEIL_DIV(COLUMNS, 128);

// The bits of a row's word that are not padding.
INLINE u32 live_bits(int word) {
    constexpr int WHOLE = COLUMNS / 32;
    u32 last = 0;
    UNROLLED(c, COLUMNS % 32) last |= 1u << (8 * (c % 4) + c / 4);
    return word < WHOLE ? ~0u : word == WHOLE ? last : 0;
}
