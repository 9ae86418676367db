// The input transform of one token: norm, gain, permutation, rotation and rounding.
// LANES threads share a block, and each takes PASSES of them. With a norm or a scale for the whole
// token, those are all the blocks.
#pragma once
#include "shape.cuh"

constexpr int RMS_NORM = 1, LAYER_NORM = 2;
constexpr int QUADS = WIDTH / 4 / LANES;  // of a block, for one thread; LANES apart, to coalesce
constexpr int BLOCKS_AT_ONCE = THREADS / LANES;
constexpr int PADDED = BLOCKS * WIDTH;
constexpr int VALUE_BYTES = FORM == F32 ? 4 : FORM == F16 ? 2 : 1;
// Halves are scaled too, so that no activation overflows them.
constexpr float TOP = FORM == F16 ? 4096 : ACT_BITS == 8 ? 127 : (1 << ACT_BITS) - 1;

#define EACH_PASS _Pragma("unroll (PASSES <= 16 ? PASSES : 1)") for (int pass = 0; pass < PASSES; ++pass)

// If not 0, a step is a table of experts, and so many choices share an input.
#ifndef CHOICES_PER_INPUT
#define CHOICES_PER_INPUT 0
#endif

#ifndef ROTATED_BLOCKS
#define ROTATED_BLOCKS 1  // that one rotation spans
#endif
constexpr int NEAR_BLOCKS = ROTATED_BLOCKS * LANES > 32 ? 32 / LANES : ROTATED_BLOCKS;  // of those, in one warp

INLINE int input_row(const Step* step, int token) {
    constexpr int SHARING = CHOICES_PER_INPUT ? CHOICES_PER_INPUT : 1;
    return CHOICES_PER_INPUT ? max(step->rows[token].token, 0) / SHARING : token;
}

struct Input {
    const void* source;  // [tokens, INPUTS] of SOURCE_TYPE
    const float* table;  // the gains, the permutation and a LayerNorm's bias, each PADDED long
    FIELD float eps;
    FIELD float rms_scale;  // with under 5 bits, a scale is at most this many times the RMS
};

INLINE int column_of(int block, int i) {
    return block * WIDTH + (i / 4 * LANES + THREAD % LANES) * 4 + i % 4;
}

INLINE void unpack(float* to, float4 v) { to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w; }

INLINE void load_quad(float* to, const Input& input, int token, int column) {
    u64 first = (u64)token * INPUTS;
    if (INPUTS % 4 == 0 && !PERMUTE && SOURCE_TYPE == F32) {
        const float* source = (const float*)input.source + first;
        unpack(to, column < INPUTS ? *(const float4*)(source + column) : float4{});
        return;
    }
    if (INPUTS % 4 == 0 && !PERMUTE && SOURCE_TYPE == F16) {
        uint2 v = column < INPUTS ? *(const uint2*)((const u16*)input.source + first + column) : uint2{};
        unpack(to, {from_half(v.x), from_half(v.x >> 16), from_half(v.y), from_half(v.y >> 16)});
        return;
    }
    UNROLLED(c, 4) {
        to[c] = 0;
        if (column + c >= INPUTS) continue;
        int from = PERMUTE ? ((const int*)input.table)[PADDED + column + c] : column + c;
        to[c] = load_float<SOURCE_TYPE>(input.source, first + from);
    }
}

// The stages of a rotation between blocks of different warps. Loading them again spares a barrier.
INLINE void rotate_far_blocks(float (&x)[4 * QUADS], const Input& input, int token, int block) {
    int own = block % ROTATED_BLOCKS / NEAR_BLOCKS;
    UNROLLED(i, 4 * QUADS) x[i] *= __popc(own) % 2 ? -1.0f : 1.0f;
    for (int apart = 1; apart < ROTATED_BLOCKS / NEAR_BLOCKS; ++apart)
        UNROLLED(quad, QUADS) {
            int column = column_of(block ^ apart * NEAR_BLOCKS, 4 * quad);
            float other[4], gain[4], sign = __popc(own & ~apart) % 2 ? -1.0f : 1.0f;
            load_quad(other, input, token, column);
            unpack(gain, *(const float4*)(input.table + column));
            UNROLLED(c, 4) x[4 * quad + c] += sign * gain[c] * other[c];
        }
}

INLINE float narrow_scale(const Input& input, float largest, float squares, int count) {
    float scale = largest * (1.0f / TOP);
    return ACT_BITS <= 4 ? fminf(scale, input.rms_scale * sqrtf(squares / count)) : scale;
}

// For prefill_signed.cu, whose lanes each have one word. Of 8 LANES, each has the same quad of every word
// here. A block has one scale, and those of two octets of tokens lie as a lane reads them.
INLINE void store_for_signed(const u32* quads, const Prepared& to, int token, int block, float scale) {
    u8* at = to.values + (u64)token * PADDED + block * WIDTH;
    int quad = THREAD % LANES;
    if (GROUPS == 1) ((uint4*)at)[quad] = {quads[0], quads[1], quads[2], quads[3]};
    else UNROLLED(group, 2) ((uint2*)at)[8 * group + quad % 4 * 2 + quad / 4] = {quads[2 * group], quads[2 * group + 1]};
    if (quad == 0) ((float*)to.act_scales)[block * to.stride + token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2] = scale;
}

INLINE u32 low_bytes(const u32 (&words)[4]) {
    return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}

// Rounds and stores a block. `factor` is what the values have yet to be multiplied by.
INLINE void store_block(float (&x)[4 * QUADS], const Prepared& to, int token, int block, float scale,
                        float factor) {
    constexpr int GROUP_QUADS = GROUP / 4, GROUP_LANES = LANES < GROUP_QUADS ? LANES : GROUP_QUADS;
    float inverse = __fdividef(1.0f, fmaxf(scale, 1e-37f)), total = 0;
    bool live = block < BLOCKS;
    u32 quads[QUADS];
    UNROLLED(quad, QUADS) {
        int column = column_of(block, 4 * quad);
        if (ACT_GROUP) {
            float most = 0;
            UNROLLED(c, 4) most = max_or_nan(most, fabsf(x[4 * quad + c]));
            scale = across_lanes<ACT_GROUP / 4>(most, Max()) * (1.0f / TOP);
            inverse = __fdividef(1.0f, fmaxf(scale, 1e-37f));
        }
        float v[4];
        UNROLLED(c, 4) {
            v[c] = x[4 * quad + c] * (FORM == F32 ? factor : inverse);
            if (ACT_BITS < 8 && block >= WIDE_BLOCKS)
                v[c] = fminf(fmaxf(2 * floorf(0.5f * v[c]) + 1, -TOP), TOP);
            if (COLUMNS % WIDTH && column + c >= COLUMNS) v[c] = 0;
        }
        u8* at = to.values + ((u64)token * PADDED + column) * VALUE_BYTES;
        if (FORM == I8) {
            u32 bits[4];
            UNROLLED(c, 4) bits[c] = __float_as_uint(v[c] + MAGIC);
            u32 bytes = low_bytes(bits);
            quads[quad] = bytes;
            if (BY_QUAD) continue;
            if (live) *(u32*)at = bytes;
            total += __int_as_float(dot_u8_s8(0x01010101u, bytes, MAGIC_BITS)) - MAGIC;
        } else if (FORM == F32) {
            if (live) *(float4*)at = {v[0], v[1], v[2], v[3]};
            total += (v[0] + v[1]) + (v[2] + v[3]);
        } else if (live) {
            *(uint2*)at = {to_halves(v[0], v[1]), to_halves(v[2], v[3])};
        }
        if ((quad + 1) * LANES % GROUP_QUADS == 0) {
            total = across_lanes<GROUP_LANES>(total, Sum());
            if (live && THREAD % GROUP_LANES == 0)
                to.act_scales[(u64)(column / GROUP) * to.stride + token] = {
                    FORM == F32 ? 1.0f : scale * factor, total};
            total = 0;
        }
    }
    if (BY_QUAD && live) store_for_signed(quads, to, token, block, scale * factor);
}

#if BY_QUAD == 1 || BY_QUAD == 2
// Halves in the order of halves.cuh. Of 8 LANES, each has the same quad of every word. For decode_half.cu,
// BY_QUAD is 2: what a warp loads at once then lies together, for all tokens.
INLINE void store_by_quad(float (&x)[4 * QUADS], const Prepared& to, int token, int block, float scale, float factor) {
    if (block >= BLOCKS) return;
    float inverse = __fdividef(1.0f, fmaxf(scale, 1e-37f));
    int quad = THREAD % LANES;
    auto pair = [&](int word, int odd) { return to_halves(x[4 * word + odd] * inverse, x[4 * word + 2 + odd] * inverse); };
    if (BY_QUAD == 2) {
        uint2* at = (uint2*)to.values + ((4 * block + quad / 2) * to.stride + token) * 8 + quad % 2;
        UNROLLED(word, 4) at[2 * word] = {pair(word, 0), pair(word, 1)};
    } else {
        uint4* at = (uint4*)(to.values + ((u64)token * PADDED + block * WIDTH) * 2) + quad * 2;
        UNROLLED(odd, 2) at[odd] = {pair(0, odd), pair(1, odd), pair(2, odd), pair(3, odd)};
    }
    if (block == 0 && THREAD == 0) to.act_scales[token] = {scale * factor, 0.0f};
}
#endif

// Reads row `token` of the input from `first_block` on, and writes row `place`.
INLINE void prepare_token(const Input& input, int token, int first_block, const Prepared& to, int place) {
    float x[PASSES][4 * QUADS], squares = 0, mean = 0;
    auto block_of = [&](int pass) { return first_block + pass * BLOCKS_AT_ONCE + THREAD / LANES; };
    EACH_PASS
        UNROLLED(quad, QUADS)
            load_quad(x[pass] + 4 * quad, input, token, column_of(block_of(pass), 4 * quad));

    // An RMSNorm's factor doesn't change the rounding, so it only joins the scales.
    float factor = ROTATE ? ROTATION_FACTOR / sqrtf(ROTATED_BLOCKS) : 1.0f, deviation = 1;
    if (NORM == LAYER_NORM) {
        EACH_PASS
            UNROLLED(i, 4 * QUADS) mean += x[pass][i];
        mean = across_threads(mean, Sum()) / INPUTS;
        EACH_PASS
            UNROLLED(i, 4 * QUADS)
                if (column_of(block_of(pass), i) < INPUTS) x[pass][i] -= mean;
    }
    if (NORM)
        EACH_PASS
            UNROLLED(i, 4 * QUADS) squares += x[pass][i] * x[pass][i];
    if (NORM == LAYER_NORM) deviation = inverse_rms(across_threads(squares, Sum()) / INPUTS, input.eps);

    float largest[PASSES], energy[PASSES];
    EACH_PASS {
        if (GAIN)
            UNROLLED(quad, QUADS) {
                const float* table = input.table + column_of(min(block_of(pass), BLOCKS - 1), 4 * quad);
                float gain[4], bias[4], *own = x[pass] + 4 * quad;
                unpack(gain, *(const float4*)table);
                UNROLLED(c, 4) own[c] *= gain[c];
                if (NORM == LAYER_NORM && block_of(pass) < BLOCKS) {
                    unpack(bias, *(const float4*)(table + 2 * PADDED));
                    UNROLLED(c, 4) own[c] = own[c] * deviation + bias[c];
                }
            }
        if (ROTATED_BLOCKS == 1) {
            if (ROTATE) rotate<LANES>(x[pass]);
        } else if (block_of(pass) - LANE / LANES < BLOCKS) {  // a warp with no block has zeros
            rotate_far_blocks(x[pass], input, token, min(block_of(pass), BLOCKS - 1));
            rotate<LANES * NEAR_BLOCKS>(x[pass]);
        }
        largest[pass] = energy[pass] = 0;
        UNROLLED(i, 4 * QUADS) {
            largest[pass] = max_or_nan(largest[pass], fabsf(x[pass][i]));
            energy[pass] += x[pass][i] * x[pass][i];
        }
    }
    if (NORM == RMS_NORM) factor *= inverse_rms(across_threads(squares, Sum()) / INPUTS, input.eps);

    float token_scale = 0;
    if (TOKEN_SCALE) {
        float most = 0, all = 0;
        EACH_PASS most = max_or_nan(most, largest[pass]), all += energy[pass];
        if (ACT_BITS <= 4) all = across_threads(all, Sum());
        token_scale = narrow_scale(input, across_threads(most, Max()), all, COLUMNS);
    }
    EACH_PASS {
        int block = block_of(pass);
        float scale = INTEGERS ? 1.0f : token_scale, most = largest[pass], all = energy[pass];
        if (FORM == I8 && !INTEGERS && !ACT_GROUP && (!TOKEN_SCALE || WIDE_BLOCKS)) {
            most = across_lanes<LANES>(most, Max());
            if (ACT_BITS <= 4) all = across_lanes<LANES>(all, Sum());
            if (!TOKEN_SCALE) scale = narrow_scale(input, most, all, min(COLUMNS - block * WIDTH, WIDTH));
            if (block < WIDE_BLOCKS) scale = most * (1.0f / 127);
        }
#if BY_QUAD == 1 || BY_QUAD == 2
        store_by_quad(x[pass], to, place, block, scale, factor);
#else
        store_block(x[pass], to, place, block, scale, factor);
#endif
    }
}

INLINE void prefetch_table(const Input& input) {
    if (GAIN && THREAD == 0 && blockIdx.x + blockIdx.y == 0)
        prefetch(input.table, 4 * PADDED * (1 + PERMUTE));
}
