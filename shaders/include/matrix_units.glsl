// What the kernels that multiply on int8 matrix units share.
layout(constant_id = 6) const uint UNIT_M = 16;  // the shape that the device multiplies
layout(constant_id = 7) const uint UNIT_N = 16;
layout(constant_id = 8) const uint UNIT_K = 32;

const uint UNIT = UNIT_M * UNIT_N, STEPS = WIDTH / UNIT_K;
const uint TOKEN_SCALES = ACT_GROUP > 0 ? GROUPS : 1;  // in a block

#define Tokens coopmat<int8_t, gl_ScopeSubgroup, UNIT_M, UNIT_K, gl_MatrixUseA>
#define Rows coopmat<int8_t, gl_ScopeSubgroup, UNIT_K, UNIT_N, gl_MatrixUseB>
#define Ints coopmat<int, gl_ScopeSubgroup, UNIT_M, UNIT_N, gl_MatrixUseAccumulator>
#define Floats coopmat<float, gl_ScopeSubgroup, UNIT_M, UNIT_N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

// A weight goes in as a byte, in one of two ways. If the grid's center is its middle or a code
// beside that, the code moves to the top of the byte, where the sign bit centers it. That takes half
// the instructions, and no sums of the tokens. Otherwise the byte is the weight's value; those of
// eight planes reach ±255, so they go in as (value - 1) / 2.
#define ON_MIDDLE (ALL_BIPOLAR ? CENTER == 0.0 && MAX_PLANES < 8 : MODE == QUATERNARY && CENTER == 1.5)
#define ABOVE_MIDDLE (ALL_BIPOLAR ? CENTER == 1.0 : MODE == QUATERNARY ? CENTER == 2.0 : MODE == TERNARY && CENTER == 0.0)
#define BELOW_MIDDLE (MODE == QUATERNARY && CENTER == 1.0)  // negated, it lies above
#define AT_TOP (!SQ && (ON_MIDDLE || ABOVE_MIDDLE || BELOW_MIDDLE) && (!EXACT || (MODE != MIXED && CENTER == 0.0)))
#define NEEDS_SUMS (OFFSETS || (!AT_TOP && (MAX_PLANES == 8 || CENTER != 0.0)))

// At the top, a byte is ±(value - CENTER) << lift_of(mode).
int lift_of(uint mode) { return 9 - int(planes_of(mode)) - step_of(mode); }

// The bytes of 32 codes. `ratio` multiplies the low weights of SQ-format.
uint[8] bytes_of(uint codes[8], uint mode, uint field, int ratio) {
    uint planes = planes_of(mode), bytes[8];
    if (AT_TOP) {
        uint mask = (0xff00u >> planes & 0xffu) * BYTE_ONES;
        uint flips = (0x80u | (ON_MIDDLE ? 0x80u >> planes : 0)) * BYTE_ONES ^ (BELOW_MIDDLE ? mask : 0);
        UNROLLED(j, 8) bytes[j] = (codes[j % field] << 8 - planes - (j - j % field) & mask) ^ flips;
    } else {
        ivec2 grid = SQ || planes == 8 ? ivec2(1, 1 << planes - 1) * ratio : ivec2(step_of(mode), zero_of(mode));
        uint raise = (128 - grid.y) * BYTE_ONES;  // makes each byte positive, so that none borrows
        UNROLLED(j, 8) bytes[j] = (code_bytes(codes, j, field) * grid.x + raise) ^ 0x80808080u;
    }
    return bytes;
}

// The bytes of 32 columns of a format with no table.
uint[8] weight_bytes(Strip strip, uint word, uint field, int ratio) {
    if (AT_TOP && MODE == TERNARY) {  // sign and mask to the codes 1, 2, 3
        uint sign = strip.plane[0][word];
        strip.plane[0][word] = strip.plane[1][word];
        strip.plane[1][word] = sign | ~strip.plane[1][word];
        strip.mode = QUATERNARY;
    }
    return bytes_of(recombine(strip, word, field), strip.mode, field, ratio);
}

uint[8] table_bytes(Strip strip, uint word) { return bytes_of(codes_of(strip, word), MODE, MAX_FIELD, 1); }

// sum += product * x + token_sum * y, as the bits of floats or as exact integers.
uvec2 scale_and_offset(Strip strip, uint group) {
    vec2 affine = affine_of(strip, group);
    float unlift = (BELOW_MIDDLE ? -1.0 : 1.0) * uintBitsToFloat(127 - lift_of(strip.mode) << 23);
    if (AT_TOP && !EXACT) affine = vec2(affine.x * unlift, affine.y + CENTER * affine.x);
    if (!AT_TOP && planes_of(strip.mode) == 8) affine = vec2(2.0 * affine.x, affine.x + affine.y);
    return EXACT ? uvec2(affine) : floatBitsToUint(affine);
}

// Exact sums keep their lift to the end. They still fit: no byte is larger than an eight-bit weight.
ivec2 without_lift(ivec2 sums) { return AT_TOP && EXACT ? sums >> lift_of(MODE) : sums; }

uint token_sum_of(uvec2 act_scale) { return EXACT ? act_scale.y : floatBitsToUint(float(sum_of(act_scale))); }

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

// Moves `part` into `total`, times the kernel's shared `token_scales`. Adding to -0 folds away.
#define ADD_TIMES_TOKEN_SCALE(total, part, token) { \
    Floats token_scale; \
    coopMatLoad(token_scale, token_scales, token, 0, BY_COLUMNS); \
    total = total + part * token_scale; \
    part = Floats(-0.0); \
}
