// A product of one token with weights of one or two planes, on Hopper's 1-bit tensor cores. The token's
// eight planes are an instruction's columns. A warp rounds SLICE_BLOCKS of the token, keeps them in
// registers, and takes them through the block's TILES.
//
// Weights wait in shared memory, so several kernels can fetch theirs while an earlier one runs.
// A warp has DEPTH tiles there, and asks L2 for AHEAD more.
#include "bits_ptx.cuh"
#include "bulk_ptx.cuh"
#include "epilogue.cuh"
#include "input.cuh"
#include "staged_weights.cuh"

constexpr int PAIRS = 16 * TILES, SLICES = CEIL_DIV(BLOCKS, SLICE_BLOCKS);
constexpr int CODE_BYTES = STORED_PLANES * PLANE_BYTES, SCALE_BYTES = 32 * TABLE_BYTES;  // of a tile's block
constexpr int SCALES_AT = SLICE_BLOCKS * CODE_BYTES, STAGE_BYTES = SLICE_BLOCKS * STAGED_BYTES;
constexpr int GROUP_LANES = 4 / GROUPS;  // of the four that share a row's counts
constexpr int TILES_IN_A_PAIR = PAIR_GAP < 32 ? 1 : 2;
constexpr bool HAS_OPERAND = EPILOGUE == ADD || EPILOGUE == GATE;  // which another kernel writes

// One block of the token. Its product with a row is the weights' scale times (step * count + offset).
struct Planes {
    u32 words[GROUPS];
    float step, offset;
};

// Four lanes in a row have the same quad of each word, which is where an instruction wants the words.
INLINE int own_column(int block) { return block * WIDTH + LANE % 4 * 32 + LANE / 4 * 4; }

// Transposes the bits of each byte with the eight quads. A lane is left with a word of plane LANE / 4.
INLINE u32 to_plane(u32 bytes) {
    UNROLLED(level, 3) {
        int gap = 1 << level;
        u32 low = gap == 1 ? 0x55555555u : gap == 2 ? 0x33333333u : 0x0f0f0f0fu;
        bool is_high = LANE & 4 * gap;
        u32 other = __shfl_xor_sync(ALL_LANES, bytes, 4 * gap);
        bytes = select_bits(is_high ? ~low : low, bytes, __funnelshift_r(other, other, is_high ? gap : 32 - gap));
    }
    return bytes;
}

// With two groups, each has four columns, with zeros against the other's words, and two instructions.
INLINE Planes round_block(const float* x, float zero) {
    float most = 0;
    UNROLLED(c, 4) most = max_or_nan(most, fabsf(x[c]));
    float scale = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(most))) * (1.0f / TOP);
    float inverse = __fdividef(1.0f, fmaxf(scale, 1e-37f));
    u32 bits[4];
    UNROLLED(c, 4) bits[c] = __float_as_uint(x[c] * inverse + MAGIC);
    u32 bytes = low_bytes(bits);
    int own_sum = dot_u8_s8(BYTE_ONES, bytes, 0), sum = 0, group = LANE % 4 / GROUP_LANES;
    u32 plane = to_plane(bytes);
    Planes planes = {{plane}};
    UNROLLED(i, GROUPS) {
        int total = __reduce_add_sync(ALL_LANES, group == i ? own_sum : 0);
        if (group == i) sum = total;
        if (GROUPS == 1) continue;
        u32 word = __shfl_sync(ALL_LANES, plane, 16 * i + LANE % 16);
        planes.words[i] = LANE / 16 == group ? word : 0;
    }
    planes.step = scale * (step_of(MODE) << LANE % GROUP_LANES * 2);
    planes.offset = scale * (sum * (-zero / GROUP_LANES));
    return planes;
}

// A lane has rows LANE / 4 + 8 i, and of each a share of the token's planes.
INLINE void multiply(float (&sums)[4], const u8* stage, int block, const Planes& x) {
    u32 rows[STORED_PLANES][4];
    UNROLLED(p, STORED_PLANES) load_matrices(rows[p], stage + block * CODE_BYTES + p * PLANE_BYTES + 16 * LANE);
    if constexpr (MODE == TERNARY)
        UNROLLED(i, 4) {
            u32 sign = rows[0][i], mask = rows[STORED_PLANES - 1][i];
            rows[0][i] = ~mask, rows[STORED_PLANES - 1][i] = sign & mask;
        }
    int last_odd = LANE % GROUP_LANES == GROUP_LANES - 1 ? -2 : 2;  // the top plane is the sign
    UNROLLED(half, 2) {
        int totals[2] = {};
        UNROLLED(part, GROUPS) {
            u32 counts[4] = {};
            UNROLLED(p, STORED_PLANES) {
                const u32* own = rows[p] + 2 * half;
                // The second plane is counted twice.
                if (p) count_256(counts, {own[0], own[1], own[0], own[1]}, x.words[part], x.words[part]);
                else count_128(counts, own[0], own[1], x.words[part]);
            }
            UNROLLED(i, 2) totals[i] += (int)(counts[2 * i] + (part == GROUPS - 1 ? last_odd : 2) * counts[2 * i + 1]) << 4 * part;
        }
        UNROLLED(i, 2) {
            const u16* scales = (const u16*)(stage + SCALES_AT) + (block * 32 + 16 * half + 8 * i + LANE / 4) * GROUPS;
            sums[2 * half + i] += from_half(scales[LANE % 4 / GROUP_LANES]) * (x.step * totals[i] + x.offset);
        }
    }
}

// Adds up the four lanes that share rows. Each is left with row LANE / 4 + 8 * (LANE % 4).
INLINE float own_row(const float (&sums)[4]) {
    auto meet = [](float even, float odd, int gap) {
        return (LANE & gap ? odd : even) + __shfl_xor_sync(ALL_LANES, LANE & gap ? even : odd, gap);
    };
    return meet(meet(sums[0], sums[1], 1), meet(sums[2], sums[3], 1), 2);
}

KERNEL(THREADS, 1) decode_bits(Matrix matrix, Input input, Epilogue epi) {
    __shared__ Barrier barriers[SLICES][DEPTH];
    __shared__ float parts[SLICES][32 * TILES], squares[SLICES];
    int slice = __shfl_sync(ALL_LANES, WARP, 0);  // known to be uniform
    int first = slice * SLICE_BLOCKS, count = BLOCKS % SLICE_BLOCKS ? min(SLICE_BLOCKS, BLOCKS - first) : SLICE_BLOCKS;
    int first_pair = blockIdx.x * PAIRS, live = live_tokens(epi);
    auto stage_of = [&](int tile) { return dynamic_shared() + (slice * DEPTH + tile % DEPTH) * STAGE_BYTES; };
    auto block_of = [&](int tile) -> u64 {
        int side = tile % TILES_IN_A_PAIR;
        return min(pair_row(first_pair + 16 * (tile - side), side), matrix.rows - 1) / 32 * BLOCKS + first;
    };
    auto codes_of = [&](int tile) { return (const u8*)matrix.planes + block_of(tile) * CODE_BYTES; };
    auto scales_of = [&](int tile) { return matrix.scales + block_of(tile) * SCALE_BYTES; };
    auto request = [&](int tile) {
        Barrier* barrier = &barriers[slice][tile % DEPTH];
        expect_bytes(barrier, count * STAGED_BYTES);
        copy_bulk(stage_of(tile), codes_of(tile), count * CODE_BYTES, barrier);
        copy_bulk(stage_of(tile) + SCALES_AT, scales_of(tile), count * SCALE_BYTES, barrier);
    };
    float x[SLICE_BLOCKS][4], gains[SLICE_BLOCKS][4];
    if (GAIN) UNROLLED(b, SLICE_BLOCKS) unpack(gains[b], *(const float4*)(input.table + own_column(min(first + b, BLOCKS - 1))));
    if (LANE == 0) {
        UNROLLED(tile, DEPTH) init_barrier(&barriers[slice][tile]), request(tile);
        UNROLLED(i, AHEAD) prefetch(codes_of(DEPTH + i), count * CODE_BYTES), prefetch(scales_of(DEPTH + i), count * SCALE_BYTES);
    }
    let_next_start();
    int pair = first_pair + THREAD;
    bool ends = THREAD < PAIRS && live > 0;
    EpilogueInputs operands;
    if (!HAS_OPERAND && ends) operands = load_epilogue_inputs(epi, 0, pair);
    wait_for_inputs();

    UNROLLED(b, SLICE_BLOCKS) load_quad(x[b], input, 0, own_column(first + b));
    if (HAS_OPERAND && ends) operands = load_epilogue_inputs(epi, 0, pair);
    float energy = 0;
    UNROLLED(b, SLICE_BLOCKS) UNROLLED(c, 4) {
        energy += x[b][c] * x[b][c];
        if (GAIN) x[b][c] *= gains[b][c];
    }
    if (ROTATE) UNROLLED(b, SLICE_BLOCKS) rotate<32>(x[b]);
    Planes planes[SLICE_BLOCKS];
    UNROLLED(b, SLICE_BLOCKS) planes[b] = round_block(x[b], zero_of(MODE) + matrix.center);
    if (NORM) energy = across_lanes<32>(energy, Sum());
    if (NORM && LANE == 0) squares[slice] = energy;
    __syncwarp();

#pragma unroll (TILES * SLICE_BLOCKS <= 16 ? TILES : 1)
    for (int tile = 0; tile < TILES; ++tile) {
        wait_for_phase(&barriers[slice][tile % DEPTH], tile / DEPTH);
        float sums[4] = {};
        UNROLLED(b, SLICE_BLOCKS) if (b < count) multiply(sums, stage_of(tile), b, planes[b]);
        parts[slice][tile * 32 + LANE % 4 * 8 + LANE / 4] = own_row(sums);
        if (DEPTH < TILES && LANE == 0 && tile + DEPTH < TILES) request(tile + DEPTH);
    }
    __syncthreads();
    if (!ends) return;

    // An RMSNorm's factor doesn't change the rounding, so it comes last.
    float y[2] = {}, all = 0, factor = ROTATE ? ROTATION_FACTOR : 1.0f;
    constexpr int GAP = PAIR_GAP < 32 ? PAIR_GAP : 32;
    UNROLLED(s, SLICES) {
        UNROLLED(side, 2) y[side] += parts[s][(THREAD / GAP * 2 + side) * GAP + THREAD % GAP];
        if (NORM) all += squares[s];
    }
    if (NORM) factor *= inverse_rms(all / INPUTS, input.eps);
    apply_epilogue(epi, 0, pair, {factor * y[0], factor * y[1]}, operands);
}
