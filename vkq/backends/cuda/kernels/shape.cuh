// The blocks and groups of a matrix, and so of the activations that it multiplies.
#pragma once
#include "common.cuh"

constexpr int BLOCKS = CEIL_DIV(COLUMNS, WIDTH);
constexpr int GROUPS = WIDTH / GROUP;  // in a block
constexpr float ROTATION_FACTOR = WIDTH == 64 ? 0.125f : 0.08838834764831845f;

// Activations as a product reads them.
struct Prepared {
    u8* values;         // [tokens, BLOCKS * WIDTH] of int8, float or half
    float2* act_scales;  // [BLOCKS * GROUPS, stride]: each group's scale, and the sum of its values
    FIELD int stride;   // even
};
