// A product of many tokens, on int8 tensor cores. A warp unpacks 32 rows of a block into shared
// memory and multiplies them by TOKENS tokens. A block of threads has TILES such warps across the
// rows, times SLICES along the columns. The grid is (tokens, rows), so weights are read once.
#include "finish.cuh"
#include "weights.cuh"

constexpr int LINE = WIDTH + 16;  // padded, so that eight lines fall in different banks
constexpr int INPUT_BYTES = TOKENS * (LINE + 8 * GROUPS);  // a block's values, then its summaries
constexpr int WEIGHT_BYTES = 32 * (LINE + 8 * GROUPS);     // a warp's codes, then their lines
constexpr int ROUNDS = CEIL_DIV(BLOCKS, SLICES);
constexpr int OCTETS = TOKENS / 8;
constexpr int CHUNKS = GROUP / 16;                    // of 16 columns, in a group
constexpr int STEPS = CEIL_DIV(CHUNKS, 2);            // instructions, for a group
constexpr int OCTETS_AT_ONCE = CEIL_DIV(4, CHUNKS);   // that one load of four matrices covers
constexpr int SLICE_THREADS = 32 * TILES;

// [tokens / 8][the pair's side][two pairs, 8 apart, by two tokens]. With WHOLE_SUMS, one scale
// serves a whole row and one a whole token, so these stay integers until the end.
using Sums = float[OCTETS][2][4];

INLINE void copy_inputs(u8* to, const Prepared& x, int first_token, int live, int block) {
    constexpr int PIECES = WIDTH / 16, AT_ONCE = SLICE_THREADS / PIECES;
    int own = THREAD % SLICE_THREADS, piece = own % PIECES;
    const u8* from = x.values + (u64)first_token * BLOCKS * WIDTH + block * WIDTH + 16 * piece;
    UNROLLED(i, CEIL_DIV(TOKENS, AT_ONCE)) {
        int token = i * AT_ONCE + own / PIECES;
        if (TOKENS % AT_ONCE == 0 || token < TOKENS)
            copy_async(to + token * LINE + 16 * piece, from + (u32)min(token, live - 1) * (BLOCKS * WIDTH));
    }
    UNROLLED(i, CEIL_DIV(GROUPS * TOKENS / 2, SLICE_THREADS)) {
        int at = 2 * (i * SLICE_THREADS + own), token = min(at % TOKENS, (live - 1) & ~1);
        if (at < GROUPS * TOKENS)
            copy_async(to + TOKENS * LINE + 8 * at, x.summaries + (u64)(block * GROUPS + at / TOKENS) * x.stride + first_token + token);
    }
}

INLINE void unpack_strip(u8* to, const Matrix& matrix, const Strip& strip) {
    u8* own = to + LANE * LINE;
    UNROLLED(word, WORDS) {
        Codes codes(strip, word);
        UNROLLED(half, 2) {
            int j = 4 * half;
            ((uint4*)own)[2 * word + half] = {codes.quad(j), codes.quad(j + 1), codes.quad(j + 2), codes.quad(j + 3)};
        }
    }
    for_each_high(strip, [&](int column, int high) { own[column] = high + 128; });
    UNROLLED(group, GROUPS) ((float2*)(to + 32 * LINE))[group * 32 + LANE] = line_of(matrix, strip, group);
    __syncwarp();
}

// Adds a group's integer sum, which is held as MAGIC + sum.
INLINE float add_group(float total, int bits, float2 line, float scale, float values_sum) {
    float sum = __int_as_float(bits);
    if (EXACT) return add_sums(total, __int_as_float((int)line.x * (bits - MAGIC_BITS) + (int)(line.y * values_sum)));
    // An f16 scale times MAGIC is exact, so the subtraction can join the product.
    float scaled = SCALES == 2 ? line.x * (sum - MAGIC) : fmaf(line.x, sum, line.x * -MAGIC);
    return fmaf(scale, fmaf(line.y, values_sum, scaled), total);
}

INLINE void multiply_group(Sums& sums, const u8* weights, const u8* inputs, int group) {
    u32 a[2][STEPS][4];
    float2 lines[4];
    UNROLLED(side, 2) UNROLLED(step, STEPS)
        load_matrices(a[side][step], weights + (16 * side + LANE % 16) * LINE + group * GROUP / 32 * 32 + 32 * step + LANE / 16 * 16);
    UNROLLED(i, 4) lines[i] = ((const float2*)(weights + 32 * LINE))[group * 32 + 8 * i + LANE / 4];

    const u8* own = inputs + (LANE / 8 / CHUNKS * 8 + LANE % 8) * LINE + group * GROUP + LANE / 8 % CHUNKS * 16;
    UNROLLED(batch, OCTETS / OCTETS_AT_ONCE) {
        u32 b[CEIL_DIV(CHUNKS, 4)][4];
        UNROLLED(i, CEIL_DIV(CHUNKS, 4)) load_matrices(b[i], own + batch * OCTETS_AT_ONCE * 8 * LINE + 64 * i);
        UNROLLED(within, OCTETS_AT_ONCE) {
            int octet = batch * OCTETS_AT_ONCE + within;
            float4 summaries = ((const float4*)(inputs + TOKENS * LINE))[(group * TOKENS + 8 * octet) / 2 + LANE % 4];
            UNROLLED(side, 2) {
                float (&total)[4] = sums[octet][side];
                int part[4];
                UNROLLED(i, 4) part[i] = WHOLE_SUMS ? __float_as_int(total[i]) : MAGIC_BITS;
                UNROLLED(step, STEPS) {
                    int chunk = within * CHUNKS + 2 * step;
                    u32 low = b[chunk / 4][chunk % 4];
                    // The instruction spans 32 columns, so a group of 16 meets zeros in the others.
                    if (GROUP == 16) mma_u8_s8(part, a[side][0], group % 2 ? 0 : low, group % 2 ? low : 0);
                    else mma_u8_s8(part, a[side][step], low, b[chunk / 4][(chunk + 1) % 4]);
                }
                UNROLLED(i, 4) {
                    float scale = i % 2 ? summaries.z : summaries.x, values_sum = i % 2 ? summaries.w : summaries.y;
                    total[i] = WHOLE_SUMS ? __int_as_float(part[i]) : add_group(total[i], part[i], lines[2 * side + i / 2], scale, values_sum);
                }
            }
        }
    }
}

// From the integer sums of whole rows, and the sums of the tokens' values.
INLINE void scale_whole_sums(Sums& sums, const u8* weights, const float2* summaries) {
    UNROLLED(octet, OCTETS) UNROLLED(side, 2) UNROLLED(i, 4) {
        float2 line = ((const float2*)(weights + 32 * LINE))[16 * side + i / 2 * 8 + LANE / 4];
        float2 summary = summaries[8 * octet + LANE % 4 * 2 + i % 2];
        u32 sum = __float_as_uint(sums[octet][side][i]), values_sum = __float_as_uint(summary.y);
        sums[octet][side][i] = EXACT ? __uint_as_float(step_of(MODE) * sum - zero_of(MODE) * values_sum)
                                     : summary.x * (line.x * (int)sum + line.y * (int)values_sum);
    }
}

// The first slice takes over the sums of the others.
INLINE void gather_slices(Sums& sums, int slice) {
    float* parts = (float*)dynamic_shared() + THREAD % SLICE_THREADS;
    auto part = [&](int slice, int octet, int i) -> float& { return parts[(((slice - 1) * OCTETS + octet) * 8 + i) * SLICE_THREADS]; };
    __syncthreads();
    if (slice) UNROLLED(octet, OCTETS) UNROLLED(i, 8) part(slice, octet, i) = sums[octet][i / 4][i % 4];
    __syncthreads();
    if (slice) return;
    for (int other = 1; other < SLICES; ++other) UNROLLED(octet, OCTETS) UNROLLED(i, 8)
        sums[octet][i / 4][i % 4] = add_sums(sums[octet][i / 4][i % 4], part(other, octet, i));
}

KERNEL(THREADS, RESIDENT) prefill(Matrix matrix, Prepared x, Ending end) {
    int slice = THREAD / SLICE_THREADS, own = THREAD % SLICE_THREADS, first_token = blockIdx.x * TOKENS;
    int first_pair = 16 * (blockIdx.y * TILES + WARP % TILES);
    int row = min(pair_row(first_pair + LANE % 16, LANE / 16), matrix.rows - 1);
    u8* weights = dynamic_shared() + WARP * WEIGHT_BYTES;
    auto inputs = [&](int round) { return dynamic_shared() + TILES * SLICES * WEIGHT_BYTES + (round % DEPTH * SLICES + slice) * INPUT_BYTES; };
    auto block_of = [&](int round) { return round * SLICES + slice; };

    Strip strip = load_strip(matrix, row, min(slice, BLOCKS - 1));
    int live = live_tokens(end) - first_token;
    wait_for_inputs();
    let_next_start();
    if (live <= 0) return;
    auto request = [&](int round) {
        if (block_of(round) < BLOCKS) copy_inputs(inputs(round), x, first_token, live, block_of(round));
        commit_copies();
    };
    UNROLLED(round, DEPTH - 1) request(round);

    Sums sums = {};
    int values_sums[CEIL_DIV(TOKENS, SLICE_THREADS)] = {};
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
        bool busy = BLOCKS % SLICES == 0 || block_of(round) < BLOCKS;
        __syncwarp();
        if (busy || round == 0) unpack_strip(weights, matrix, strip);
        if (block_of(round + 1) < BLOCKS) strip = load_strip(matrix, row, block_of(round + 1));
        wait_for_copies<DEPTH - 2>();
        __syncthreads();
        request(round + DEPTH - 1);
        if (!busy) continue;
        UNROLLED(group, GROUPS) multiply_group(sums, weights, inputs(round), group);
        if (WHOLE_SUMS) UNROLLED(i, CEIL_DIV(TOKENS, SLICE_THREADS)) if (i * SLICE_THREADS + own < TOKENS)
            values_sums[i] += (int)((const float2*)(inputs(round) + TOKENS * LINE))[i * SLICE_THREADS + own].y;
    }
    if (WHOLE_SUMS) {
        float2* summaries = (float2*)inputs(0);
        __syncthreads();
        UNROLLED(i, CEIL_DIV(TOKENS, SLICE_THREADS)) if (int token = i * SLICE_THREADS + own; token < TOKENS)
            summaries[token] = {x.summaries[first_token + min(token, live - 1)].x, __int_as_float(values_sums[i])};
        __syncthreads();
        scale_whole_sums(sums, weights, summaries);
    }
    if (SLICES > 1) gather_slices(sums, slice);
    if (slice) return;

    UNROLLED(batch, OCTETS / 4) {
        Fetched fetched[16];
        auto token_of = [&](int i) { return 32 * batch + i / 4 * 8 + LANE % 4 * 2 + i % 2; };
        auto pair_of = [&](int i) { return first_pair + i / 2 % 2 * 8 + LANE / 4; };
        UNROLLED(i, 16) fetched[i] = fetch_for_finish(end, first_token + min(token_of(i), live - 1), pair_of(i));
        UNROLLED(i, 16) if (token_of(i) < live) {
            const float (&both)[2][4] = sums[4 * batch + i / 4];
            finish_pair(end, first_token + token_of(i), pair_of(i), {both[0][i % 4], both[1][i % 4]}, fetched[i]);
        }
    }
}
