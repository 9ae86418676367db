// One strip in the packed-dot tier, for codes of `field` bits. matmul_dot.glsl includes it twice.
void MULTIPLY_FIELDS(Strip strips[SIDES], uint block, uint field) {
    // Where few shifts remain for each group, codes are masked in place and their sums are shifted
    // afterwards. That takes a sum for each shift, so it suits one token.
    bool in_place = TOKENS == 1 && GROUP * field >= 64;
    bool lowered = SIGNED_DOT && field == 8;  // whole bytes then go in as code - 128
    uint codes[SIDES][8];
    UP_TO_8(run, 2 * PART_WORDS, IN_ORDER(run) {
        uint in_block = 2 * FIRST_WORD + run;
        uint in_group = (GROUP > 32 ? in_block : run) * 16 % GROUP;
        UP_TO_2(side, SIDES, if (run % 2 == 0) codes[side] = CODES(strips[side], run / 2))
        UP_TO_1(token, TOKENS, {
            uvec4 a = activation(token, block, in_block);
            UP_TO_2(side, SIDES, {
                if (in_group == 0) UNROLLED(shift, SHIFTS) dots[token][side][shift] = 0;
                UNROLLED(i, 4) {
                    uint j = run % 2 * 4 + i;
                    uint place = j - j % field;
                    uint shift = in_place ? place % SHIFTS : 0;
                    uint bytes = codes[side][j % field] >> place - shift & field_mask(field) << shift;
                    dots[token][side][shift] += SIGNED_DOT ? dotPacked4x8EXT(int(a[i]), int(bytes ^ uint(lowered) * 0x80808080u))
                                                           : dotPacked4x8EXT(int(a[i]), bytes);
                }
            })
            if (in_group + 16 == GROUP) {
                uvec2 about = act_scale(token, block, in_block * 16 / GROUP);
                UP_TO_2(side, SIDES, {
                    int total = 128 * int(lowered) * sum_of(about);
                    UNROLLED(shift, SHIFTS) total += dots[token][side][shift] >> shift;
                    uint mode = strips[side].mode;
                    int product = step_of(mode) * total - zero_of(mode) * sum_of(about);
                    add_group(token, side, product, about, LINE_OF(strips[side], run * 16 / GROUP));
                })
            }
        })
    })
}

#undef MULTIPLY_FIELDS
#undef CODES
#undef LINE_OF
