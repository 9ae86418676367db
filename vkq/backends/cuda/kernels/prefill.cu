// A product of many tokens, on int8 tensor cores. A warp unpacks 32 rows of a block into shared
// memory and multiplies them by TOKENS tokens. A block of threads has TILES such warps across the
// rows, times SLICES along the columns. The grid is (tokens, rows), so weights are read once.
#include "prefill_tile.cuh"
#include "signed_codes.cuh"

constexpr int LINE = WIDTH + 16;  // of codes; padded, so that eight lines fall in different banks
constexpr int WEIGHT_BYTES = 32 * (LINE + 8 * GROUPS);  // a warp's codes, then their `scale_and_offset`
constexpr int STAGES = DEPTH * SLICES;
constexpr int ROUNDS = CEIL_DIV(BLOCKS, SLICES);
constexpr int STEPS = CEIL_DIV(GROUP, 32);  // instructions along a group

// One block of the activations, in shared memory.
struct Stage {
    u8* values;         // [TOKENS][WIDTH], swizzled
    float2* act_scales;  // [GROUPS][TOKENS]
};

// Where a token's piece of 16 bytes lies. This is the swizzle that warpgroups know.
INLINE int place_of(u32 token, int piece) { return token * WIDTH + 16 * (piece ^ token % 8 / (128 / WIDTH)); }

// Copies a slice's blocks of the activations, one after another. They have room for whole tiles.
struct Copier {
    static constexpr int PIECES = WIDTH / 16, AT_ONCE = SLICE_THREADS / PIECES;
    const u8* values;
    const float2* act_scales;
    int own;

    __device__ Copier(const Prepared& x, int first_token, int slice) : own((u32)THREAD % SLICE_THREADS) {
        values = x.values + ((u64)(first_token + own / PIECES) * BLOCKS + slice) * WIDTH + own % PIECES * 16;
        act_scales = x.act_scales + (u64)slice * GROUPS * x.stride + first_token;
    }

    __device__ __forceinline__ void copy_next(Stage to, int stride) {
        u32 first = (u32)own / PIECES, piece = (u32)own % PIECES;
        UNROLLED(i, CEIL_DIV(TOKENS, AT_ONCE))
            if (TOKENS % AT_ONCE == 0 || i * AT_ONCE + first < TOKENS) {
                int lines = i * AT_ONCE;
                copy_async(to.values + lines / 8 * 8 * WIDTH + place_of(lines % 8 + first, piece),
                           values + (u64)lines * BLOCKS * WIDTH);
            }
        UNROLLED(i, CEIL_DIV(GROUPS * TOKENS / 2, SLICE_THREADS)) {
            u32 at = 2 * (i * SLICE_THREADS + own);
            if (GROUPS * TOKENS / 2 % SLICE_THREADS == 0 || at < GROUPS * TOKENS)
                copy_async(to.act_scales + at,
                           act_scales + (GROUPS == 1 ? at : at / TOKENS * stride + at % TOKENS));
        }
        values += SLICES * WIDTH, act_scales += SLICES * GROUPS * stride;
    }
};

INLINE void unpack_strip(u8* to, const Matrix& matrix, Strip strip) {
    if (SIGNED && !CODE_PLANES) make_signed<WORDS>(strip);
    u8* own = to + LANE * LINE;
    UNROLLED(word, WORDS) {
        Codes codes(matrix, strip, word);
        if (SIGNED && CODE_PLANES) UNROLLED(j, CODE_BITS) codes.words[j] ^= BYTE_ONES << (MAX_PLANES - 1);
        auto quad = [&](int j) { return SIGNED ? signed_quad(codes, j) : codes.quad(j); };
        UNROLLED(half, 2)
            ((uint4*)own)[2 * word + half] = {quad(4 * half), quad(4 * half + 1), quad(4 * half + 2),
                                              quad(4 * half + 3)};
    }
    for_each_high(strip, [&](int column, int high) { own[column] = high + 128; });
    UNROLLED(group, GROUPS) {
        float2 affine = scale_and_offset(matrix, strip, group);
        ((float2*)(to + 32 * LINE))[group * 32 + LANE] = {affine.x * BYTE_FACTOR, affine.y};
    }
    __syncwarp();
}

// The codes of one side of the pairs, for one group.
struct Operand {
    u32 codes[STEPS][4];
    float2 affines[2];
};

INLINE Operand load_operand(const u8* weights, int group, int side) {
    Operand a;
    UNROLLED(step, STEPS)
        load_matrices(a.codes[step], weights + (16 * side + LANE % 16) * LINE +
                                         32 * (group * GROUP / 32 + step) + LANE / 16 * 16);
    // An instruction spans 32 columns, so a group of 16 has zeros in the others.
    if (GROUP == 16)
        UNROLLED(i, 2) a.codes[0][(group % 2 ? 0 : 2) + i] = 0;
    UNROLLED(i, 2)
        a.affines[i] = ((const float2*)(weights + 32 * LINE))[group * 32 + 16 * side + 8 * i + LANE / 4];
    return a;
}

// Scales a group's integer sums for eight tokens, and adds them to the block's. After the block's
// last group, or with ACT_GROUP after each, those take the tokens' scales and join the totals.
INLINE void add_group(int (&totals)[4], float (&block)[4], const int (&sums)[4], const Operand& a, int group,
                      const float2* act_scales, const float* scales) {
    UNROLLED(i, 4) {
        float2 affine = a.affines[i / 2];
        float values_sum = SIGNED ? 0.0f : act_scales[group * TOKENS + LANE % 4 * 2 + i % 2].y;
        if (EXACT) {
            totals[i] += (int)affine.x * sums[i] + (int)(affine.y * values_sum);
            continue;
        }
        block[i] = group && !ACT_GROUP ? fmaf(affine.x, sums[i], block[i]) : affine.x * sums[i];
        if (!SIGNED) block[i] = fmaf(affine.y, values_sum, block[i]);
        float scale = ACT_GROUP ? act_scales[group * TOKENS + LANE % 4 * 2 + i % 2].x : scales[i % 2];
        if (ACT_GROUP || group == GROUPS - 1)
            totals[i] = __float_as_int(fmaf(scale, block[i], __int_as_float(totals[i])));
    }
}

INLINE float scale_of(Stage stage, int octet, int i) {
    return stage.act_scales[8 * octet + LANE % 4 * 2 + i].x;
}

#if WARPGROUPS

// The tensor cores work on one batch of 64 tokens while the threads scale the one before.
INLINE void multiply_block(Sums& totals, const u8* weights, Stage stage) {
    constexpr int BATCHES = TOKENS / 64, COUNT = 2 * BATCHES * GROUPS;
    u64 b = describe_lines<WIDTH>(stage.values);
    Operand a[2];
    int parts[2][8][4];
    float block[8][4], scales[8][2];
    auto operand = [&](int i) -> Operand& { return a[GROUPS > 1 ? i % 2 : i / BATCHES]; };
    auto start = [&](int i) {
        int group = i % GROUPS, batch = i / GROUPS % BATCHES, side = i / GROUPS / BATCHES;
        auto& sums = WHOLE_SUMS ? (int (&)[8][4])totals[side][8 * batch] : parts[i % 2];
        if (GROUPS > 1 || batch == 0) operand(i) = load_operand(weights, group, side);
        begin_products();
        UNROLLED(step, STEPS) {
            u64 lines = b + 4 * batch * WIDTH + 2 * (group * GROUP / 32 + step);
            warpgroup_mma_bytes<SIGNED != 0>(sums, operand(i).codes[step], lines, WHOLE_SUMS || step);
        }
        commit_products();
    };
    start(0);
    UNROLLED(i, COUNT) {
        int group = i % GROUPS, batch = i / GROUPS % BATCHES, side = i / GROUPS / BATCHES;
        if (i + 1 < COUNT) start(i + 1);
        if (i + 1 == COUNT)
            wait_for_products<0>();
        else if (!WHOLE_SUMS)
            wait_for_products<1>();
        if (!WHOLE_SUMS)
            UNROLLED(octet, 8) {
                int at = 8 * batch + octet;
                if (COUNT > 2 || i == 0)
                    UNROLLED(j, 2) scales[octet][j] = scale_of(stage, at, j);
                UNROLLED(j, 4) hold(parts[i % 2][octet][j]);
                add_group(totals[side][at], block[octet], parts[i % 2][octet], operand(i), group,
                          stage.act_scales + 8 * at, scales[octet]);
            }
    }
    if (WHOLE_SUMS)
        UNROLLED(side, 2)
            UNROLLED(octet, OCTETS)
                UNROLLED(j, 4) hold(totals[side][octet][j]);
}

#else

INLINE void multiply_block(Sums& totals, const u8* weights, Stage stage) {
    float block[2][OCTETS][4];
    UNROLLED(group, GROUPS) {
        Operand a[2] = {load_operand(weights, group, 0), load_operand(weights, group, 1)};
        UNROLLED(batch, OCTETS / 2) {
            u32 b[STEPS][4];
            UNROLLED(step, STEPS) {
                int piece = 2 * (group * GROUP / 32 + step) + LANE / 8 % 2;
                load_matrices(b[step],
                              stage.values + 16 * batch * WIDTH + place_of(LANE / 16 * 8 + LANE % 8, piece));
            }
            UNROLLED(i, 2)
                UNROLLED(side, 2) {
                    int octet = 2 * batch + i, part[4] = {};
                    float scales[2] = {scale_of(stage, octet, 0), scale_of(stage, octet, 1)};
                    UNROLLED(step, STEPS)
                        mma_bytes<SIGNED != 0>(WHOLE_SUMS ? totals[side][octet] : part, a[side].codes[step],
                                               b[step][2 * i], b[step][2 * i + 1]);
                    if (!WHOLE_SUMS)
                        add_group(totals[side][octet], block[side][octet], part, a[side], group,
                                  stage.act_scales + 8 * octet, scales);
                }
        }
    }
}

#endif

// From the integer sums of whole rows, and the sums of the tokens' values.
INLINE void scale_whole_sums(Sums& sums, const u8* weights, const float2* act_scales) {
    UNROLLED(side, 2)
        UNROLLED(octet, OCTETS)
            UNROLLED(i, 4) {
                float2 affine = ((const float2*)(weights + 32 * LINE))[16 * side + i / 2 * 8 + LANE / 4];
                float2 act_scale = act_scales[8 * octet + LANE % 4 * 2 + i % 2];
                int &sum = sums[side][octet][i], values_sum = __float_as_int(act_scale.y);
                sum = EXACT ? (u32)step_of(MODE) * sum - (u32)zero_of(MODE) * values_sum
                            : __float_as_int(act_scale.x * (affine.x * sum + affine.y * values_sum));
            }
}

KERNEL(THREADS, 1) prefill(Matrix matrix, Prepared x, Epilogue epi) {
    int slice = SLICES == 1 ? 0 : __shfl_sync(ALL_LANES, THREAD / SLICE_THREADS, 0);  // known to be uniform
    int own = THREAD % SLICE_THREADS, first_token = blockIdx.x * TOKENS;
    int first_pair = 16 * (blockIdx.y * TILES + WARP % TILES);
    int row = expert_row(epi, first_token) + min(pair_row(first_pair + LANE % 16, LANE / 16), matrix.rows - 1);
    float2* all_act_scales = (float2*)(dynamic_shared() + STAGES * TOKENS * WIDTH);
    u8* weights = (u8*)(all_act_scales + STAGES * GROUPS * TOKENS) + WARP * WEIGHT_BYTES;
    auto block_of = [&](int round) { return round * SLICES + slice; };
    auto stage = [&](u32 round) {
        int index = round % DEPTH * SLICES + slice;
        return Stage{dynamic_shared() + index * TOKENS * WIDTH, all_act_scales + index * GROUPS * TOKENS};
    };

    Strip strip = load_strip(matrix, row, min(slice, BLOCKS - 1));
    int live = min(live_tokens(epi) - first_token, TOKENS);
    wait_for_inputs();
    let_next_start();
    if (live <= 0) return;
    Copier copier(x, first_token, slice);
    auto request = [&](int round) {
        if (block_of(round) < BLOCKS) copier.copy_next(stage(round), x.stride);
        commit_copies();
    };
    UNROLLED(round, DEPTH - 1) request(round);

    Sums sums = {};
    int values_sums[CEIL_DIV(TOKENS, SLICE_THREADS)] = {};
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
        wait_for_copies<DEPTH - 2>();
#if WARPGROUPS
        publish_shared();
#endif
        __syncthreads();
        unpack_strip(weights, matrix, strip);
        if (block_of(round + 1) < BLOCKS) strip = load_strip(matrix, row, block_of(round + 1));
        request(round + DEPTH - 1);
        if (BLOCKS % SLICES && block_of(round) >= BLOCKS) continue;
        multiply_block(sums, weights, stage(round));
        if (WHOLE_SUMS)
            UNROLLED(i, CEIL_DIV(TOKENS, SLICE_THREADS))
                if (int token = i * SLICE_THREADS + own; token < live)
                    values_sums[i] += (int)stage(round).act_scales[token].y;
    }
    if (WHOLE_SUMS) {
        float2* act_scales = stage(0).act_scales;
        __syncthreads();
        UNROLLED(i, CEIL_DIV(TOKENS, SLICE_THREADS))
            if (int token = i * SLICE_THREADS + own; token < live)
                act_scales[token] = {x.act_scales[first_token + token].x, __int_as_float(values_sums[i])};
        __syncthreads();
        scale_whole_sums(sums, weights, act_scales);
    }
    finish_tile(sums, epi, slice, first_token, first_pair, live, [](int) { return 1.0f; });
}
