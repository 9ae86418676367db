// Experts with float weights, which cuBLAS could take only if the host knew the choices. A warp does
// a pair of rows for one choice. Both operands are of ELEMENT, with rows of STRIDE elements.
#include "epilogue.cuh"

KERNEL(THREADS) expert_floats(const void* weights, const void* values, const float2* act_scales, Epilogue epi) {
    int token = blockIdx.y, pair = blockIdx.x * (THREADS / 32) + WARP, first = expert_row(epi, token);
    let_next_start();
    if (token >= live_tokens(epi)) return;
    float sums[2] = {};
    for (int column = LANE; column < STRIDE; column += 32) {
        float x = load_float<ELEMENT>(values, (u64)token * STRIDE + column);
        UNROLLED(side, 2) sums[side] += x * load_float<ELEMENT>(weights, (u64)(first + pair_row(pair, side)) * STRIDE + column);
    }
    UNROLLED(side, 2) sums[side] = across_lanes<32>(sums[side], Sum()) * act_scales[token].x;
    if (LANE == 0) apply_epilogue(epi, token, pair, {sums[0], sums[1]}, load_epilogue_inputs(epi, token, pair));
}
