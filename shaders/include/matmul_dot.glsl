// The packed-dot tier: four unsigned weight codes times four int8 activations in one instruction.

// Some GPUs have it only for two signed operands, and would take a dozen instructions for ours.
layout(constant_id = 56) const bool SIGNED_DOT = false;

// A group's sums so far, by how far its codes were shifted. A group may be longer than a strip.
int dots[TOKENS][SIDES][8];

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
