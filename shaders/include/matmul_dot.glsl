// The packed-dot tier: four unsigned weight codes times four int8 activations in one instruction.

// Some GPUs have it only for two signed operands, and would take a dozen instructions for ours.
layout(constant_id = 56) const bool SIGNED_DOT = false;

// A group's sums so far, by how far its codes were shifted. A group may be longer than a strip.
// Four shifts keep a signed operand clear of its byte's top bit. Fewer also save registers.
#ifdef WRITTEN_OUT
const uint SHIFTS = MAX_FIELD == 1 ? 2 : 4;
// Always true. The branch keeps the second half's loads from crowding the first's registers.
#define IN_ORDER(run) if (run < 4 || push.zero == 0)
#else
#define IN_ORDER(run)
const uint SHIFTS = TOKENS > 1 ? 1 : SIGNED_DOT ? 4 : 8;
#endif
int dots[TOKENS][SIDES][SHIFTS];

#define MULTIPLY_FIELDS multiply_uniform
#define CODES codes_of
#define LINE_OF line_of
#include "dot_fields.glsl"

#ifdef WRITTEN_OUT
void multiply(Strip strips[SIDES], uint block) { multiply_uniform(strips, block, MAX_FIELD); }
#else

// Mixed modes come with no tables, so their copies can be small: see `codes_of`.
#define MULTIPLY_FIELDS multiply_mixed
#define CODES(strip, word) recombine(strip, word, field)
#define LINE_OF plain_line_of
#include "dot_fields.glsl"

void multiply(Strip strips[SIDES], uint block) {
    uint planes = 0;
    UNROLLED(side, SIDES) planes = max(planes, planes_of(strips[side].mode));
    // Many tokens share the unpacking, so there the widest field costs little, and saves the
    // registers that a compiler spends on what the branches have in common.
    if (MODE != MIXED || (BY_WORD && TOKENS > 1)) multiply_uniform(strips, block, MAX_FIELD);
    else { WITH_FIELD(planes, multiply_mixed(strips, block, field)) }
}
#endif
