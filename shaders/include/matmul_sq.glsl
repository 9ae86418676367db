// SQ-format's high weights: each gathers its activation. The low ones then go through multiply().

void multiply_high(High high, uint side, uint block) {
    UNROLLED(token, TOKENS) {
#if defined(FLOATS)
        float a = uintBitsToFloat(activation_word(token, block, 4 * high.quad + high.shift / 8));
        high_sums[token][side] = floatBitsToInt(intBitsToFloat(high_sums[token][side]) + float(high.value) * a);
#elif defined(POPCOUNT)
        int bytes = int(activation_word(token, block, 4 * PLANE_VECTORS + high.quad));
        high_sums[token][side] += high.value * bitfieldExtract(bytes, int(high.shift), 8);
#else
        int bytes = int(activation_word(token, block, high.quad));
        high_sums[token][side] += dotPacked4x8EXT(bytes, int(placed(high)));
#endif
    }
}

void multiply_highs(inout Strip strips[SIDES], uint block) {
    UNROLLED(side, SIDES) {
        uvec4 marks = take_marks(strips[side]);
        ratios[side] = ratio_of(strips[side]);
        UNROLLED(token, TOKENS) high_sums[token][side] = 0;
        UNROLLED(span, WIDTH / SPAN) WITH_HIGHS(strips[side], marks, span, multiply_high(high, side, block))
#ifdef FLOATS  // the other tiers add these in add_group()
        UNROLLED(token, TOKENS) {
            float y = affine_of(strips[side], 0).x * intBitsToFloat(high_sums[token][side]);
            sums[token][side] = floatBitsToInt(intBitsToFloat(sums[token][side]) + y);
        }
#endif
    }
}
