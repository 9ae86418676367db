// multiply(): one block of SIDES rows times TOKENS tokens, in one of three ways.
// The including kernel defines activation(), activation_word() and act_scale(), by token, block and index.
#include "sq.glsl"

// A strip holds one word of each plane in place of a whole block, which leaves registers for many
// tokens. multiply() then gets a block's words in their order. Not for popcount, nor for SQ-format.
layout(constant_id = 55) const bool BY_WORD = false;
const uint PARTS = BY_WORD ? WORDS : 1, PART_WORDS = WORDS / PARTS;  // of a block

Strip load_part(uint row, uint block, uint part) { return load_words(row, block, locate(row, block), !BY_WORD, part); }
#define FIRST_WORD (BY_WORD ? strips[0].first_word : 0)

#if defined(POPCOUNT)
#define VECTORS POPCOUNT_VECTORS  // uvec4s of activations for one token and block
#elif defined(FLOATS)
#define VECTORS (WIDTH / 4)
#else
#define VECTORS (WIDTH / 16)
#endif

uvec4 activation(uint token, uint block, uint index);
uint activation_word(uint token, uint block, uint index);
uvec2 act_scale(uint token, uint block, uint group);

int sums[TOKENS][SIDES];
int high_sums[TOKENS][SIDES], ratios[SIDES];  // of one block, in SQ-format

#include "matmul_sq.glsl"

// Floats enter here, once a group.
void add_group(uint token, uint side, int product, uvec2 act_scale, vec2 line) {
    // A low weight x was read as the bipolar value 2x + 1.
    if (SQ) product = ratios[side] * (product - sum_of(act_scale) >> 1) + high_sums[token][side];
    if (EXACT) {
        sums[token][side] += product;
        return;
    }
    // A center that is an integer comes off before the conversion, where it mostly folds away.
    bool integral = CENTER == floor(CENTER);
    float y = line.x * float(integral ? product - int(CENTER) * sum_of(act_scale) : product);
    if (OFFSETS || !integral) y += (integral ? line.y : line.y - CENTER * line.x) * float(sum_of(act_scale));
    sums[token][side] = floatBitsToInt(intBitsToFloat(sums[token][side]) + y * scale_of(act_scale));
}

#if defined(POPCOUNT)
#include "matmul_popcount.glsl"
#elif defined(FLOATS)
#include "matmul_float.glsl"
#else
#include "matmul_dot.glsl"
#endif
