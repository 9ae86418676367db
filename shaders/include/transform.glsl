// The input transform: gain, permutation, rotation and rounding of one block by LANES threads.
// An RMSNorm's 1 / RMS is not applied here: rounding doesn't depend on it, so it joins the scales.
#include "exchange.glsl"
#include "fixed_point.glsl"

layout(constant_id = 40) const uint INPUTS = 128;  // columns past these read zero
layout(constant_id = 41) const bool NORM = false;
layout(constant_id = 42) const bool GAIN = false;
layout(constant_id = 43) const bool PERMUTE = false;
layout(constant_id = 44) const bool ROTATE = false;
layout(constant_id = 45) const uint LANES = 8;
layout(constant_id = 46) const float RMS_SCALE = 0.0;  // if not 0, scales are at most this * RMS
layout(constant_id = 47) const bool LAYER_NORM = false;  // in place of NORM
layout(constant_id = 48) const bool TOKEN_SCALE = false;  // one scale for all blocks
// If not 0, the input is merged as it is read, from three parts this many vec4s apart: see merge.comp.
layout(constant_id = 49) const uint UNMERGED = 0;
layout(constant_id = 104) const uint ROTATED_BLOCKS = 1;  // that one rotation spans
layout(constant_id = 107) const bool ROTATION_STARTED = false;  // within each 16 values: see epilogue.glsl
layout(constant_id = 108) const bool FIXED_INPUT = false;  // one token of whole blocks, in fixed point

layout(constant_id = 57) const bool ANY_ROUNDING = false;  // adds may round towards zero

// If not 0, a workgroup has one row of a table of experts, and so many choices share an input.
layout(constant_id = 77) const uint CHOICES_PER_INPUT = 0;
uint chosen_input;

void choose_input(uint choice) { chosen_input = choice == NO_CHOICE ? 0 : choice / max(CHOICES_PER_INPUT, 1); }

layout(binding = 1) readonly buffer Source { vec4 data[]; } source;
layout(binding = 1) readonly buffer SourceWords { uvec4 data[]; } source_words;
// The gains, the permutation and a LayerNorm's bias, each padded to whole blocks.
layout(binding = 2) readonly buffer Transform { uvec4 data[]; } transform;

const uint QUADS = WIDTH / 4 / LANES;  // vec4s that a thread holds, LANES apart so loads coalesce
const uint ACT_TOP = ACT_STEP * ((1u << ACT_PLANES) - 1) - ACT_ZERO;

uint quad_index(uint i) { return i * LANES + THREAD % LANES; }
bvec4 columns_below(uint quad, uint limit) { return lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(limit)); }

vec4 source_at(uint at) {
    if (UNMERGED == 0) return source.data[at];
    return source.data[at] + (source.data[at + UNMERGED] - source.data[at + 2 * UNMERGED]);
}

vec4 load_quad(uint token, uint quad) {
    uint first = (CHOICES_PER_INPUT > 0 ? chosen_input : token) * CEIL_DIV(INPUTS, 4);
    vec4 x;
    if (PERMUTE) {
        uvec4 from = transform.data[BLOCKS * WIDTH / 4 + quad];
        UNROLLED(c, 4) x[c] = source_at(first + from[c] / 4)[from[c] % 4];
    } else {
        x = source_at(first + (INPUTS % WIDTH == 0 ? quad : min(quad, (INPUTS - 1) / 4)));
    }
    return INPUTS % WIDTH == 0 ? x : mix(vec4(0), x, columns_below(quad, INPUTS));
}

vec2 standard;  // for LAYER_NORM: the token's mean, and 1 / its standard deviation

// This thread's part of a block, untouched, so that loading it early doesn't stall the thread.
struct Raw {
    vec4 x[4];
    vec4 gain[4];
    uvec4 high[4], low[4];  // with FIXED_INPUT, in place of x
};

Raw load_raw(uint token, uint block) {
    Raw raw;
    REPEATED(i, QUADS, {
        uint quad = block * WIDTH / 4 + quad_index(i);
        if (!FIXED_INPUT) raw.x[i] = load_quad(token, quad);
        else (raw.high[i] = source_words.data[quad], raw.low[i] = source_words.data[INPUTS / 4 + quad]);
        raw.gain[i] = GAIN ? uintBitsToFloat(transform.data[quad]) : vec4(1);
    })
    return raw;
}

// Returns this thread's sum of squares from before the gains.
float apply_gains(Raw raw, uint block, out vec4 x[4]) {
    float squares = 0.0;
    REPEATED(i, QUADS, {
        if (FIXED_INPUT) REPEATED(c, 4, raw.x[i][c] = from_fixed_point(raw.high[i][c], raw.low[i][c]))
        squares += dot(raw.x[i], raw.x[i]);
        x[i] = (LAYER_NORM ? (raw.x[i] - standard.x) * standard.y : raw.x[i]) * raw.gain[i];
        if (LAYER_NORM) x[i] += uintBitsToFloat(transform.data[(2 * BLOCKS + block) * WIDTH / 4 + quad_index(i)]);
    })
    return squares;
}

void butterfly(inout vec4 a, inout vec4 b) {
    vec4 difference = a - b;
    a += b;
    b = difference;
}

// Of the blocks of one rotation, so many lie with threads that can exchange values.
#ifdef SUBGROUPS
#define NEAR_BLOCKS min(ROTATED_BLOCKS, SUBGROUP / LANES)
#else
#define NEAR_BLOCKS min(ROTATED_BLOCKS, THREADS / LANES)
#endif

// The stages of a rotation between the other blocks. Loading them again spares a barrier.
void rotate_far_blocks(uint token, uint block, inout vec4 x[4]) {
    if (ROTATED_BLOCKS == NEAR_BLOCKS) return;
    uint own = block % ROTATED_BLOCKS / NEAR_BLOCKS;
    REPEATED(i, QUADS, x[i] *= bitCount(own) % 2 == 0 ? 1.0 : -1.0)
    for (uint apart = 1; apart < ROTATED_BLOCKS / NEAR_BLOCKS; ++apart) {
        vec4 other[4];
        apply_gains(load_raw(token, block ^ apart * NEAR_BLOCKS), block, other);
        REPEATED(i, QUADS, x[i] += (bitCount(own & ~apart) % 2 == 0 ? 1.0 : -1.0) * other[i])
    }
}

vec4 rotate_lanes(vec4 x) {
    EACH_DISTANCE(distance, LANES * NEAR_BLOCKS, if (!ROTATION_STARTED || distance >= 4)
        x = ((THREAD & distance) == 0 ? 1.0 : -1.0) * x + exchange(x, distance))
    return x;
}

// The Hadamard transform, less the factor that rotation_factor() gives.
void rotate_block(inout vec4 x[4]) {
    if (!ROTATE) return;
    if (!ROTATION_STARTED) REPEATED(i, QUADS, {
        x[i] = x[i].xxzz + vec4(1, -1, 1, -1) * x[i].yyww;
        x[i] = x[i].xyxy + vec4(1, 1, -1, -1) * x[i].zwzw;
    })
    if (QUADS > 1) butterfly(x[0], x[1]);
    if (QUADS > 2) {
        butterfly(x[2], x[3]);
        butterfly(x[0], x[2]);
        butterfly(x[1], x[3]);
    }
    REPEATED(i, QUADS, x[i] = rotate_lanes(x[i]))
}

float rotation_factor() {
    float of_block = !ROTATE ? 1.0 : WIDTH == 64 ? 0.125 : 0.08838834764831845;
    return ROTATED_BLOCKS == 1 ? of_block : of_block * inversesqrt(float(ROTATED_BLOCKS));
}
float norm_factor(float squares, float eps) { return NORM ? inverse_rms(squares / INPUTS, eps) : 1.0; }

// Codes cannot hold NaN or infinity, so the scale must. A norm's factor sees to that, and so does a
// rotation, which leaves no element finite. Otherwise the maximum has to keep them.
float largest_in(vec4 x) { return NORM || ROTATE ? magnitude(max4(abs(x))) : max_magnitude(x); }

// This thread's largest magnitude and sum of squares.
vec2 measure(vec4 x[4]) {
    vec2 size = vec2(0);
    REPEATED(i, QUADS, size = vec2(max_or_nan(size.x, largest_in(x[i])), size.y + dot(x[i], x[i])))
    return size;
}

// The scale that `lanes` threads share, for `count` real columns.
float choose_scale(vec2 size, uint lanes, uint count, bool wide) {
    float largest = max_or_nan_lanes(size.x, lanes), scale = largest * (1.0 / ACT_TOP);
    if (RMS_SCALE != 0.0)
        scale = nan_unless_finite(min(scale, RMS_SCALE * sqrt(sum_lanes(size.y, lanes) / count)), largest);
    return wide ? largest * (1.0 / 127) : scale;
}

float block_scale(vec4 x[4], uint block) {
    if (ACT_GROUP > 0) return 0.0;  // `quantize_block` finds each group's
    return choose_scale(measure(x), LANES, min(COLUMNS - block * WIDTH, WIDTH), is_wide(block));
}

ivec4 round_quad(vec4 x, float scale, uint quad) {
    vec4 steps = x * (1.0 / max(scale, 1.0e-37));
    if (act_step(quad / (WIDTH / 4)) == 2) steps = clamp(2.0 * floor(0.5 * steps) + 1.0, -float(ACT_TOP), ACT_TOP);
    if (ANY_ROUNDING) steps = roundEven(steps);
    // Adding 1.5 * 2^23 rounds to even and leaves the integer in the low bits. It is much
    // cheaper than a conversion.
    ivec4 values = floatBitsToInt(steps + 12582912.0) - 0x4b400000;
    return COLUMNS % WIDTH == 0 ? values : values * ivec4(columns_below(quad, COLUMNS));
}

uint pack_bytes(ivec4 values) {
    uvec4 v = uvec4(values);
    return bitfieldInsert(bitfieldInsert(bitfieldInsert(v.x, v.y, 8, 8), v.z, 16, 8), v.w, 24, 8);
}

void store_bytes(uint token, uint block, uint quad, ivec4 values, bool live);
void store_act_scale(uint token, uint block, uint group, uvec2 act_scale);

// Rounds a block, and hands it to the two functions above. `factor` multiplies the stored scale.
void quantize_block(uint token, uint block, vec4 x[4], float scale, float factor, bool live) {
    const uint group_quads = GROUP / 4;
    int total = 0;
    REPEATED(i, QUADS, {
        if (ACT_GROUP > 0) scale = max_or_nan_lanes(largest_in(x[i]), ACT_GROUP / 4) * (1.0 / ACT_TOP);
        ivec4 values = round_quad(x[i], scale, block * WIDTH / 4 + quad_index(i));
        store_bytes(token, block, quad_index(i), values, live);
        total += values.x + values.y + values.z + values.w;
        if ((i + 1) * LANES % group_quads == 0) {
            uint lanes = min(LANES, group_quads);
            uvec2 act_scale = uvec2(floatBitsToUint(scale * factor), int(sum_lanes(float(total), lanes)));
            if (live && THREAD % lanes == 0) store_act_scale(token, block, quad_index(i) / group_quads, act_scale);
            total = 0;
        }
    })
}
