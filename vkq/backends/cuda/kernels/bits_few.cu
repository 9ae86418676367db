// A 1-bit product for few tokens, where the wait for weights is most of the time. SLICES warps
// split the columns, ask for DEPTH chunks of 512 at once, and multiply them straight from
// registers. Their sums meet in shared memory.
//
// The instruction has 8 slots for activations. A token's planes take adjacent slots, so one token
// of 8 bits fills it. Its 16 rows are 8 pairs.
#include "bits_recover.cuh"

constexpr int SLOTS = ACT_PLANES > 4 ? 8 : ACT_PLANES > 2 ? 4 : ACT_PLANES;  // of one token
constexpr int DOWN = ROWS / 16, ACROSS = CEIL_DIV(TOKENS * SLOTS, 8);        // instructions
constexpr int CHUNKS = CEIL_DIV(RUNS, 4), ROUNDS = CEIL_DIV(CHUNKS, SLICES * DEPTH);
static_assert(TOKENS * ROWS / 2 <= THREADS);

// A lane's four words of a chunk. A sum over the row may take columns in any order, so they are
// one run, in one load. Sums over groups need a word from each run.
struct Words {
    u32 at[4];
};

INLINE Words load_weights(const Matrix& matrix, int row, int chunk, int plane) {
    if (!GROUPED && WIDTH == 128) {
        const int block = min(4 * chunk + LANE % 4, BLOCKS - 1);
        const uint4 v = load_once((const uint4*)(strip_at(matrix, row, block) + plane * WIDTH));
        return {v.x, v.y, v.z, v.w};
    }
    Words words;
    UNROLLED(i, 4) {
        const u32 word = 16 * chunk + (GROUPED ? 4 * i + LANE % 4 : LANE % 4 * 4 + i);
        const int block = GROUPED && RUNS % 4 == 0 ? 4 * chunk + i : min((int)word / WORDS, BLOCKS - 1);
        words.at[i] = load_word_once(strip_at(matrix, row, block) + plane * WIDTH + word % WORDS);
    }
    return words;
}

// Zeros past the last column cancel whatever weights stand in there.
INLINE Words load_acts(const Prepared& acts, int token, int chunk, int plane) {
    if (plane >= ACT_PLANES) return {};
    const u32 slot = (chunk * acts.stride + token) * ACT_PLANES + plane;
    const uint4 v = ((const uint4*)acts.values)[4 * slot + LANE % 4];
    return {v.x, v.y, v.z, v.w};
}

// A chunk of a pair of rows.
struct Pair {
    Words planes[2][PLANES];
    u32 scales[2][4], offsets[2][4];
};

INLINE void load_pair(Pair& to, const Matrix& matrix, int pair, int chunk) {
    UNROLLED(side, 2) {
        const int row = min(pair_row(pair, side), matrix.rows - 1);
        UNROLLED(p, PLANES) to.planes[side][p] = load_weights(matrix, row, chunk, p);
        UNROLLED(r, 4 * GROUPED) {
            const u64 index = table_index(row, RUNS % 4 ? min(4 * chunk + r, RUNS - 1) : 4 * chunk + r);
            if (SCALES) to.scales[side][r] = entry_bits(matrix.scales, index);
            if (OFFSETS) to.offsets[side][r] = entry_bits(matrix.offsets, index);
        }
    }
}

// Adds the sum of u * (a bit of the activations) over a chunk, by Horner's rule.
INLINE void count_chunk(u32 (&counts)[4], const Pair& pair, const Words& acts) {
    u32 part[4] = {};
    UNROLLED(turn, PLANES) {
        const u32 *a = pair.planes[0][PLANES - 1 - turn].at, *b = pair.planes[1][PLANES - 1 - turn].at;
        UNROLLED(e, 4) part[e] *= 2;
        count_256(part, {a[0], b[0], a[1], b[1]}, acts.at[0], acts.at[1]);
        count_256(part, {a[2], b[2], a[3], b[3]}, acts.at[2], acts.at[3]);
    }
    UNROLLED(e, 4) counts[e] += part[e];
}

// The same over one run, into `counts` of zero.
INLINE void count_run(u32 (&counts)[4], const Pair& pair, int r, u32 acts) {
    UNROLLED(turn, PLANES) {
        UNROLLED(e, 4) counts[e] *= 2;
        count_128(counts, pair.planes[0][PLANES - 1 - turn].at[r], pair.planes[1][PLANES - 1 - turn].at[r], acts);
    }
}

// Which token a slot of instruction j holds. The last stands in for those that are missing.
struct Slots {
    int first_token, tokens;

    __device__ int token(int j, int slot) const { return min(first_token + (8 * j + slot) / SLOTS, tokens - 1); }
};

// Adds a chunk's four runs, each under its own scales.
INLINE void add_groups(float (&sums)[ACROSS][4], const Pair& pair, const Words (&words)[ACROSS], int chunk,
                       const Matrix& matrix, const Prepared& acts, Slots slots) {
    UNROLLED(r, 4) {
        const int run = 4 * chunk + r;
        if (RUNS % 4 && run >= RUNS) break;
        u32 codes[4] = {};
        count_run(codes, pair, r, COLUMNS % 128 ? live_bits(4 * run + LANE % 4) : ~0u);
        UNROLLED(j, ACROSS) {
            u32 counts[4] = {};
            count_run(counts, pair, r, words[j].at[r]);
            UNROLLED(e, 4) {
                const int slot = LANE % 4 * 2 + e % 2, side = e / 2;
                const float2 act_scale = acts.act_scales[(u32)(run * acts.stride + slots.token(j, slot))];
                const auto terms = group_terms(matrix, pair.scales[side][r], pair.offsets[side][r], codes[2 * side]);
                // Plane 0 has the weight 1, so its slot carries the other terms.
                sums[j][e] += act_scale.x * (terms.counted(counts[e]) + (slot % SLOTS == 0) * terms.rest(act_scale));
            }
        }
    }
}

// Parts are floats if GROUPED, and else counts in the bits of floats.
struct AddParts {
    __device__ float operator()(float a, float b) const {
        return GROUPED ? a + b : __uint_as_float(__float_as_uint(a) + __float_as_uint(b));
    }
};

KERNEL(THREADS, 1) bits_few(Matrix matrix, const u32* code_sums, Prepared acts, Epilogue epi) {
    __shared__ float2 parts[SLICES][ACROSS * 8 / SLOTS][ROWS / 2];
    const int first_pair = blockIdx.x * (ROWS / 2), first_token = blockIdx.y * TOKENS, line = LANE / 4;
    const Slots slots = {first_token, live_tokens(epi)};
    // The outputs that this thread applies the epilogue to.
    const int own_pair = first_pair + THREAD % (ROWS / 2), own_token = first_token + THREAD / (ROWS / 2);
    const bool ends = THREAD < TOKENS * ROWS / 2 && own_token < slots.tokens;
    let_next_start();
    if (blockIdx.y && first_token >= slots.tokens) return;

    RowEntries entries[2];
    float2 act_scale;
    EpilogueInputs operands;
    u32 counts[DOWN][ACROSS][4] = {};
    float sums[DOWN][ACROSS][4] = {};
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
        const auto chunk_at = [&](int d) { return (round * DEPTH + d) * SLICES + WARP; };
        const auto exists = [&](int d) { return CHUNKS % (SLICES * DEPTH) == 0 || chunk_at(d) < CHUNKS; };
        Pair pairs[DEPTH][DOWN];
        Words words[DEPTH][ACROSS];
        UNROLLED(d, DEPTH) if (exists(d))
            UNROLLED(i, DOWN) load_pair(pairs[d][i], matrix, first_pair + 8 * i + line, chunk_at(d));
        if (round == 0) {
            if (ends && !GROUPED)
                UNROLLED(side, 2) entries[side] = load_row_entries(matrix, code_sums, own_pair, side);
            wait_for_inputs();
            if (ends) operands = load_epilogue_inputs(epi, own_token, own_pair), act_scale = acts.act_scales[own_token];
        }
        UNROLLED(d, DEPTH) if (exists(d))
            UNROLLED(j, ACROSS) words[d][j] = load_acts(acts, slots.token(j, line), chunk_at(d), line % SLOTS);
        UNROLLED(d, DEPTH) if (exists(d)) UNROLLED(i, DOWN) {
            Pair& pair = pairs[d][i];
            UNROLLED(side, 2) UNROLLED(w, 4) {
                to_code(pair.planes[side][0].at[w], pair.planes[side][PLANES - 1].at[w]);
                // The instruction wants two rows' words in alternate registers. Unless something
                // computes them there (this changes nothing), they are moved again for each use.
                if (!GROUPED && ACROSS > 1) UNROLLED(p, PLANES) pair.planes[side][p].at[w] ^= matrix.rows >> 31;
            }
            if (GROUPED) add_groups(sums[i], pair, words[d], chunk_at(d), matrix, acts, slots);
            else UNROLLED(j, ACROSS) count_chunk(counts[i][j], pair, words[d][j]);
        }
    }

    // Each slot gets its plane's weight, and a token's slots are added up.
    const AddParts add = {};
    const int first_slot = LANE % 4 * 2;
    UNROLLED(i, DOWN) UNROLLED(j, ACROSS) {
        float own[4];
        UNROLLED(e, 4) {
            const int weight = 1 << (first_slot + e % 2) % SLOTS;
            own[e] = GROUPED ? sums[i][j][e] * (weight / UNIT) : __uint_as_float(counts[i][j][e] * weight);
        }
        if (SLOTS > 1)
            UNROLLED(side, 2) own[2 * side] = across_lanes<SLOTS / 2>(add(own[2 * side], own[2 * side + 1]), add);
        UNROLLED(e, 2) if ((first_slot + e) % SLOTS == 0)
            parts[WARP][(8 * j + first_slot + e) / SLOTS][8 * i + line] = {own[e], own[2 + e]};
    }
    __syncthreads();
    if (!ends) return;
    float y[2] = {};
    UNROLLED(slice, SLICES) {
        const float2 part = parts[slice][own_token - first_token][own_pair - first_pair];
        y[0] = add(y[0], part.x), y[1] = add(y[1], part.y);
    }
    if (!GROUPED) UNROLLED(side, 2) y[side] = recover(__float_as_uint(y[side]), entries[side].terms(matrix), act_scale);
    apply_epilogue(epi, own_token, own_pair, {y[0], y[1]}, operands);
}
