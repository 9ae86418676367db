// A product of many tokens on Hopper's int8 tensor cores, for signed weights in groups of 64 or 128.
// They are unpacked straight into registers, which takes far fewer instructions than prefill.cu's way.
// Four lanes share a row, and each takes one word of its block. So each 16 columns of an instruction
// are one quad from each lane, and `prepare` puts the activations in that order.
#include "prefill_tile.cuh"
#include "signed_codes.cuh"
#include "staged_weights.cuh"

constexpr int ROUNDS = CEIL_DIV(BLOCKS, SLICES), BATCHES = TOKENS / 64, STEPS = GROUP / 32;
constexpr int STAGES = DEPTH * SLICES, VALUES_BYTES = 128 * TOKENS;  // of a stage: a swizzled line for each token

// One side of the pairs.
struct Operand {
    u32 codes[4][4];  // [instruction][register]
    float scales[GROUPS][2];
};

using Batch = int[8][4];  // one group's sums for 64 tokens

// With two groups, a lane has half of the quads of a word of each.
INLINE u32 own_quads(const u32* words) {
    if (GROUPS == 1) return words[LANE % 4];
    int shift = LANE & 2 ? 4 : 0;
    return select_bits(0x0f0f0f0f, words[LANE % 2] >> shift, words[2 + LANE % 2] << (4 - shift));
}

INLINE Operand unpack(const Matrix& matrix, const u8* stage, int side) {
    Operand a;
    UNROLLED(lower, 2) {
        int row = 16 * side + 8 * lower + LANE / 4;
        Strip strip = staged_tables(stage, row);
        UNROLLED(p, MAX_PLANES) strip.planes[p][0] = own_quads((const u32*)(stage + p * PLANE_BYTES) + 4 * row);
        make_signed<1>(strip);
        Codes codes(matrix, strip, 0);
        UNROLLED(j, 8) a.codes[j / 2][j % 2 * 2 + lower] = signed_quad(codes, j);
        UNROLLED(group, GROUPS) a.scales[group][lower] = scale_and_offset(matrix, strip, group).x * BYTE_FACTOR;
    }
    return a;
}

INLINE void start(Batch& sums, const Operand& a, u64 tokens, int group) {
    begin_products();
    UNROLLED(step, STEPS) {
        int k = group * STEPS + step;
        warpgroup_mma_bytes<true>(sums, a.codes[k], tokens + 2 * k, step);
    }
    commit_products();
}

template <int PENDING>
INLINE void await(Batch& sums) {
    wait_for_products<PENDING>();
    UNROLLED(octet, 8) UNROLLED(i, 4) hold(sums[octet][i]);
}

// Adds `term(octet, i)`, times its token's scale, to each of a batch's totals.
template <typename Term>
INLINE void add(float (*totals)[4], const float* token_scales, Term term) {
    UNROLLED(pair, 4) {
        float4 four = ((const float4*)token_scales)[4 * pair + LANE % 4];
        float scales[2][2] = {{four.x, four.y}, {four.z, four.w}};
        UNROLLED(octet, 2) UNROLLED(i, 4) {
            float& total = totals[2 * pair + octet][i];
            total = fmaf(scales[octet][i % 2], term(2 * pair + octet, i), total);
        }
    }
}

// Two products start together, and the first is scaled while the second runs. `meanwhile` follows the first start.
template <typename Work>
INLINE void multiply_side(float (*totals)[4], const Operand& a, u64 tokens, const float* token_scales, Work meanwhile) {
    Batch parts[2];
    if constexpr (GROUPS == 1) {
        UNROLLED(batch, BATCHES) start(parts[batch], a, tokens + 512 * batch, 0);
        meanwhile();
        UNROLLED(batch, BATCHES) {
            if (batch + 1 < BATCHES) await<1>(parts[batch]);
            else await<0>(parts[batch]);
            add(totals + 8 * batch, token_scales + 64 * batch,
                [&](int octet, int i) { return a.scales[0][i / 2] * parts[batch][octet][i]; });
        }
    } else {
        UNROLLED(batch, BATCHES) {
            UNROLLED(group, 2) start(parts[group], a, tokens + 512 * batch, group);
            if (batch == 0) meanwhile();
            await<1>(parts[0]);
            float first[8][4];
            UNROLLED(octet, 8) UNROLLED(i, 4) hold(first[octet][i] = a.scales[0][i / 2] * parts[0][octet][i]);
            await<0>(parts[1]);
            add(totals + 8 * batch, token_scales + 64 * batch, [&](int octet, int i) {
                return fmaf(a.scales[GROUPS - 1][i / 2], parts[1][octet][i], first[octet][i]);
            });
        }
    }
}

// Three blocks of 64 tokens fit a processor's registers.
KERNEL(THREADS, TOKENS == 64 && THREADS == 128 ? 3 : 1) prefill_signed(Matrix matrix, Prepared x, Epilogue epi) {
    int slice = SLICES == 1 ? 0 : __shfl_sync(ALL_LANES, THREAD / SLICE_THREADS, 0);  // known to be uniform
    u32 own = (u32)THREAD % SLICE_THREADS;
    int first_token = blockIdx.x * TOKENS, first_pair = 16 * (blockIdx.y * TILES + WARP % TILES);
    auto stage = [&](u32 round) { return round % DEPTH * SLICES + slice; };
    auto values_in = [&](u32 round) { return dynamic_shared() + stage(round) * VALUES_BYTES; };
    auto scales_in = [&](u32 round) { return (float*)(dynamic_shared() + STAGES * VALUES_BYTES) + stage(round) * TOKENS; };
    auto weights_in = [&](u32 round) {
        return dynamic_shared() + STAGES * (VALUES_BYTES + 4 * TOKENS) + (WARP * DEPTH + round % DEPTH) * STAGED_BYTES;
    };
    WeightCopier copier(matrix, first_pair);
    int live = min(live_tokens(epi) - first_token, TOKENS);
    wait_for_inputs();
    let_next_start();
    if (live <= 0) return;

    // A block past the end of the row gets scales of zero.
    const u8* values = x.values + (u64)(first_token + own / 8) * BLOCKS * 128 + own % 8 * 16;
    u32 place = own / 8 * 128 + 16 * ((own ^ own / 8) % 8);
    auto request = [&](int round) {
        constexpr int AT_ONCE = SLICE_THREADS / 8;
        u32 block = min(round * SLICES + slice, BLOCKS - 1);
        const u8* from = values + block * 128;
        if (round < ROUNDS) {
            copier.copy(weights_in(round), block);
            UNROLLED(i, TOKENS / AT_ONCE)
                copy_async(values_in(round) + place + i * AT_ONCE * 128, from + (u64)i * AT_ONCE * BLOCKS * 128);
            if (own < TOKENS / 4)
                copy_async(scales_in(round) + 4 * own, (const float*)x.act_scales + block * x.stride + first_token + 4 * own,
                           BLOCKS % SLICES == 0 || round * SLICES + slice < BLOCKS);
        }
        commit_copies();
    };
    UNROLLED(round, DEPTH - 1) request(round);

    float totals[2][OCTETS][4] = {};
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
        wait_for_copies<DEPTH - 2>();
        publish_shared();
        __syncthreads();
        u64 tokens = describe_lines<128>(values_in(round));
        UNROLLED(side, 2)
            multiply_side(totals[side], unpack(matrix, weights_in(round), side), tokens, scales_in(round), [&] {
                if (side == 0) request(round + DEPTH - 1);
            });
    }
    Sums sums;
    UNROLLED(side, 2) UNROLLED(octet, OCTETS) UNROLLED(i, 4) sums[side][octet][i] = __float_as_int(totals[side][octet][i]);
    finish_tile(sums, epi, slice, first_token, first_pair, live, [](int) { return 1.0f; });
}
