// Float activations: 16-bit weights, or low-bit weights decoded in registers.

// The weights of columns 4j to 4j + 3 of a word.
vec4 decode_quad(Strip strip, uint codes[8], uint word, uint j) {
    if (DENSE) {
        uvec4 halves = strip.plane[(word * 4 + j / 2) % 8];
        return vec4(decode_floats(halves[j % 2 * 2]), decode_floats(halves[j % 2 * 2 + 1]));
    }
    ivec4 quad = ivec4(uvec4(code_bytes(codes, j, MAX_FIELD)) >> uvec4(0, 8, 16, 24) & 255);
    vec2 affine = affine_of(strip, (word * 32 + j * 4) / GROUP);
    if (SQ) return affine.x * float(ratio_of(strip)) * vec4(quad - (1 << MAX_PLANES - 1));
    return affine.x * vec4(step_of(strip.mode) * quad - zero_of(strip.mode)) + affine.y;
}

void multiply(Strip strips[SIDES], uint block) {
    UNROLLED(word, PART_WORDS) {
        uint codes[SIDES][8];
        UNROLLED(side, SIDES) codes[side] = codes_of(strips[side], word);
        UNROLLED(j, 8) {
            vec4 w[SIDES];
            UNROLLED(side, SIDES) w[side] = decode_quad(strips[side], codes[side], word, j);
            UNROLLED(token, TOKENS) {
                vec4 a = uintBitsToFloat(activation(token, block, (FIRST_WORD + word) * 8 + j));
                UNROLLED(side, SIDES)
                    sums[token][side] = floatBitsToInt(intBitsToFloat(sums[token][side]) + dot(a, w[side]));
            }
        }
    }
}
