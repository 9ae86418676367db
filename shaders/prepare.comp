#version 450
// Turns float activations into what a product reads: int8, bit-planes, padded floats or halves.
// A workgroup does THREADS / LANES blocks of one token, or for halves all of them.
#include "common.glsl"
#include "shape.glsl"
#include "transform.glsl"

const uint BYTES = 0, PLANES = 1, FLOATS = 2, HALVES = 4;
layout(constant_id = 2) const uint FORM = 0;
layout(constant_id = 4) const bool INTEGERS = false;  // the input is on the grid already

layout(binding = 0) readonly buffer STEP_BLOCK;
layout(binding = 3) writeonly buffer Prepared { uint data[]; } prepared;
layout(binding = 3) writeonly buffer Prepared2 { uvec2 data[]; } prepared2;
layout(binding = 4) writeonly buffer ActScales { uvec2 data[]; } act_scales;

layout(push_constant) uniform Push { float eps; } push;

const uint BLOCKS_AT_ONCE = THREADS / LANES;

// Only PLANES uses it. Adreno 840 gives wrong results if such a length comes from a select.
shared uint codes[FORM % 2 * THREADS * QUADS + 1];

#ifdef SUBGROUPS
shared float parts[THREADS / SUBGROUP];

void share(float part) {
    barrier();
    if (subgroupElect()) parts[gl_SubgroupID] = part;
    barrier();
}

float sum_of_workgroup(float value) {
    share(sum_lanes(value, SUBGROUP));
    value = 0.0;
    UNROLLED(i, THREADS / SUBGROUP) value += parts[i];
    return value;
}

float largest_of_workgroup(float value) {
    share(max_or_nan_lanes(value, SUBGROUP));
    UNROLLED(i, THREADS / SUBGROUP) value = max_or_nan(value, parts[i]);
    return value;
}
#else
float sum_of_workgroup(float value) { return sum_lanes(value, THREADS); }
float largest_of_workgroup(float value) { return max_or_nan_lanes(value, THREADS); }
#endif

void store_bytes(uint token, uint block, uint quad, ivec4 values, bool live) {
    if (FORM == PLANES)
        codes[THREAD / LANES * WIDTH / 4 + quad] = pack_bytes((values + act_zero(block)) >> act_step(block) - 1);
    else if (live)
        prepared.data[(token * BLOCKS + block) * WIDTH / 4 + quad] = pack_bytes(values);
    if (FORM == PLANES && SQ && live)
        prepared.data[((token * BLOCKS + block) * POPCOUNT_VECTORS + PLANE_VECTORS) * 4 + quad] = pack_bytes(values);
}

void store_act_scale(uint token, uint block, uint group, uvec2 act_scale) {
    act_scales.data[(token * BLOCKS + block) * GROUPS + group] = act_scale;
}

void store_planes(uint token, uint block) {
    for (uint i = THREAD % LANES; i < act_planes(block) * WORDS; i += LANES) {
        uint plane = i / WORDS, word = i % WORDS, bits = 0;
        UNROLLED(j, 8) bits |= (codes[THREAD / LANES * WIDTH / 4 + word * 8 + j] >> plane & BYTE_ONES) << j;
        prepared.data[((token * BLOCKS + block) * POPCOUNT_VECTORS + plane) * 4 + word] = bits;
    }
}

float load_block(uint token, uint block, out vec4 x[4]) {
    return apply_gains(load_raw(token, block), block, x);
}

vec2 mean_and_inverse_deviation(uint token) {
    float total = 0.0, squares = 0.0;
    for (uint quad = THREAD; 4 * quad < INPUTS; quad += THREADS) total += sum4(load_quad(token, quad));
    float mean = sum_of_workgroup(total) / INPUTS;
    for (uint quad = THREAD; 4 * quad < INPUTS; quad += THREADS) {
        vec4 centered = mix(vec4(0), load_quad(token, quad) - mean, columns_below(quad, INPUTS));
        squares += dot(centered, centered);
    }
    return vec2(mean, inverse_rms(sum_of_workgroup(squares) / INPUTS, push.eps));
}

// One scale for the token keeps them in range. prefill_half.comp wants each quad's even columns first.
void store_halves(uint token, float largest, float factor) {
    float scale = max_or_nan(largest * (1.0 / 4096), 1.0e-37);
    if (THREAD == 0) act_scales.data[token] = uvec2(floatBitsToUint(scale * factor), 0);
    for (uint block = THREAD / LANES; block < BLOCKS; block += BLOCKS_AT_ONCE) {
        vec4 x[4];
        load_block(token, block, x);
        UNROLLED(i, QUADS) {
            vec4 v = x[i] * (1.0 / scale);
            prepared2.data[(token * BLOCKS + block) * WIDTH / 4 + quad_index(i)] = uvec2(packHalf2x16(v.xz), packHalf2x16(v.yw));
        }
    }
}

void main() {
    uint token = gl_WorkGroupID.y;
    if (token >= step.count) return;
    if (CHOICES_PER_INPUT > 0) choose_input(step.row[token].token);
    uint block = gl_WorkGroupID.x * BLOCKS_AT_ONCE + THREAD / LANES;
    bool live = block < BLOCKS;
    block = min(block, BLOCKS - 1);
    Raw own = load_raw(token, block);
    vec4 x[4];

    // What depends on the whole token, every workgroup works out for itself.
    if (LAYER_NORM) standard = mean_and_inverse_deviation(token);
    float squares = 0.0;
    vec2 size = vec2(0);
    if (NORM || TOKEN_SCALE || FORM == HALVES) {
        for (uint first = 0; first < BLOCKS; first += BLOCKS_AT_ONCE) {
            uint other = first + THREAD / LANES;
            float energy = BLOCKS <= BLOCKS_AT_ONCE ? apply_gains(own, block, x) : load_block(token, min(other, BLOCKS - 1), x);
            if (TOKEN_SCALE) rotate_block(x);
            if (other < BLOCKS) {
                squares += energy;
                vec2 part = measure(x);
                size = vec2(max_or_nan(size.x, part.x), size.y + part.y);
            }
        }
    }
    if (NORM) squares = sum_of_workgroup(squares);
    float factor = rotation_factor() * norm_factor(squares, push.eps);
    if (FORM == HALVES) {
        store_halves(token, largest_of_workgroup(size.x), factor);
        return;
    }

    apply_gains(own, block, x);
    rotate_far_blocks(token, block, x);
    rotate_block(x);
    if (FORM == FLOATS) {
        UNROLLED(i, QUADS) UNROLLED(c, 4) if (live)
            prepared.data[(token * BLOCKS + block) * WIDTH + quad_index(i) * 4 + c] =
                floatBitsToUint(x[i][c] * factor);
        return;
    }
    if (TOKEN_SCALE) size = vec2(largest_of_workgroup(size.x), RMS_SCALE == 0.0 ? 0.0 : sum_of_workgroup(size.y));
    float scale = INTEGERS ? 1.0 : TOKEN_SCALE ? choose_scale(size, 1, COLUMNS, false) : block_scale(x, block);
    quantize_block(token, block, x, scale, factor, live);
    if (FORM == PLANES) {
        barrier();
        if (live) store_planes(token, block);
    }
}
