// A warp's 32 rows of a block, on their way through shared memory, where they take no registers.
// The matrix has one mode, and blocks of 128 columns with up to 16 bytes of scales. Rows come in runs of 8.
#pragma once
#include "weights.cuh"

constexpr int PLANE_BYTES = 32 * 16;
constexpr int STAGED_BYTES = STORED_PLANES * PLANE_BYTES + 32 * (TABLE_BYTES + OFFSET_BYTES);

struct WeightCopier {
    const u8 *planes, *scales, *offsets;  // this lane's pieces of the rows' first block

    // The rows are both sides of 16 pairs.
    __device__ __forceinline__ WeightCopier(const Matrix& matrix, int first_pair) {
        u32 run = min(pair_row(first_pair + LANE % 16, LANE / 16), matrix.rows - 1) / 8 * 8;
        planes = (const u8*)matrix.planes + (u64)(run / 32 * BLOCKS) * STORED_PLANES * PLANE_BYTES + (run % 32 + LANE % 8) * 16;
        scales = piece_of<TABLE_BYTES>(matrix.scales, run, ROW_SCALE ? 1 : BLOCKS);
        offsets = piece_of<OFFSET_BYTES>(matrix.offsets, run, SCALES == TWO_LEVEL ? COLUMNS / 256 : ROW_SCALE ? 1 : BLOCKS);
    }

    // A run's entries of SIZE bytes make SIZE / 2 pieces of 16, so the first 2 SIZE lanes have one each.
    template <int SIZE>
    INLINE const u8* piece_of(const u8* table, u32 run, u32 entries_in_a_row) {
        constexpr int PIECES = SIZE ? SIZE / 2 : 1;
        run = __shfl_sync(ALL_LANES, run, LANE / PIECES % 4 * 8);
        return table + ((u64)(run / 32 * entries_in_a_row) * 32 + run % 32) * SIZE + LANE % PIECES * 16;
    }

    __device__ __forceinline__ void copy(u8* stage, u32 block) const {
        u8* to = stage + 16 * LANE;
        const u8* from = planes + block * STORED_PLANES * PLANE_BYTES;
        UNROLLED(p, STORED_PLANES) copy_async(to + p * PLANE_BYTES, from + p * PLANE_BYTES);
        to += STORED_PLANES * PLANE_BYTES;
        u32 entry = ROW_SCALE ? 0 : block;
        if (LANE < 2 * TABLE_BYTES) copy_async(to, scales + entry * 32 * TABLE_BYTES);
        if (SCALES == TWO_LEVEL) entry = block / 2;
        if (LANE < 2 * OFFSET_BYTES) copy_async(to + 32 * TABLE_BYTES, offsets + entry * 32 * OFFSET_BYTES);
    }
};

// The tables of one of the staged rows.
INLINE Strip staged_tables(const u8* stage, int row) {
    Matrix block = {};
    block.scales = stage + STORED_PLANES * PLANE_BYTES;
    block.offsets = block.scales + 32 * TABLE_BYTES;
    Strip strip = {};
    strip.mode = MODE;
    load_tables<true>(strip, block, row, 0);
    return strip;
}
