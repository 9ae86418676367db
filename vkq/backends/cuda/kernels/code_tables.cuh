// Turns what a format with a code table or a vector table stores into codes, for weights.cuh.
#pragma once

// Plane p of the entries for 32 codes, with no load: each of its bits is a function of a code's.
INLINE u32 table_plane(const Strip& strip, int word, int p) {
    u32 truth = (p < 2 ? TRUTH_0 : p < 4 ? TRUTH_1 : p < 6 ? TRUTH_2 : TRUTH_3) >> p % 2 * 16, cases[16];
    UNROLLED(i, 16) cases[i] = 0 - (truth >> i & 1);
    UNROLLED(bit, 4)
        UNROLLED(i, 8)
            if (i < 8 >> bit) {
                u32 plane = strip.planes[bit % STORED_PLANES][word];
                cases[i] = (cases[2 * i + 1] & plane) | (cases[2 * i] & ~plane);
            }
    return cases[0];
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
