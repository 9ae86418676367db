// The packed-dot tier: four unsigned weight codes times four int8 activations in one instruction.

#define MULTIPLY_FIELDS multiply_uniform
#define CODES codes_of
#define LINE_OF line_of
#include "dot_fields.glsl"

// Mixed modes come with no tables, so their copies can be small: see `codes_of`.
#define MULTIPLY_FIELDS multiply_mixed
#define CODES(strip, word) recombine(strip, word, field)
#define LINE_OF plain_line_of
#include "dot_fields.glsl"

void multiply(Strip strips[SIDES], uint block) {
    uint planes = 0;
    UNROLLED(side, SIDES) planes = max(planes, planes_of(strips[side].mode));
    if (MODE != MIXED) multiply_uniform(strips, block, MAX_FIELD);
    else { WITH_FIELD(planes, multiply_mixed(strips, block, field)) }
}
