// A product of 2 to 16 tokens on int8 tensor cores, with the weights unpacked straight into registers.
// A warp has 16 pairs of rows. A block of threads has TILES warps across the rows, times SLICES along
// the columns.
//
// Four lanes share a row, and each takes one word of its block. An instruction's 8 columns are a few
// tokens for each group of the block, with zeros against the other groups' words. So a lane gets the
// sums of its own word's group, and needs no other scale.
#include "epilogue.cuh"
#include "staged_weights.cuh"

constexpr int PAIRS = 16 * TILES, SLICE_BLOCKS = CEIL_DIV(BLOCKS, SLICES);
constexpr int GROUP_LANES = CEIL_DIV(GROUP, 32), WORD_GROUPS = CEIL_DIV(32, GROUP);
constexpr int SET_TOKENS = 2 * GROUP_LANES, SETS = CEIL_DIV(TOKENS, SET_TOKENS);  // an instruction has one set
// Codes go to the top of a byte, since a multiplier can shift them left while the logic unit masks.
constexpr int LIFT = 8 - CODE_BITS;
constexpr bool CENTERED = ZERO_CODE >= 0 && !OFFSETS;  // then the sums start from the zero's share
constexpr int WARP_BYTES = DEPTH * STAGED_BYTES > 128 * TOKENS ? DEPTH * STAGED_BYTES : 128 * TOKENS;

using Sums = float[SETS][2][4];  // [set][the pair's side][two pairs, 8 apart, by two tokens]

INLINE int token_of(int set, int i) { return set * SET_TOKENS + LANE % GROUP_LANES * 2 + i % 2; }

// Lanes outside their column's group keep the zeros that they have.
INLINE void load_values(uint4 (&values)[SETS][2], const Prepared& x, int block) {
    if (LANE % 4 / GROUP_LANES != LANE / 4 / SET_TOKENS) return;
    UNROLLED(set, SETS) {
        int token = min(set * SET_TOKENS + LANE / 4 % SET_TOKENS, TOKENS - 1);
        UNROLLED(half, 2) values[set][half] = ((const uint4*)(x.values + (token * BLOCKS + block) * WIDTH))[LANE % 4 * 2 + half];
    }
}

INLINE void multiply(Sums& out, const Matrix& matrix, const Strip (&strips)[4], const uint4 (&values)[SETS][2],
                     const Prepared& x, int block) {
    float2 act_scales[WORD_GROUPS][SETS][2];
    UNROLLED(group, WORD_GROUPS) UNROLLED(set, SETS) {
        const float2* own = x.act_scales + (block * GROUPS + LANE % 4 * 32 / GROUP + group) * x.stride;
        float4 both = *(const float4*)(own + min(token_of(set, 0), TOKENS - 2));
        act_scales[group][set][0] = {both.x, both.y}, act_scales[group][set][1] = {both.z, both.w};
    }
    UNROLLED(side, 2) {
        u32 a[4][4];
        UNROLLED(lower, 2) {
            Codes codes(matrix, strips[2 * side + lower], 0);
            UNROLLED(j, 8)
                a[j / 2][j % 2 * 2 + lower] = codes.words[j % CODE_BITS] << (LIFT - j + j % CODE_BITS) & CODE_MASK << LIFT;
        }
        UNROLLED(group, WORD_GROUPS) {
            float2 affines[2];
            UNROLLED(lower, 2) affines[lower] = scale_and_offset(matrix, strips[2 * side + lower], group);
            UNROLLED(set, SETS) {
                // Counted from MAGIC, a sum is a float already.
                int sums[4];
                UNROLLED(i, 4)
                    sums[i] = CENTERED ? __float_as_int(MAGIC - ZERO_CODE * (1 << LIFT) * act_scales[group][set][i % 2].y) : MAGIC_BITS;
                UNROLLED(step, 4 / WORD_GROUPS) {
                    int k = 2 * group + step;
                    uint4 b = values[set][k / 2];
                    mma_bytes<false>(sums, a[k], k % 2 ? b.z : b.x, k % 2 ? b.w : b.y);
                }
                UNROLLED(i, 4) {
                    float2 affine = affines[i / 2], act_scale = act_scales[group][set][i % 2];
                    float scale = affine.x * (1.0f / (1 << LIFT)), sum = __int_as_float(sums[i]);
                    // MAGIC times a scale is exact, unless the scale has all of a float's digits.
                    float y = SCALES == FULL_SCALES || SCALES == E8M0 ? scale * (sum - MAGIC) : fmaf(scale, sum, -MAGIC * scale);
                    out[set][side][i] += act_scale.x * (CENTERED ? y : fmaf(affine.y, act_scale.y, y));
                }
            }
        }
    }
}

KERNEL(THREADS, 1) decode_matrix(Matrix matrix, Prepared x, Epilogue epi) {
    int live = live_tokens(epi), first_pair = blockIdx.x * PAIRS;
    int first = WARP / TILES * SLICE_BLOCKS, end = min(first + SLICE_BLOCKS, BLOCKS);
    WeightCopier copier(matrix, first_pair + WARP % TILES * 16);
    u8 *stages = dynamic_shared() + WARP * WARP_BYTES, *stage = stages;
    auto request = [&](u8* to, int block) {
        if (block < end) copier.copy(to, block);
        commit_copies();
    };
    UNROLLED(i, DEPTH) request(stages + i * STAGED_BYTES, first + i);
    matrix = with_shared_grid(matrix);
    wait_for_inputs();
    let_next_start();
    if (live <= 0) return;
    if (GRID_ENTRIES) __syncthreads();

    EpilogueInputs operands;
    if (THREAD / PAIRS < live) operands = load_epilogue_inputs(epi, THREAD / PAIRS, first_pair + THREAD % PAIRS);
    Sums sums = {};
    uint4 values[SETS][2] = {};
#pragma unroll 1
    for (int block = first; block < end; ++block) {
        load_values(values, x, block);
        wait_for_copies<DEPTH - 1>();
        __syncwarp();
        Strip strips[4];
        UNROLLED(i, 4) strips[i] = staged_tables(stage, 8 * i + LANE / 4), strips[i].first_word = LANE % 4;
        UNROLLED(p, STORED_PLANES) {
            u32 words[4];
            load_matrices(words, stage + p * PLANE_BYTES + 16 * LANE);
            UNROLLED(i, 4) strips[i].planes[p][0] = words[i];
        }
        __syncwarp();
        request(stage, block + DEPTH);
        stage = stage == stages + (DEPTH - 1) * STAGED_BYTES ? stages : stage + STAGED_BYTES;
        multiply(sums, matrix, strips, values, x, block);
    }

    // A warp's sums take its weights' place.
    auto part = [](int warp, int token, int row) -> float& {
        return ((float*)(dynamic_shared() + warp * WARP_BYTES))[token * 32 + row];
    };
    UNROLLED(set, SETS) UNROLLED(side, 2) UNROLLED(i, 4) {
        float sum = sums[set][side][i];
        UNROLLED(level, 2) if (GROUP_LANES <= 1 << level) sum += __shfl_xor_sync(ALL_LANES, sum, 1 << level);
        if (LANE % 4 < GROUP_LANES && token_of(set, i) < TOKENS) part(WARP, token_of(set, i), 16 * side + i / 2 * 8 + LANE / 4) = sum;
    }
    __syncthreads();
    UNROLLED(pass, CEIL_DIV(TOKENS * PAIRS, THREADS)) {
        int index = pass * THREADS + THREAD, token = index / PAIRS, pair = index % PAIRS;
        if (token >= live) return;
        if (pass) operands = load_epilogue_inputs(epi, token, first_pair + pair);
        float y[2] = {};
        UNROLLED(s, SLICES) UNROLLED(side, 2) y[side] += part(s * TILES + pair / 16, token, 16 * side + pair % 16);
        apply_epilogue(epi, token, first_pair + pair, {y[0], y[1]}, operands);
    }
}
