// Reads a matrix in the layout of vkq/weights/layout.py.
const uint BINARY = 0, TERNARY = 1, QUATERNARY = 2, MIXED = 11, FLOAT16 = 12, BFLOAT16 = 13;
const uint NO_SCALES = 0, HALF_SCALES = 1, FULL_SCALES = 2;

layout(constant_id = 20) const uint MODE = 0;  // one of the above, or 2 + n for bipolar n
layout(constant_id = 21) const uint MIN_PLANES = 1;
layout(constant_id = 22) const uint MAX_PLANES = 1;
layout(constant_id = 23) const uint SCALES = 0;
layout(constant_id = 24) const bool ROW_SCALE = false;
layout(constant_id = 25) const bool OFFSETS = false;
layout(constant_id = 26) const float CENTER = 0.0;
layout(constant_id = 27) const bool ZERO_POINTS = false;  // offsets count in steps of -scale
layout(constant_id = 28) const bool USE_SWITCH = false;  // for the ablation: see WITH_FIELD
layout(constant_id = 29) const bool ALL_BIPOLAR = false;

const bool DENSE = MODE >= FLOAT16;  // then a block is 64 columns, stored as 8 "planes" of halves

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
} push;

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
    return MODE == MIXED ? weights.data[push.map_at + index] : index * MAX_PLANES << 4 | MODE;
}

uint scale_index(uint row, uint block) {
    return ROW_SCALE ? row : ((row / 32 * BLOCKS + block) * 32 + row % 32) * GROUPS;
}

// One row of one block, as it was loaded. Nothing is decoded until it is used, so that a load
// issued early doesn't stall the thread. SQ-format has at most four planes and no offsets, and
// keeps its high weights and its ratio in their place.
struct Strip {
    uvec4 plane[8];
    uint scales[8];
    uint offsets[8];
    uint mode;
    uint half_index;  // which half of its word holds a lone f16 scale
};

const uint SCALE_COUNT = ROW_SCALE ? 1 : GROUPS;
const uint SCALE_WORDS = SCALES == FULL_SCALES ? SCALE_COUNT : SCALES * CEIL_DIV(SCALE_COUNT, 2);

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

Strip load_strip(uint row, uint block, uint location) {
    Strip strip;
    strip.mode = MODE == MIXED ? location & 15 : MODE;
    uint first = (MODE == MIXED ? location >> 4 : (row / 32 * BLOCKS + block) * MAX_PLANES) * 32;
    UNROLLED(p, 8) {
        strip.plane[p] = uvec4(0);
        if (p < MIN_PLANES || (p < MAX_PLANES && p < planes_of(strip.mode))) {
            uint at = first + p * 32 + row % 32;
            strip.plane[p] = DENSE || WIDTH == 128 ? weights4.data[at]
                                                   : uvec4(weights2.data[at], 0, 0);
        }
    }
    uint index = scale_index(row, block);
    uint word = SCALES == HALF_SCALES ? index / 2 : index;
    strip.half_index = index % 2;
    UNROLLED(i, 8) {
        strip.scales[i] = i < SCALE_WORDS ? weights.data[push.scales_at + word + i] : 0;
        strip.offsets[i] = OFFSETS && i < SCALE_WORDS ? weights.data[push.offsets_at + word + i] : 0;
    }
    if (SQ) load_highs(strip, row, block);
    return strip;
}

Strip load_strip(uint row, uint block) { return load_strip(row, block, locate(row, block)); }

float decode_scale(uint words[8], uint half_index, uint group) {
    if (ROW_SCALE) group = 0;
    if (SCALES == FULL_SCALES) return uintBitsToFloat(words[group]);
    if (SCALE_COUNT == 1) return unpackHalf2x16(words[0] >> 16 * half_index).x;
    return unpackHalf2x16(words[group / 2])[group % 2];
}

// weight = x * value + y
vec2 affine_of(Strip strip, uint group) {
    float scale = SCALES == NO_SCALES ? 1.0 : decode_scale(strip.scales, strip.half_index, group);
    float offset = OFFSETS ? decode_scale(strip.offsets, strip.half_index, group) : 0.0;
    if (ZERO_POINTS) offset *= -scale;
    return vec2(scale, CENTER == 0.0 ? offset : offset - CENTER * scale);
}

#define HAS_OFFSET (OFFSETS || CENTER != 0.0)

vec2 decode_floats(uint word) {
    return MODE == FLOAT16 ? unpackHalf2x16(word)
                           : uintBitsToFloat(uvec2(word << 16, word & 0xffff0000u));
}

// Recombines the planes of 32 columns into codes of `field` bits (1, 2, 4 or 8), by transposing
// bits. Byte b of result[j % field], shifted right by j - j % field, is the code of column 4j + b.
uint[8] recombine(Strip strip, uint word, uint field) {
    uint t[8];
    UNROLLED(p, 8) t[p] = strip.plane[p][word];
    if (field > 1 && strip.mode == TERNARY) {  // sign and mask to the codes 0, 1, 2
        uint sign = t[0];
        t[0] = ~t[1];
        t[1] &= sign;
    }
    UNROLLED(level, 3) {
        uint span = 1u << level;
        uint low = level == 0 ? 0x55555555u : level == 1 ? 0x33333333u : 0x0f0f0f0fu;
        UNROLLED(i, 8) if (span < field && i < field && (i & span) == 0) {
            uint a = t[i], b = t[i | span];
            t[i] = (a & low) | (b << span & ~low);
            t[i | span] = (a >> span & low) | (b & ~low);
        }
    }
    return t;
}

uint field_mask(uint field) { return ((1u << field) - 1) * BYTE_ONES; }

// The codes of columns 4j to 4j + 3, one in each byte.
uint code_bytes(uint recombined[8], uint j, uint field) {
    return recombined[j % field] >> (j - j % field) & field_mask(field);
}

const uint MAX_FIELD = MAX_PLANES <= 2 ? MAX_PLANES : MAX_PLANES <= 4 ? 4 : 8;

// Runs `call` with `field` set to a compile-time constant that is wide enough for `planes`.
// A matrix of one mode keeps a single branch.
#define WITH_FIELD(planes, call) \
    if (USE_SWITCH && MODE == MIXED) switch (planes) { \
        case 1: if (MIN_PLANES <= 1) { const uint field = 1; call; } break; \
        case 2: if (MIN_PLANES <= 2 && MAX_FIELD >= 2) { const uint field = 2; call; } break; \
        case 3: case 4: if (MIN_PLANES <= 4 && MAX_FIELD >= 4) { const uint field = 4; call; } break; \
        default: if (MAX_FIELD == 8) { const uint field = 8; call; } break; \
    } \
    else if (MAX_FIELD == 1 || (MIN_PLANES <= 1 && (planes) <= 1)) { const uint field = 1; call; } \
    else if (MAX_FIELD == 2 || (MIN_PLANES <= 2 && (planes) <= 2)) { const uint field = 2; call; } \
    else if (MAX_FIELD == 4 || (MIN_PLANES <= 4 && (planes) <= 4)) { const uint field = 4; call; } \
    else { const uint field = 8; call; }
