// What the kernels that multiply on int8 matrix units share.
layout(constant_id = 6) const uint UNIT_M = 16;  // the shape that the device multiplies
layout(constant_id = 7) const uint UNIT_N = 16;
layout(constant_id = 8) const uint UNIT_K = 32;

const uint UNIT = UNIT_M * UNIT_N, STEPS = WIDTH / UNIT_K;

#define Tokens coopmat<int8_t, gl_ScopeSubgroup, UNIT_M, UNIT_K, gl_MatrixUseA>
#define Rows coopmat<int8_t, gl_ScopeSubgroup, UNIT_K, UNIT_N, gl_MatrixUseB>
#define Ints coopmat<int, gl_ScopeSubgroup, UNIT_M, UNIT_N, gl_MatrixUseAccumulator>
#define Floats coopmat<float, gl_ScopeSubgroup, UNIT_M, UNIT_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// Eight-bit values reach ±255. They go in as code - 128, which is (value - 1) / 2.
// Narrow ones go in as 2 * (value - CENTER) where that is an integer, which spares them the sums.
#define DOUBLED (!EXACT && !SQ && MAX_PLANES <= 5 && abs(CENTER) <= 32.0 && fract(2.0 * CENTER) == 0.0)
#define NEEDS_SUMS (OFFSETS || MAX_PLANES == 8 || (CENTER != 0.0 && !DOUBLED))

// A code goes in as x * code - y.
ivec2 byte_grid(uint mode) {
    ivec2 grid = planes_of(mode) == 8 ? ivec2(1, 128) : ivec2(step_of(mode), zero_of(mode));
    return DOUBLED ? 2 * grid + ivec2(0, 2.0 * CENTER) : grid;
}

uint signed_bytes(uint codes, ivec2 grid) {
    uint lift = (128 - grid.y) * BYTE_ONES;  // makes each byte positive, so that none borrows
    return (codes * grid.x + lift) ^ 0x80808080u;
}

// sum += product * x + token_sum * y, as the bits of floats or as exact integers.
uvec2 scale_and_offset(Strip strip, uint group) {
    vec2 affine = affine_of(strip, group);
    if (planes_of(strip.mode) == 8) affine = vec2(2.0 * affine.x, affine.x + affine.y);
    if (DOUBLED) affine = vec2(0.5 * affine.x, affine.y + CENTER * affine.x);
    return EXACT ? uvec2(affine) : floatBitsToUint(affine);
}

uint token_sum_of(uvec2 summary) { return EXACT ? summary.y : floatBitsToUint(float(sum_of(summary))); }

// That sum, from the kernel's shared `row_scales`, `row_offsets` and `token_sums`. A stride of 0
// repeats one line of them, so nothing here depends on which lane holds what.
#define SCALED(Type, product, row, token, sum) { \
    Type scale, offset, token_sum; \
    coopMatLoad(scale, row_scales, row, 0, BY_ROWS); \
    sum = sum + Type(product) * scale; \
    if (NEEDS_SUMS) { \
        coopMatLoad(offset, row_offsets, row, 0, BY_ROWS); \
        coopMatLoad(token_sum, token_sums, token, 0, BY_COLUMNS); \
        sum = sum + offset * token_sum; \
    } \
}
