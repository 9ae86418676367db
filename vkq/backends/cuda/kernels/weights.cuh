// Reads a matrix as vkq/weights/layout.py lays it out, but for nibbles.cu. Every format comes out as
// unsigned byte codes, and for each group a line that takes a code to a weight.
#pragma once
#include "shape.cuh"

constexpr int TERNARY = 1, QUATERNARY = 2, MIXED = 11;
constexpr int HALF_SCALES = 1, FULL_SCALES = 2, TWO_LEVEL = 3, E8M0 = 4, UE4M3 = 5;
constexpr int SPARE_SUB_SCALE = 1, SPARE_INDEX = 2, INDEX_IN_SUB_SCALE = 3;
constexpr bool SQ = HIGH_BITS > 0;
constexpr int WORDS = WIDTH / 32;
constexpr int TABLE_BYTES = 2 * SCALE_HALVES;  // of one row of a block
constexpr int OFFSET_BYTES = SCALES == TWO_LEVEL ? 2 + 2 * OFFSETS : OFFSETS * TABLE_BYTES;
constexpr int STORED_PLANES = CODE_PLANES ? CODE_PLANES : MAX_PLANES;
constexpr int HIGH_WORDS = CEIL_DIV(WIDTH / SPAN * SPAN_HIGHS * HIGH_BITS, 32);
constexpr int CODE_BITS = MAX_PLANES <= 2 ? MAX_PLANES : MAX_PLANES <= 4 ? 4 : 8;
constexpr u32 BYTE_ONES = 0x01010101u;
constexpr u32 CODE_MASK = BYTE_ONES * ((1 << CODE_BITS) - 1);

struct Matrix {
    const u32* planes;
    const u32* highs;
    const u8* ratios;
    const u8* scales;
    const u8* offsets;
    const u32* map;  // or the vector table
    FIELD float center;
    FIELD int rows;
};

// One row of one block. Nothing is computed from it as it loads, so a thread need not wait.
struct Strip {
    u32 planes[STORED_PLANES][WORDS];
    u32 scales[TABLE_BYTES / 4 + 1], offsets[TABLE_BYTES / 4 + 1];
    u32 highs[HIGH_WORDS + 1];
    int mode, ratio;
    u32 first_word;  // of the block, if the strip holds just one word of each plane
};

INLINE int planes_of(int mode) { return mode == 0 ? 1 : mode <= QUATERNARY ? 2 : mode - 2; }
INLINE int step_of(int mode) { return SQ || mode == TERNARY || mode == QUATERNARY ? 1 : 2; }
INLINE int zero_of(int mode) {
    return SQ ? 128 : mode == TERNARY ? 1 : mode == QUATERNARY ? 0 : (1 << planes_of(mode)) - 1;
}

template <int SIZE, bool SHARED = false>
INLINE void load_bytes(u32* to, const void* from) {
    if constexpr (SIZE == 2) to[0] = *(const u16*)from;
    if constexpr (SIZE == 4) to[0] = *(const u32*)from;
    if constexpr (SIZE == 8) {
        uint2 v = *(const uint2*)from;
        to[0] = v.x, to[1] = v.y;
    }
    if constexpr (SIZE == 12) UNROLLED(i, 3) to[i] = ((const u32*)from)[i];
    UNROLLED(i, SIZE / 16) {
        uint4 v = SHARED ? ((const uint4*)from)[i] : load_once((const uint4*)from + i);
        to[4 * i] = v.x, to[4 * i + 1] = v.y, to[4 * i + 2] = v.z, to[4 * i + 3] = v.w;
    }
}

INLINE u64 first_plane(const Matrix& matrix, u32 tile_block) {
    return MODE == MIXED ? matrix.map[tile_block] >> 4 : tile_block * STORED_PLANES;
}

template <bool SHARED>
INLINE void load_tables(Strip& strip, const Matrix& matrix, u32 row, u32 block) {
    u32 entry = ROW_SCALE ? row : (row / 32 * BLOCKS + block) * 32 + row % 32;
    load_bytes<TABLE_BYTES, SHARED>(strip.scales, matrix.scales + (u64)entry * TABLE_BYTES);
    // With two levels, the offsets' place has the super-block's halves.
    if (SCALES == TWO_LEVEL) entry = (row / 32 * (COLUMNS / 256) + block * WIDTH / 256) * 32 + row % 32;
    load_bytes<OFFSET_BYTES, SHARED>(strip.offsets, matrix.offsets + (u64)entry * OFFSET_BYTES);
}

// Unless it is WHOLE, it has only `word` of each plane, which takes the first one's place.
template <bool WHOLE = true>
INLINE Strip load_strip(const Matrix& matrix, u32 row, int block, u32 word = 0) {
    Strip strip = {};
    strip.first_word = word;
    u32 tile_block = row / 32 * BLOCKS + block, own = tile_block * 32 + row % 32;
    strip.mode = MODE == MIXED ? matrix.map[tile_block] & 15 : MODE;
    const u32* planes = matrix.planes + (first_plane(matrix, tile_block) * 32 + row % 32) * WORDS;
    UNROLLED(p, STORED_PLANES)
        if (p < MIN_PLANES || p < planes_of(strip.mode))
            load_bytes<WHOLE ? 4 * WORDS : 4>(strip.planes[p], planes + p * 32 * WORDS + word);
    load_tables<false>(strip, matrix, row, block);
    if constexpr (SQ) {
        constexpr int RUN = HIGH_WORDS % 4 == 0 ? 4 : HIGH_WORDS % 2 == 0 ? 2 : 1;
        const u32* highs = matrix.highs + (u64)tile_block * 32 * HIGH_WORDS + row % 32 * RUN;
        UNROLLED(i, HIGH_WORDS / RUN) load_bytes<4 * RUN>(strip.highs + i * RUN, highs + i * 32 * RUN);
        strip.ratio = matrix.ratios[own];
    }
    return strip;
}

#include "scales.cuh"
#include "code_tables.cuh"

// The places of SQ-format's high weights, whose low code is 0.
INLINE u32 marks_of(const Strip& strip, int word) {
    u32 any = 0;
    UNROLLED(p, STORED_PLANES) any |= strip.planes[p][word];
    return ~any;
}

// The codes of 32 columns, made by transposing the planes' bits. Quad j is four columns, one to a
// byte, and lies in word j % CODE_BITS.
struct Codes {
    u32 words[CODE_BITS];
    int ratio;

    __device__ __forceinline__ Codes(const Matrix& matrix, const Strip& strip, int word) : ratio(strip.ratio) {
        if constexpr (GRID_COLUMNS > 0) {
            vector_codes(words, matrix, strip, word);
            return;
        }
        if constexpr (CODE_PLANES > 0) {
            table_codes(words, strip, word);
            return;
        }
        UNROLLED(p, CODE_BITS) words[p] = p >= MAX_PLANES ? 0 : strip.planes[p % STORED_PLANES][word];
        if constexpr (MAX_PLANES > 1) {
            u32 sign = words[0], mask = words[1];
            if (strip.mode == TERNARY) words[0] = ~mask, words[1] = sign & mask;
        }
        if (SQ) words[MAX_PLANES - 1] |= marks_of(strip, word);  // they now stand for zero
#pragma unroll
        for (int gap = 1; gap < CODE_BITS; gap *= 2) {
            u32 low = gap == 1 ? 0x55555555u : gap == 2 ? 0x33333333u : 0x0f0f0f0fu;
            UNROLLED(i, CODE_BITS)
                if (!(i & gap)) {
                    u32 a = words[i], b = words[i | gap];
                    words[i] = select_bits(low, a, b << gap);
                    words[i | gap] = select_bits(low, a >> gap, b);
                }
        }
    }

    // Times 2 to the power of j - j % CODE_BITS, which spares a shift.
    __device__ __forceinline__ u32 quad_in_place(int j) const {
        return words[j % CODE_BITS] & CODE_MASK << (j - j % CODE_BITS);
    }

    __device__ __forceinline__ u32 quad(int j) const {
        u32 codes = words[j % CODE_BITS] >> (j - j % CODE_BITS) & CODE_MASK;
        return SQ ? codes * ratio + (128 - (ratio << (MAX_PLANES - 1))) * BYTE_ONES : codes;
    }
};

// Calls `use(column, value)` for each high weight. A span always has the same number, so they come
// from fixed registers, and only their columns are found at run time.
template <typename Use>
INLINE void for_each_high(const Strip& strip, Use use) {
    if constexpr (SQ) {
        UNROLLED(span, WIDTH / SPAN) {
            u32 marks = marks_of(strip, span * SPAN / 32);
            int first = span * SPAN;
            UNROLLED(i, SPAN_HIGHS) {
                if (SPAN > 32 && !marks) marks = marks_of(strip, span * 2 % WORDS + 1), first += 32;
                int bit = __ffs(marks) - 1, at = (span * SPAN_HIGHS + i) * HIGH_BITS;
                marks &= marks - 1;
                u32 field = __funnelshift_r(strip.highs[at / 32], strip.highs[at / 32 + 1], at % 32);
                use(first + bit % 8 * 4 + bit / 8, (int)(field << (32 - HIGH_BITS)) >> (32 - HIGH_BITS));
            }
        }
    }
}
