// Decodes a strip's scales and offsets, for weights.cuh. A `group` counts from the strip's first word.
#pragma once

// By comparison, since an index that is not constant would move the table out of registers.
INLINE u32 word_at(const u32* table, u32 index) {
    u32 word = table[0];
    UNROLLED(i, TABLE_BYTES / 4) word = i == index ? table[i] : word;
    return word;
}

// A field of up to 16 bits.
template <int BITS>
INLINE u32 field_at(const u32* table, u32 at) {
    u32 word = word_at(table, at / 32);
    u32 field = BITS & (BITS - 1) ? __funnelshift_r(word, word_at(table, at / 32 + 1), at % 32) : word >> at % 32;
    return field & ((1 << BITS) - 1);
}

INLINE u32 group_in_block(const Strip& strip, int group) {
    return ROW_SCALE ? 0 : strip.first_word * 32 / GROUP + group;
}

INLINE float stored_float(const u32* table, u32 index) {
    if (SCALES == FULL_SCALES) return __uint_as_float(word_at(table, index));
    if (SCALES == HALF_SCALES) return from_half(field_at<16>(table, 16 * index));
    u32 stored = field_at<8>(table, 8 * index);
    if (SCALES == E8M0) return __uint_as_float(stored << 23);
    // UE4M3 is a half with a smaller bias. As in llama.cpp, the code of NaN is read as zero.
    return stored == 127 ? 0.0f : 256 * from_half((stored & 127) << 7);
}

// The bits in place of every eighth sign of 32 columns. That of vector v is bit 2v.
INLINE u32 spare_signs(const Strip& strip, int word) { return strip.planes[STORED_PLANES - 1][word] >> 25 & 0x55; }

// Entries from GROUPS on are those of the offsets.
INLINE u32 stored_sub_scale(const Strip& strip, int group) {
    if (SPARE_BITS != SPARE_SUB_SCALE) return field_at<SUB_BITS>(strip.scales, SUB_BITS * group_in_block(strip, group));
    u32 spare = spare_signs(strip, group % WORDS), pairs = (spare | spare >> 1) & 0x33;
    return (pairs | pairs >> 2) & 15;
}

// weight = x * (value - center) + y, where with ZERO_POINTS y is the center instead.
INLINE float2 line_of(const Strip& strip, int group) {
    constexpr float UNSHIFT = 1.0f / (1 << SCALE_SHIFT);
    if constexpr (SCALES == TWO_LEVEL) {
        int stored = stored_sub_scale(strip, group) & (SPARE_BITS == INDEX_IN_SUB_SCALE ? 7 : 255);
        float offset = OFFSETS ? -from_half(strip.offsets[0] >> 16) * (int)stored_sub_scale(strip, GROUPS + group) : 0.0f;
        return {from_half(strip.offsets[0]) * UNSHIFT * (SUB_STEP * stored - SUB_ZERO), offset};
    }
    u32 index = group_in_block(strip, group);
    return {SCALES ? stored_float(strip.scales, index) * UNSHIFT : 1.0f, OFFSETS ? stored_float(strip.offsets, index) : 0.0f};
}

// weight = x * code + y
INLINE float2 scale_and_offset(const Matrix& matrix, const Strip& strip, int group) {
    float2 line = line_of(strip, group);
    if (ZERO_CODE >= 0) return {line.x * step_of(MODE), ZERO_CODE ? line.y - line.x * (step_of(MODE) * ZERO_CODE) : line.y};
    float zero = zero_of(strip.mode) + (ZERO_POINTS ? line.y : matrix.center);
    return {line.x * step_of(strip.mode), (ZERO_POINTS ? 0.0f : line.y) - line.x * zero};
}
