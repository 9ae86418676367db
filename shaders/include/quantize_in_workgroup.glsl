// The decode kernel's input, transformed and quantized into shared memory. FLOATS are not rounded.
#include "transform.glsl"

// A subgroup takes one run of a token's blocks at a time, so several tokens go side by side.
const uint SUBGROUP_COUNT = THREADS / SUBGROUP, RUN = SUBGROUP / LANES, TOKEN_RUNS = CEIL_DIV(BLOCKS, RUN);
const uint PASSES = CEIL_DIV(TOKENS * TOKEN_RUNS, SUBGROUP_COUNT);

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

uint run_in(uint pass) { return pass * SUBGROUP_COUNT + gl_SubgroupID; }
uint token_in(uint pass) { return TOKENS == 1 ? 0 : run_in(pass) / TOKEN_RUNS; }
uint run_of_token(uint pass) { return run_in(pass) - token_in(pass) * TOKEN_RUNS; }
uint block_of(uint pass) { return run_of_token(pass) * RUN + gl_SubgroupInvocationID / LANES; }

// Each subgroup that works on a token has a part of its sum of squares, and of its largest value.
const uint TOKEN_PARTS = TOKEN_RUNS < SUBGROUP_COUNT ? TOKEN_RUNS : SUBGROUP_COUNT;
uint part_in(uint pass) { return token_in(pass) * SUBGROUP_COUNT + run_of_token(pass) % SUBGROUP_COUNT; }
bool begins_part(uint pass) { return TOKENS == 1 ? pass == 0 : run_of_token(pass) < SUBGROUP_COUNT; }

// Whole subgroups sit out a pass, so the shuffles of the others still see every lane.
bool subgroup_works(uint pass) {
    return (pass + 1) * SUBGROUP_COUNT <= TOKENS * TOKEN_RUNS || run_in(pass) < TOKENS * TOKEN_RUNS;
}

Raw requested;  // a pass ahead of the one being quantized

void request_input(uint pass) {
    if (subgroup_works(pass)) requested = load_raw(token_in(pass), min(block_of(pass), BLOCKS - 1));
}

// One scale for a whole token takes passes of its own over the input.
void find_largest() {
    UNROLLED(pass, PASSES) if (subgroup_works(pass)) {
        uint block = min(block_of(pass), BLOCKS - 1);
        vec4 x[4];
        if (pass == 0) apply_gains(requested, block, x);
        else apply_gains(load_raw(token_in(pass), block), block, x);
        rotate_block(x);
        float largest = uintBitsToFloat(subgroupMax(floatBitsToUint(measure(x).x)));
        if (subgroupElect())
            input_largest[part_in(pass)] = begins_part(pass) ? largest : max_or_nan(largest, input_largest[part_in(pass)]);
    }
    barrier();
}

float token_scale(uint token) {
    float largest = 0.0;
    UNROLLED(i, TOKEN_PARTS) largest = max_or_nan(largest, input_largest[token * SUBGROUP_COUNT + i]);
    return largest * (1.0 / ACT_TOP);
}

void take_input() {
    if (TOKEN_SCALE) find_largest();
    UNROLLED(pass, PASSES) if (subgroup_works(pass)) {
        bool live = BLOCKS % RUN == 0 || block_of(pass) < BLOCKS;
        uint token = token_in(pass), block = live ? block_of(pass) : BLOCKS - 1;
        vec4 x[4];
        float squares = apply_gains(requested, block, x);
        rotate_far_blocks(token, block, x);
        if (pass + 1 < PASSES) request_input(pass + 1);
        rotate_block(x);
#ifdef FLOATS
        if (live) REPEATED(i, QUADS, {
            input_bytes[(token * BLOCKS + block) * VECTORS + quad_index(i)] = floatBitsToUint(x[i] * rotation_factor());
        })
#else
        quantize_block(token, block, x, TOKEN_SCALE ? token_scale(token) : block_scale(x, block), rotation_factor(), live);
#endif
        if (NORM) {
            squares = subgroupAdd(live ? squares : 0.0);
            if (subgroupElect()) input_squares[part_in(pass)] = begins_part(pass) ? squares : squares + input_squares[part_in(pass)];
        }
    }
    barrier();
}

float input_factor(uint token) {
    float squares = 0.0;
    if (NORM) UNROLLED(i, TOKEN_PARTS) squares += input_squares[token * SUBGROUP_COUNT + i];
    return norm_factor(squares, push.eps);
}
