// The portable tier: XNOR and popcount of weight planes with activation planes.
// Read as ±1, two planes of n bits have the product n - 2 * popcount(w ^ a).

// The bits of a word that stand for real columns. Padding has no zero in a bipolar mode.
uint real_columns(uint block, uint word) {
    if (COLUMNS % WIDTH == 0) return ~0u;
    uint count = uint(clamp(int(COLUMNS) - int(block * WIDTH + word * 32), 0, 32)), mask = 0;
    UNROLLED(b, 4) mask |= ((1u << (count + 3 - b) / 4) - 1) << 8 * b;
    return mask;
}

// A group is whole words, or half of one.
const uint GROUP_WORDS = CEIL_DIV(GROUP, 32);
uint word_of(uint group, uint i) { return group * GROUP / 32 + i; }
uint group_bits(uint group) { return GROUP > 16 ? ~0u : 0x0f0f0f0fu << 4 * (group % 2); }

// Σ 2^p * popcount((plane p ^ a) & live) over one group.
int differences(Strip strip, uint planes, uvec4 a, uvec4 live, uint group) {
    int total = 0;
    UNROLLED(p, MAX_PLANES) if (p < planes) {
        int count = 0;
        UNROLLED(i, GROUP_WORDS) {
            uint word = word_of(group, i);
            count += bitCount((strip.plane[p][word] ^ a[word]) & live[word] & group_bits(group));
        }
        total += count << p;
    }
    return total;
}

void multiply(Strip stored[SIDES], uint block) {
    Strip strips[SIDES];
    UNROLLED(side, SIDES) strips[side] = stored[side];
    if (CODE_PLANES > 0) UNROLLED(side, SIDES) UNROLLED(word, WORDS) {
        uint planes[8] = transpose_bits(codes_of(stored[side], word), MAX_FIELD);
        UNROLLED(p, 8) strips[side].plane[p][word] = planes[p];
    }
    int act_top = (1 << act_planes(block)) - 1;
    uvec4 live[SIDES];
    uint planes[SIDES];
    int most[SIDES][8], weight_sum[SIDES][8];
    UNROLLED(side, SIDES) {
        // Ternary is one ±1 plane, counted where its mask is set.
        bool ternary = strips[side].mode == TERNARY;
        planes[side] = ternary ? 1 : planes_of(strips[side].mode);
        live[side] = ternary ? strips[side].plane[1] : uvec4(~0u);
        UNROLLED(word, WORDS) live[side][word] &= real_columns(block, word);
        UNROLLED(g, GROUPS) {
            int count = 0;
            UNROLLED(i, GROUP_WORDS) count += bitCount(live[side][word_of(g, i)] & group_bits(g));
            most[side][g] = count * ((1 << planes[side]) - 1);
            weight_sum[side][g] =
                2 * differences(strips[side], planes[side], uvec4(0), live[side], g) - most[side][g];
        }
    }
    UNROLLED(token, TOKENS) {
        int differing[SIDES][8];
        UNROLLED(side, SIDES) UNROLLED(g, GROUPS) differing[side][g] = 0;
        for (uint j = 0; j < act_planes(block); ++j) {
            uvec4 a = activation(token, block, j);
            UNROLLED(side, SIDES) UNROLLED(g, GROUPS)
                differing[side][g] += differences(strips[side], planes[side], a, live[side], g) << j;
        }
        UNROLLED(g, GROUPS) {
            uvec2 about = act_scale(token, block, g);
            UNROLLED(side, SIDES) {
                // Both sides were read as bipolar. Undo that for whichever is not.
                int product = most[side][g] * act_top - 2 * differing[side][g];
                if (act_step(block) == 1)
                    product = (product + (act_top - 2 * act_zero(block)) * weight_sum[side][g]) >> 1;
                if (strips[side].mode == QUATERNARY) product = (product + 3 * sum_of(about)) >> 1;
                add_group(token, side, product, about, line_of(stored[side], g));
            }
        }
    }
}
