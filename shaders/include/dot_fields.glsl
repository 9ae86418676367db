// One block in the packed-dot tier, for codes of `field` bits. matmul_dot.glsl includes it twice.
void MULTIPLY_FIELDS(Strip strips[SIDES], uint block, uint field) {
    // Where few shifts remain for each group, codes are masked in place and their sums are shifted
    // afterwards. That takes a sum for each shift, so it suits one token.
    bool in_place = TOKENS == 1 && GROUP * field >= 64;
    int dots[TOKENS][SIDES][8];
    uint codes[SIDES][8];
    UNROLLED(run, WIDTH / 16) {
        UNROLLED(side, SIDES) if (run % 2 == 0) codes[side] = CODES(strips[side], run / 2);
        UNROLLED(token, TOKENS) {
            uvec4 a = activation(token, block, run);
            UNROLLED(side, SIDES) {
                if (run * 16 % GROUP == 0) UNROLLED(shift, 8) dots[token][side][shift] = 0;
                UNROLLED(i, 4) {
                    uint j = run % 2 * 4 + i, shift = in_place ? j - j % field : 0;
                    uint bytes = in_place ? codes[side][j % field] & field_mask(field) << shift
                                          : code_bytes(codes[side], j, field);
                    dots[token][side][shift] += dotPacked4x8EXT(int(a[i]), bytes);
                }
            }
            if ((run + 1) * 16 % GROUP == 0) {
                uint group = run * 16 / GROUP;
                uvec2 about = act_scale(token, block, group);
                UNROLLED(side, SIDES) {
                    int total = 0;
                    UNROLLED(shift, 8) total += dots[token][side][shift] >> shift;
                    uint mode = strips[side].mode;
                    int product = step_of(mode) * total - zero_of(mode) * sum_of(about);
                    add_group(token, side, product, about, LINE_OF(strips[side], group));
                }
            }
        }
    }
}

#undef MULTIPLY_FIELDS
#undef CODES
#undef LINE_OF
