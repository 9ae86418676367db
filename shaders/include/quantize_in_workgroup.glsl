// The decode kernel's input, transformed and quantized into shared memory. FLOATS are not rounded.
#include "transform.glsl"

const uint SUBGROUP_COUNT = THREADS / SUBGROUP;
const uint BLOCKS_AT_ONCE = THREADS / LANES;
const uint PASSES = CEIL_DIV(BLOCKS, BLOCKS_AT_ONCE);

shared uvec4 input_bytes[TOKENS * BLOCKS * VECTORS];
shared uvec2 input_act_scales[TOKENS * BLOCKS * GROUPS];
shared float input_squares[TOKENS * SUBGROUP_COUNT], input_largest[TOKENS * SUBGROUP_COUNT];

uvec4 activation(uint token, uint block, uint index) {
    return input_bytes[(token * BLOCKS + block) * VECTORS + index];
}
uint activation_word(uint token, uint block, uint index) {
    return input_bytes[(token * BLOCKS + block) * VECTORS + index / 4][index % 4];
}
uvec2 act_scale(uint token, uint block, uint group) {
    return input_act_scales[(token * BLOCKS + block) * GROUPS + group];
}
#ifdef POPCOUNT
// Eight lanes hold a word's columns. They transpose their bits, so that each ends with one plane.
void store_bytes(uint token, uint block, uint quad, ivec4 values, bool live) {
    uint first = (token * BLOCKS + block) * VECTORS;
    uint bits = pack_bytes((values + act_zero(block)) >> act_step(block) - 1);
    UNROLLED(level, 3) {
        uint span = 1u << level, low = uvec3(0x55555555u, 0x33333333u, 0x0f0f0f0fu)[level];
        uint other = subgroupShuffleXor(bits, span);
        bits = (quad & span) == 0 ? SELECT_BITS(low, bits, other << span) : SELECT_BITS(low, other >> span, bits);
    }
    if (live && quad % 8 < PLANE_VECTORS) input_bytes[first + quad % 8][quad / 8] = bits;
    if (live && SQ) input_bytes[first + PLANE_VECTORS + quad / 4][quad % 4] = pack_bytes(values);
}
#else
void store_bytes(uint token, uint block, uint quad, ivec4 values, bool live) {
    if (live) input_bytes[(token * BLOCKS + block) * VECTORS + quad / 4][quad % 4] = pack_bytes(values);
}
#endif
void store_act_scale(uint token, uint block, uint group, uvec2 act_scale) {
    input_act_scales[(token * BLOCKS + block) * GROUPS + group] = act_scale;
}

// Whole subgroups sit out a pass, so the shuffles of the others still see every lane.
bool subgroup_works(uint pass) {
    return (pass + 1) * BLOCKS_AT_ONCE <= BLOCKS
        || pass * BLOCKS_AT_ONCE + gl_SubgroupID * (SUBGROUP / LANES) < BLOCKS;
}

uint block_of(uint pass) { return pass * BLOCKS_AT_ONCE + THREAD / LANES; }

Raw requested;  // a pass ahead of the one being quantized

void request_input(uint token, uint pass) {
    if (subgroup_works(pass)) requested = load_raw(token, min(block_of(pass), BLOCKS - 1));
}

// One scale for the whole token takes a pass of its own over the input.
float token_scale(uint token) {
    float largest = 0.0;
    UNROLLED(pass, PASSES) if (subgroup_works(pass)) {
        uint block = min(block_of(pass), BLOCKS - 1);
        vec4 x[4];
        if (pass == 0) apply_gains(requested, block, x);
        else apply_gains(load_raw(token, block), block, x);
        rotate_block(x);
        largest = max_or_nan(largest, measure(x).x);
    }
    largest = uintBitsToFloat(subgroupMax(floatBitsToUint(largest)));
    if (subgroupElect()) input_largest[token * SUBGROUP_COUNT + gl_SubgroupID] = largest;
    barrier();
    UNROLLED(i, SUBGROUP_COUNT) largest = max_or_nan(largest, input_largest[token * SUBGROUP_COUNT + i]);
    return largest * (1.0 / ACT_TOP);
}

void take_input() {
    UNROLLED(token, TOKENS) {
        if (token > 0) request_input(token, 0);
        float squares = 0.0, scale = TOKEN_SCALE ? token_scale(token) : 0.0;
        UNROLLED(pass, PASSES) if (subgroup_works(pass)) {
            bool live = BLOCKS % (SUBGROUP / LANES) == 0 || block_of(pass) < BLOCKS;
            uint block = live ? block_of(pass) : BLOCKS - 1;
            vec4 x[4];
            float own = apply_gains(requested, block, x);
            rotate_far_blocks(token, block, x);
            if (pass + 1 < PASSES) request_input(token, pass + 1);
            if (live) squares += own;
            rotate_block(x);
#ifdef FLOATS
            if (live) REPEATED(i, QUADS, {
                input_bytes[(token * BLOCKS + block) * VECTORS + quad_index(i)] = floatBitsToUint(x[i] * rotation_factor());
            })
#else
            if (!TOKEN_SCALE) scale = block_scale(x, block);
            quantize_block(token, block, x, scale, rotation_factor(), live);
#endif
        }
        if (NORM) {
            squares = subgroupAdd(squares);
            if (subgroupElect()) input_squares[token * SUBGROUP_COUNT + gl_SubgroupID] = squares;
        }
    }
    barrier();
}

float input_factor(uint token) {
    float squares = 0.0;
    if (NORM) UNROLLED(i, SUBGROUP_COUNT) squares += input_squares[token * SUBGROUP_COUNT + i];
    return norm_factor(squares, push.eps);
}
