// Turns what a format with a code table or a vector table stores into codes, for weights.cuh.
#pragma once

__device__ constexpr int table_entry(int index) {
    u32 truths[4] = {TRUTH_0, TRUTH_1, TRUTH_2, TRUTH_3}, entry = 0;
    for (int bit = 0; bit < 8; ++bit) entry |= (truths[bit / 2] >> (bit % 2 * 16 + index) & 1) << bit;
    return entry;
}

// `look_up_bytes` takes bytes under 128. So a table of whole bytes, which rises, is kept as distances
// from 128.
constexpr bool FROM_MIDDLE = MAX_PLANES == 8;

__device__ constexpr u32 four_entries(int first) {
    u32 bytes = 0;
    for (int i = first; i < first + 4; ++i)
        bytes |= (u32)(!FROM_MIDDLE ? table_entry(i) : i < 8 ? 128 - table_entry(i) : table_entry(i) - 128) << i % 4 * 8;
    return bytes;
}

// The codes of 32 columns, a byte each, from indices as nibbles.cu left them.
INLINE void table_codes(u32* codes, const Strip& strip, int word) {
    constexpr u32 A = four_entries(0), B = four_entries(4), C = four_entries(8), D = four_entries(12);
    static_assert(!CODE_PLANES || GRID_COLUMNS || (CODE_BITS == 8 && ((A | B | C | D) & 0x80808080u) == 0));
    UNROLLED(j, 8) {
        u32 indices = strip.planes[j / 2 % STORED_PLANES][word] >> j % 2 * 16;
        u32 low = look_up_bytes(A, B, indices), high = look_up_bytes(C, D, indices ^ 0x8888);
        codes[j] = FROM_MIDDLE ? 0x80808080u + high - low : high + low;
    }
}

// A small vector table is read from shared memory, where scattered reads cost less. A barrier must follow.
INLINE Matrix with_shared_grid(Matrix matrix) {
#if GRID_ENTRIES && GRID_ENTRIES * GRID_COLUMNS <= 8192
    constexpr int PAIRS = GRID_ENTRIES * GRID_COLUMNS / 8;
    __shared__ uint2 grid[PAIRS];
    for (int i = THREAD; i < PAIRS; i += THREADS) grid[i] = ((const uint2*)matrix.map)[i];
    matrix.map = (const u32*)grid;
#endif
    return matrix;
}

// The codes of 32 columns, a byte each.
INLINE void vector_codes(u32* codes, const Matrix& matrix, const Strip& strip, int word) {
    constexpr int VECTORS = GRID_COLUMNS == 8 ? 4 : 8;
    UNROLLED(v, VECTORS) {
        u32 index = strip.planes[v / 4 % STORED_PLANES][word] >> v % 4 * 8 & 255;
        u32 at = GROUPS * SUB_BITS + ((strip.first_word + word) * VECTORS + v) * INDEX_BITS;
        if (INDEX_BITS) index |= field_at<INDEX_BITS>(strip.scales, at) << 8;
        if (SPARE_BITS == SPARE_INDEX) index |= (spare_signs(strip, word) >> 2 * v & 1) << 8;
        if (SPARE_BITS == INDEX_IN_SUB_SCALE) index |= (stored_sub_scale(strip, word) & 8) << 8;
        load_bytes<32 / VECTORS>(codes + v * 8 / VECTORS, matrix.map + index * (8 / VECTORS));
    }
    if (CODE_PLANES == VECTORS / 4) return;
    u32 signs = strip.planes[STORED_PLANES - 1][word];
    if (SPARE_BITS) {  // eight signs have even parity
        u32 parity = signs ^ signs >> 16;
        parity ^= parity >> 8;
        signs ^= ((parity ^ parity >> 1) & 0x55) << 25;
    }
    UNROLLED(j, 8) {  // mirrors a byte about 128; none is 0, so none carries
        u32 negative = signs >> j & BYTE_ONES;
        codes[j] = (codes[j] ^ negative * 255) + negative;
    }
}
