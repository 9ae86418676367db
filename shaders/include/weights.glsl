// Reads a matrix in the layout of vkq/weights/layout.py. `Format` there explains the constants.
const uint BINARY = 0, TERNARY = 1, QUATERNARY = 2, MIXED = 11, FLOAT16 = 12, BFLOAT16 = 13;
const uint NO_SCALES = 0, HALF_SCALES = 1, FULL_SCALES = 2, TWO_LEVEL = 3, E8M0 = 4, UE4M3 = 5;
const uint SPARE_SUB_SCALE = 1, SPARE_INDEX = 2, INDEX_IN_SUB_SCALE = 3;

layout(constant_id = 20) const uint MODE = 0;  // one of the above, or 2 + n for bipolar n
layout(constant_id = 21) const uint MIN_PLANES = 1;
layout(constant_id = 22) const uint MAX_PLANES = 1;
layout(constant_id = 23) const uint SCALES = 0;
layout(constant_id = 24) const bool ROW_SCALE = false;
layout(constant_id = 25) const bool OFFSETS = false;
layout(constant_id = 26) const float CENTER = 0.0;
layout(constant_id = 27) const bool ZERO_POINTS = false;  // offsets count in steps of -scale
layout(constant_id = 29) const bool ALL_BIPOLAR = false;
layout(constant_id = 61) const uint SCALE_HALVES = 0;
layout(constant_id = 62) const uint CODE_PLANES = 0;
layout(constant_id = 63) const uint SPARE_BITS = 0;

const bool DENSE = MODE >= FLOAT16;  // then a block is 64 columns, stored as 8 "planes" of halves
const uint STORED_PLANES = CODE_PLANES > 0 ? CODE_PLANES : MAX_PLANES;

// Three views of one buffer, so that each load is as wide as it can be.
layout(binding = 0) STREAMED buffer Weights { uint data[]; } weights;
layout(binding = 0) STREAMED buffer Weights2 { uvec2 data[]; } weights2;
layout(binding = 0) STREAMED buffer Weights4 { uvec4 data[]; } weights4;

layout(push_constant) uniform Push {
    uint rows;        // of this shard of the matrix
    uint first_row;   // of this piece, in the whole
    uint scales_at;   // these four count words from the start of `weights`
    uint offsets_at;
    uint map_at;
    uint bias_at;
    uint out_stride;  // floats from one token to the next
    float eps;
    uint values_at;   // words from the keys to the values, in the KV cache
    uint zero;        // see `unknown`
} push;

// A constant that the compiler cannot see. It would split a selection by a known mask into two
// instructions with one constant each.
uint unknown(uint constant) { return ON_CPU ? constant : constant + push.zero; }
#define SELECT_BITS(mask, a, b) ((b) ^ (((a) ^ (b)) & (mask)))

uint planes_of(uint mode) {
    return MODE != MIXED ? MAX_PLANES : mode == BINARY ? 1 : mode <= QUATERNARY ? 2 : mode - 2;
}

// A weight's integer value is step * code - zero.
int step_of(uint mode) { return mode == TERNARY || mode == QUATERNARY ? 1 : 2; }
int zero_of(uint mode) {
    return mode == QUATERNARY ? 0 : mode == TERNARY ? 1 : (1 << planes_of(mode)) - 1;
}

// The block's mode in the low four bits, and above them the index of its first plane.
uint locate(uint row, uint block) {
    uint index = row / 32 * BLOCKS + block;
    return MODE == MIXED ? weights.data[push.map_at + index] : index * STORED_PLANES << 4 | MODE;
}

// One row of one block, as it was loaded. Nothing is decoded until it is used, so that a load
// issued early doesn't stall the thread. SQ-format has at most four planes and no offsets, and
// keeps its high weights and its ratio in their place.
struct Strip {
    uvec4 plane[8];
    uint scales[8];
    uint offsets[8];
    uint mode;
    uint half_index;  // which half of its word holds a lone half
    uint first_word;  // of the block, if the strip holds just one word of each plane
};

const uint SCALE_WORDS = CEIL_DIV(SCALE_HALVES, 2);

const uint HIGH_WORDS = CEIL_DIV(WIDTH / SPAN * SPAN_HIGHS * HIGH_BITS, 32);
const uint HIGH_LOAD = HIGH_WORDS % 4 == 0 ? 4 : 2 - HIGH_WORDS % 2;  // words at a time

// The high weights follow the planes, and the ratios, a byte each, follow them.
void load_highs(inout Strip strip, uint row, uint block) {
    uint count = CEIL_DIV(push.rows, 32) * BLOCKS, index = row / 32 * BLOCKS + block;
    uint highs_at = count * MAX_PLANES * WIDTH, ratios_at = highs_at + count * HIGH_WORDS * 32;
    UNROLLED(i, HIGH_WORDS / HIGH_LOAD) {
        uint at = (highs_at + index * HIGH_WORDS * 32) / HIGH_LOAD + i * 32 + row % 32;
        uvec4 words = HIGH_LOAD == 4 ? weights4.data[at]
                    : HIGH_LOAD == 2 ? weights2.data[at].xyxy : uvec4(weights.data[at]);
        UNROLLED(c, HIGH_LOAD) strip.plane[4 + i * HIGH_LOAD / 4][(i * HIGH_LOAD + c) % 4] = words[c];
    }
    strip.offsets[0] = weights.data[ratios_at + index * 8 + row % 32 / 4];
    strip.offsets[1] = row % 4;
}

uvec2 load_two(uint word, uint i) {
    if (i >= SCALE_WORDS) return uvec2(0);
    if (SCALE_WORDS % 2 == 0) return weights2.data[(word + i) / 2];
    return uvec2(weights.data[word + i], i + 1 < SCALE_WORDS ? weights.data[word + i + 1] : 0);
}

uint[8] load_table(uint at, uint row, uint block) {
    uint word = at + (ROW_SCALE ? row : (row / 32 * BLOCKS + block) * 32 + row % 32) * SCALE_HALVES / 2;
    uvec2 a = load_two(word, 0), b = load_two(word, 2), c = load_two(word, 4), d = load_two(word, 6);
    return uint[8](a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y);
}

// With `whole`, all words of each plane. Otherwise only `word`, which takes the first one's place.
Strip load_words(uint row, uint block, uint location, bool whole, uint word) {
    Strip strip;
    strip.mode = MODE == MIXED ? location & 15 : MODE;
    uint first = (MODE == MIXED ? location >> 4 : (row / 32 * BLOCKS + block) * STORED_PLANES) * 32;
    UP_TO_8(p, 8, {
        strip.plane[p] = uvec4(0);
        if (p < STORED_PLANES && (p < MIN_PLANES || p < planes_of(strip.mode))) {
            uint at = first + (DENSE ? p % 4 + (whole ? p / 4 : word) * 4 : p) * 32 + row % 32;
            strip.plane[p] = !whole && !DENSE ? uvec4(weights.data[at * WORDS + word], 0, 0, 0)
                           : DENSE || WIDTH == 128 ? weights4.data[at] : uvec4(weights2.data[at], 0, 0);
        }
    })
    strip.half_index = row % 2;
    strip.first_word = word;
    strip.scales = load_table(push.scales_at, row, block);
    strip.offsets = uint[8](0, 0, 0, 0, 0, 0, 0, 0);
    if (SCALES == TWO_LEVEL) {  // the super-block's halves
        uint index = (row / 32 * (COLUMNS / 256) + block * WIDTH / 256) * 32 + row % 32;
        strip.offsets[0] = weights.data[push.offsets_at + (OFFSETS ? index : index / 2)];
    } else if (OFFSETS) {
        strip.offsets = load_table(push.offsets_at, row, block);
    }
    if (SQ) load_highs(strip, row, block);
    return strip;
}

Strip load_strip(uint row, uint block) { return load_words(row, block, locate(row, block), true, 0); }
Strip load_word(uint row, uint block, uint word) { return load_words(row, block, locate(row, block), false, word); }

#include "scales.glsl"
#include "code_tables.glsl"

vec2 decode_floats(uint word) {
    return MODE == FLOAT16 ? unpackHalf2x16(word)
                           : uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u));
}

// Swaps the upper `span` bits of each field of t[i] with the lower ones of t[i + span].
#define SWAP_BITS(i, span, low) { \
    const uint a = t[i], b = t[i + span]; \
    t[i] = SELECT_BITS(low, a, b << span); \
    t[i + span] = SELECT_BITS(low, a >> span, b); \
}

// Swaps bit i of each field of word j with bit j of that field of word i.
uint[8] transpose_bits(uint t[8], uint field) {
    uvec3 low = uvec3(unknown(0x55555555u), unknown(0x33333333u), unknown(0x0f0f0f0fu));
    if (field >= 2) SWAP_BITS(0, 1, low.x)
    if (field >= 4) { SWAP_BITS(2, 1, low.x) SWAP_BITS(0, 2, low.y) SWAP_BITS(1, 2, low.y) }
    if (field >= 8) {
        SWAP_BITS(4, 1, low.x) SWAP_BITS(6, 1, low.x) SWAP_BITS(4, 2, low.y) SWAP_BITS(5, 2, low.y)
        SWAP_BITS(0, 4, low.z) SWAP_BITS(1, 4, low.z) SWAP_BITS(2, 4, low.z) SWAP_BITS(3, 4, low.z)
    }
    return t;
}

// Recombines the planes of 32 columns into codes of `field` bits (1, 2, 4 or 8).
// Byte b of result[j % field], shifted right by j - j % field, is the code of column 4j + b.
uint[8] recombine(Strip strip, uint word, uint field) {
    uint t[8];
    REPEATED(p, 4, { t[p] = strip.plane[p][word]; t[p + 4] = strip.plane[p + 4][word]; })
    if (field > 1 && strip.mode == TERNARY) {  // sign and mask to the codes 0, 1, 2
        uint sign = t[0];
        t[0] = ~t[1];
        t[1] &= sign;
    }
    return transpose_bits(t, field);
}

const uint MAX_FIELD = MAX_PLANES <= 2 ? MAX_PLANES : MAX_PLANES <= 4 ? 4 : 8;

// As `recombine`, for any format, and in fields of MAX_FIELD bits. Mesa inlines every call before
// it drops what constants turn off, so this and `line_of` stay out of WITH_FIELD's many copies.
uint[8] codes_of(Strip strip, uint word) {
    if (GRID_COLUMNS > 0) return vector_codes(strip, word);
    if (CODE_PLANES > 0) return transpose_bits(table_planes(strip, word), MAX_FIELD);
    return recombine(strip, word, MAX_FIELD);
}

uint field_mask(uint field) { return ((1u << field) - 1) * BYTE_ONES; }

// The codes of columns 4j to 4j + 3, one in each byte.
uint code_bytes(uint recombined[8], uint j, uint field) {
    return recombined[j % field] >> (j - j % field) & field_mask(field);
}

// Runs `call` with `field` set to a compile-time constant that is wide enough for `planes`.
// A matrix of one mode keeps a single branch.
#ifndef USE_SWITCH
#define WITH_FIELD(planes, call) \
    if (MAX_FIELD == 1 || (MIN_PLANES <= 1 && (planes) <= 1)) { const uint field = 1; call; } \
    else if (MAX_FIELD == 2 || (MIN_PLANES <= 2 && (planes) <= 2)) { const uint field = 2; call; } \
    else if (MAX_FIELD == 4 || (MIN_PLANES <= 4 && (planes) <= 4)) { const uint field = 4; call; } \
    else { const uint field = 8; call; }
#else  // for `vkq bench ablation`
#define WITH_FIELD(planes, call) \
    switch (planes) { \
        case 1: if (MIN_PLANES <= 1) { const uint field = 1; call; } break; \
        case 2: if (MIN_PLANES <= 2 && MAX_FIELD >= 2) { const uint field = 2; call; } break; \
        case 3: case 4: if (MIN_PLANES <= 4 && MAX_FIELD >= 4) { const uint field = 4; call; } break; \
        default: if (MAX_FIELD == 8) { const uint field = 8; call; } break; \
    }
#endif
