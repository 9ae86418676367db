// Decodes a strip's scales and offsets. A `group` counts from the strip's first word.
layout(constant_id = 64) const uint SCALE_SHIFT = 0;
layout(constant_id = 65) const uint SUB_BITS = 0;
layout(constant_id = 66) const int SUB_STEP = 1;
layout(constant_id = 67) const int SUB_ZERO = 0;
layout(constant_id = 59) const bool FLUSHES_HALVES = false;

// Scales are often subnormal halves, which some drivers would read as zero.
vec2 unpack_scales(uint word) {
    if (!FLUSHES_HALVES) return unpackHalf2x16(word);
    uint normal = (word & 0x7c007c00u) + 0x7c007c00u & 0x80008000u;  // in each half's top bit
    uint least = (normal ^ 0x80008000u) >> 5;  // the least exponent, for each half that has none
    return unpackHalf2x16(word | least) - unpackHalf2x16(word & 0x80008000u | least);
}

// By comparison, since an index that is not constant would move the words out of registers.
uint word_at(const uint words[8], uint index) {
    uint word = SCALE_WORDS > 1 && index == 1 ? words[1] : words[0];
    word = SCALE_WORDS > 2 && index == 2 ? words[2] : word;
    return SCALE_WORDS > 3 && index == 3 ? words[3] : word;
}

// A field of up to 8 bits in a table of up to four words.
uint field_at(const uint words[8], uint at, uint bits) {
    uint field = word_at(words, at / 32) >> at % 32;
    if ((bits & bits - 1) != 0 && at % 32 + bits > 32) field |= word_at(words, at / 32 + 1) << 32 - at % 32;
    return field & (1u << bits) - 1;
}

// Where a strip's scales begin in their first word.
#define FIRST_BIT(strip) (SCALE_HALVES == 1 ? 16 * strip.half_index : 0)
#define GROUP_IN_BLOCK(strip, group) (ROW_SCALE ? 0 : strip.first_word * 32 / GROUP + (group))
// The bits in place of every eighth sign of 32 columns. That of vector v is bit 2v.
#define SPARE_SIGNS(strip, word) (strip.plane[STORED_PLANES - 1][word] >> 25 & 0x55u)

float stored_float(uint words[8], uint first_bit, uint index) {
    if (SCALES == FULL_SCALES) return uintBitsToFloat(words[index]);
    if (SCALE_HALVES == 1) return unpack_scales(words[0] >> first_bit).x;
    vec2 both = unpack_scales(word_at(words, index / 2));
    return index % 2 == 0 ? both.x : both.y;
}

// As `line_of`, for the formats that have at most a float scale and a float offset for each group.
vec2 plain_line_of(Strip strip, uint group) {
    uint index = GROUP_IN_BLOCK(strip, group);
    float scale = SCALES == NO_SCALES ? 1.0 : stored_float(strip.scales, FIRST_BIT(strip), index);
    float offset = OFFSETS ? stored_float(strip.offsets, FIRST_BIT(strip), index) : 0.0;
    scale *= 1.0 / float(1u << SCALE_SHIFT);
    return vec2(scale, ZERO_POINTS ? -scale * offset : offset);
}

float byte_float(uint stored) {
    if (SCALES == E8M0) return uintBitsToFloat(stored << 23);
    // UE4M3. As in llama.cpp, the code of NaN is read as zero.
    uint size = stored & 127;
    return stored == 127 ? 0.0 : size < 8 ? float(size) / 512.0 : uintBitsToFloat((size << 20) + (120u << 23));
}

// weight = x * (value - CENTER) + y
vec2 line_of(Strip strip, uint group) {
    if (SCALES <= FULL_SCALES) return plain_line_of(strip, group);
    const uint bits = SCALES == TWO_LEVEL ? SUB_BITS : 8;
    uint at = FIRST_BIT(strip) + bits * GROUP_IN_BLOCK(strip, group), stored = field_at(strip.scales, at, bits);
    float unshift = 1.0 / float(1u << SCALE_SHIFT);
    if (SCALES != TWO_LEVEL) return vec2(byte_float(stored) * unshift, 0.0);
    if (SPARE_BITS == SPARE_SUB_SCALE) {
        uint spare = SPARE_SIGNS(strip, group % 4), pairs = (spare | spare >> 1) & 0x33u;
        stored = (pairs | pairs >> 2) & 15;
    }
    if (SPARE_BITS == INDEX_IN_SUB_SCALE) stored &= 7;
    vec2 upper = unpack_scales(OFFSETS ? strip.offsets[0] : strip.offsets[0] >> 16 * strip.half_index);
    float scale = upper.x * unshift * float(SUB_STEP * int(stored) - SUB_ZERO);
    return vec2(scale, OFFSETS ? -upper.y * float(field_at(strip.scales, at + bits * GROUPS, bits)) : 0.0);
}

// weight = x * value + y
vec2 affine_of(Strip strip, uint group) {
    vec2 line = line_of(strip, group);
    return vec2(line.x, CENTER == 0.0 ? line.y : line.y - CENTER * line.x);
}
