// From counts of bits to the sums of a product.
#pragma once
#include "bits_weights.cuh"
#include "epilogue.cuh"

// weight = scale * value + shift
INLINE float shift_of(const Matrix& matrix, float scale, float offset) {
    return ZERO_POINTS ? -scale * offset : offset - scale * matrix.center;
}

struct alignas(16) RowTerms {
    u32 correction;
    float scale, shift;
};

// As stored. Nothing is computed from them as they load, so a thread need not wait.
struct RowEntries {
    u32 code_sum, scale, offset;

    __device__ RowTerms terms(const Matrix& matrix) const {
        const float own = SCALES ? entry_value(scale) : 1;
        return {code_sum * -(step_of(MODE) * ACT_ZERO), own, shift_of(matrix, own, OFFSETS ? entry_value(offset) : 0)};
    }
};

INLINE RowEntries load_row_entries(const Matrix& matrix, const u32* code_sums, int pair, int side) {
    const int row = min(pair_row(pair, side), matrix.rows - 1);
    return {code_sums[row], SCALES ? entry_bits(matrix.scales, row) : 0, OFFSETS ? entry_bits(matrix.offsets, row) : 0};
}

// From the sum of u * v over a whole row. Terms may wrap, since the result fits int32.
INLINE float recover(u32 count, const RowTerms& row, float2 act_scale) {
    const u32 exact = count * (step_of(MODE) * ACT_STEP) + row.correction - (u32)(int)act_scale.y * zero_of(MODE);
    return EXACT ? __uint_as_float(exact) : ((int)exact * row.scale + act_scale.y * row.shift) * act_scale.x;
}

// Read as a float, a count is itself times 2 ^ -149, which saves a conversion. Scales make up
// for 2 ^ 100 of that and the last step for the rest, where they are known to have the room.
constexpr bool AS_FLOAT = SCALES < 2;
constexpr float UNIT = AS_FLOAT ? 0x1p-49f : 1;

// What one row does with the counts of one run, in multiples of UNIT.
struct GroupTerms {
    float by_count, by_sum, constant;

    __device__ float counted(u32 count) const {
        return by_count * (AS_FLOAT ? __uint_as_float(count) : (float)(int)count);
    }

    __device__ float rest(float2 act_scale) const { return by_sum * act_scale.y + constant; }
};

INLINE GroupTerms group_terms(const Matrix& matrix, u32 scale_bits, u32 offset_bits, u32 code_sum) {
    const float scale = SCALES ? entry_value(scale_bits) : 1, offset = OFFSETS ? entry_value(offset_bits) : 0;
    GroupTerms terms;
    terms.by_count = scale * (step_of(MODE) * ACT_STEP * (AS_FLOAT ? 0x1p100f : 1));
    terms.by_sum = (shift_of(matrix, scale, offset) - scale * zero_of(MODE)) * UNIT;
    terms.constant = terms.counted(code_sum) * (-1.0f * ACT_ZERO / ACT_STEP);
    return terms;
}
