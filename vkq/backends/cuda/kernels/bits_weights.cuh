// A matrix of one mode, as the 1-bit kernels read it: whole words of each plane.
#pragma once
#include "bits.cuh"
#include "weights.cuh"

constexpr int PLANES = MAX_PLANES;

// One row of a block's first plane. Each further plane is WIDTH words on.
INLINE const u32* strip_at(const Matrix& matrix, u32 row, int block) {
    const u32* tile = matrix.planes + (u64)(row / 32) * (BLOCKS * PLANES * WIDTH);
    return tile + row % 32 * WORDS + (long long)block * (PLANES * WIDTH);
}

// A ternary sign and mask become the two planes of a code.
INLINE void to_code(u32& low, u32& high) {
    const u32 sign = low, mask = high;
    if (MODE == TERNARY) low = ~mask, high = sign & mask;
}

// Of a row's scale or offset.
INLINE u64 table_index(u32 row, int block) {
    return ROW_SCALE ? row : ((u64)(row / 32) * BLOCKS + block) * 32 + row % 32;
}

INLINE u32 entry_bits(const void* table, u64 index) {
    return SCALES == 1 ? ((const u16*)table)[index] : ((const u32*)table)[index];
}

INLINE float entry_value(u32 bits) { return SCALES == 1 ? from_half(bits) : __uint_as_float(bits); }
