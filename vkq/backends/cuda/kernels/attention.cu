// Online-softmax attention over the paged cache, on tensor cores. A block of threads has one KV
// head, and as its lines the query heads that share it, for each of TILE rows of the step. Prefill
// has many rows and ROW_WARPS across the lines. Decode has one, and KEY_WARPS across each page.
// With SPLIT, the grid's third axis deals out the pages, and `combine` merges the parts.
// For a wide head, several blocks each find all the scores, and the sums of VALUES columns.
#include "common.cuh"

constexpr int SHARING = QUERY_HEADS / KV_HEADS;
constexpr int STORED = CEIL_DIV(HEAD_SIZE, 16) * 16;
#ifndef VALUES
#define VALUES STORED
#endif
#ifndef SINKS
#define SINKS 0
#endif
constexpr int COLUMN_PARTS = CEIL_DIV(STORED, VALUES);
#define KV_HEAD (blockIdx.x / COLUMN_PARTS)
#define FIRST_COLUMN (int)(blockIdx.x % COLUMN_PARTS * VALUES)
// In bytes, padded so that eight lines fall in different banks.
constexpr int LINE = 2 * STORED + 16, VALUE_LINE = 2 * VALUES + 16;
constexpr int PAGE_BYTES = PAGE * (LINE + VALUE_LINE);
constexpr int PIECES = STORED / 8, VALUE_PIECES = VALUES / 8;  // of 16 bytes, in a line
constexpr int PAGE_PIECES = PAGE * (PIECES + VALUE_PIECES);
constexpr int KEYS = PAGE / KEY_WARPS;
constexpr int PART = VALUES + 8;  // floats: a line's sums, its largest score and its mass
constexpr float LOWEST = -1e30f;

struct Cache {
    const u8* data;
    const float* scales;  // of each line, if they are bytes
    const int* pages;
    FIELD int pages_per_sequence;
};

struct Softmax {
    float sums[VALUES / 8][4] = {};
    float largest[2] = {LOWEST, LOWEST}, mass[2] = {};
};

// Keys and then values, but for one position. Those out of sight become zeros, as what is stored
// there may be NaN.
INLINE void load_page(u8* to, const Cache& cache, int page, int oldest, int newest, int left_out) {
    UNROLLED(turn, CEIL_DIV(PAGE_PIECES, THREADS)) {
        u32 i = turn * THREADS + THREAD, line = i / PIECES, piece = i % PIECES;
        bool is_part = COLUMN_PARTS > 1 && line >= PAGE;
        if (is_part) line = PAGE + (i - PAGE * PIECES) / VALUE_PIECES, piece = (i - PAGE * PIECES) % VALUE_PIECES;
        if (PAGE_PIECES % THREADS && line >= 2 * PAGE) break;
        int position = line % PAGE;
        bool seen = oldest <= position && position <= newest;
        u64 from = cache_line(page * PAGE, line / PAGE * KV_HEADS + KV_HEAD, KV_HEADS) + position;
        u8* at = to + line * LINE + 16 * piece;
        if (is_part) {
            at = to + PAGE * LINE + position * VALUE_LINE + 16 * piece;
            piece = min(FIRST_COLUMN / 8 + (int)piece, PIECES - 1);
        }
        if (!BYTES) {
            if (!EARLY || position != left_out)
                copy_async(at, cache.data + (from * PIECES + piece) * 16, seen);
            continue;
        }
        uint2 bytes = ((const uint2*)cache.data)[from * PIECES + piece];
        float scale = seen ? cache.scales[from] : 0.0f;
        auto widen = [&](u32 two) {
            return to_halves(scale * (signed char)two, scale * (signed char)(two >> 8));
        };
        *(uint4*)at = {widen(bytes.x), widen(bytes.x >> 16), widen(bytes.y), widen(bytes.y >> 16)};
    }
}

INLINE void load_position(u8* to, const Cache& cache, int slot) {
    int plane = THREAD / PIECES, piece = THREAD % PIECES;
    u64 from = cache_line(slot, plane * KV_HEADS + KV_HEAD, KV_HEADS);
    if (plane < 2)
        copy_async(to + (plane * PAGE + slot % PAGE) * LINE + 16 * piece,
                   cache.data + (from * PIECES + piece) * 16);
}

// `ages` are those of this warp's first key, as each of the thread's two lines sees it.
INLINE void attend(Softmax& state, const u32 (&query)[STORED / 16][4], const u8* keys, const u8* values,
                   const int (&ages)[2], float cap) {
    float scores[KEYS / 8][4] = {};
    UNROLLED(k, STORED / 16)
        UNROLLED(n, KEYS / 16) {
            u32 b[4];
            load_matrices(b, keys + (16 * n + LANE / 16 * 8 + LANE % 8) * LINE + 32 * k + LANE / 8 % 2 * 16);
            UNROLLED(i, 2) mma_f16(scores[2 * n + i], query[k], b[2 * i], b[2 * i + 1]);
        }
    u32 weights[KEYS / 16][4];
    UNROLLED(half, 2) {
        float largest = state.largest[half];
        UNROLLED(n, KEYS / 8)
            UNROLLED(i, 2) {
                int age = ages[half] - (8 * n + LANE % 4 * 2 + i);
                float& score = scores[n][2 * half + i];
                if (CAPPED) score = soft_cap(score, cap);
                if (age < 0 || (WINDOW && age >= WINDOW)) score = 2 * LOWEST;
                largest = fmaxf(largest, score);
            }
        largest = across_lanes<4>(largest, Max());
        float shrink = fast_exp2(state.largest[half] - largest), mass = 0;
        UNROLLED(n, KEYS / 8) {
            float a = fast_exp2(scores[n][2 * half] - largest),
                  b = fast_exp2(scores[n][2 * half + 1] - largest);
            weights[n / 2][n % 2 * 2 + half] = to_halves(a, b);
            mass += a + b;
        }
        state.largest[half] = largest;
        state.mass[half] = state.mass[half] * shrink + mass;
        UNROLLED(n, VALUES / 8)
            UNROLLED(i, 2) state.sums[n][2 * half + i] *= shrink;
    }
    UNROLLED(k, KEYS / 16)
        UNROLLED(n, VALUES / 16) {
            u32 b[4];
            load_matrices_transposed(b, values + (16 * k + LANE % 16) * VALUE_LINE + 32 * n + LANE / 16 * 16);
            UNROLLED(i, 2) mma_f16(state.sums[2 * n + i], weights[k], b[2 * i], b[2 * i + 1]);
        }
}

INLINE u64 head_of(int first_row, int line) {
    return (u64)(first_row + line / SHARING) * QUERY_HEADS + KV_HEAD * SHARING + line % SHARING;
}

// Merges what the warps across a page have found.
INLINE void store_lines(const Softmax& state, float* out, int first_row, int lines, const float* sinks) {
    auto part = [](int line, int key_warp) {
        return (float*)dynamic_shared() + (key_warp * ROW_WARPS * 16 + line) * PART;
    };
    UNROLLED(half, 2) {
        int line = WARP % ROW_WARPS * 16 + 8 * half + LANE / 4;
        float *own = part(line, WARP / ROW_WARPS), mass = across_lanes<4>(state.mass[half], Sum());
        if (line >= lines) continue;
        UNROLLED(n, VALUES / 8)
            ((float2*)own)[4 * n + LANE % 4] = {state.sums[n][2 * half], state.sums[n][2 * half + 1]};
        if (LANE % 4 == 0) own[VALUES] = state.largest[half], own[VALUES + 1] = mass;
    }
    __syncthreads();
    for (int line = WARP; line < lines; line += THREADS / 32) {
        float largest = LOWEST, mass = 0, shares[KEY_WARPS];
        u64 head = head_of(first_row, line);
        if (SINKS && blockIdx.z == 0) largest = sinks[head % QUERY_HEADS];
        UNROLLED(w, KEY_WARPS) largest = fmaxf(largest, part(line, w)[VALUES]);
        UNROLLED(w, KEY_WARPS) {
            shares[w] = fast_exp2(part(line, w)[VALUES] - largest);
            mass += shares[w] * part(line, w)[VALUES + 1];
        }
        if (SINKS && blockIdx.z == 0) mass += fast_exp2(sinks[head % QUERY_HEADS] - largest);
        float* to = out + (SPLIT ? (head * gridDim.z + blockIdx.z) * (HEAD_SIZE + 2) : head * HEAD_SIZE);
        if (SPLIT && LANE == 0 && FIRST_COLUMN == 0) to[HEAD_SIZE] = largest, to[HEAD_SIZE + 1] = mass;
        UNROLLED(i, CEIL_DIV(VALUES, 32))
            if (int element = 32 * i + LANE; FIRST_COLUMN + element < HEAD_SIZE) {
                float sum = 0;
                UNROLLED(w, KEY_WARPS) sum += shares[w] * part(line, w)[element];
                to[FIRST_COLUMN + element] = SPLIT ? sum : __fdividef(sum, mass);
            }
    }
}

// How many rows from `first` on are consecutive positions of one sequence.
INLINE int run_length(const Step* step, int first, int most) {
    if (TILE == 1) return 1;
    Row start = step->rows[first];
    for (int length = 0;; length += 32) {
        int i = length + LANE;
        bool ends = i >= most || step->rows[first + i].sequence != start.sequence ||
                    step->rows[first + i].position != start.position + i;
        if (u32 ended = __ballot_sync(ALL_LANES, ends)) return length + __ffs(ended) - 1;
    }
}

// `scale`, `cap` and `sinks` include log2(e), since the softmax is in base 2.
KERNEL(THREADS) attention(const float* queries, Cache cache, const Step* step, float* out, float scale, float cap
#if SINKS
                          , const float* sinks) {
#else
) {
    const float* sinks = nullptr;
#endif
    int row = (gridDim.y - 1 - blockIdx.y) * TILE;  // the latest rows have most to do, and go first
    int stop = min(row + TILE, step->count);
    let_next_start();
    if (row >= stop) wait_for_inputs();
    for (int rows; row < stop; row += rows) {
        rows = run_length(step, row, stop - row);
        Row start = step->rows[row];
        int oldest = WINDOW ? max(start.position - WINDOW + 1, 0) : 0, newest = start.position + rows - 1;
        int first_page = oldest / PAGE + blockIdx.z, stride = gridDim.z;
        const int* pages = cache.pages + start.sequence * cache.pages_per_sequence;
        auto request = [&](int turn, int left_out = -1) {
            int page = first_page + turn * stride, base = page * PAGE;
            if (base <= newest)
                load_page(dynamic_shared() + turn % DEPTH * PAGE_BYTES, cache, pages[page], oldest - base,
                          newest - base, left_out - base);
            commit_copies();
        };
        // With EARLY, no other row of the step is of this sequence, so only its newest line is awaited.
        if (!EARLY) wait_for_inputs();
#pragma unroll 1
        for (int turn = 0; turn < DEPTH; ++turn) request(turn, newest);
        if (EARLY) {
            wait_for_inputs();
            int behind = newest / PAGE - first_page, turn = behind / stride;
            if (behind == turn * stride && turn < DEPTH)
                load_position(dynamic_shared() + turn * PAGE_BYTES, cache, slot_of(start));
            commit_copies();
        }

        u32 query[STORED / 16][4];
        int positions[2];
        UNROLLED(half, 2) {
            int line = min(WARP % ROW_WARPS * 16 + 8 * half + LANE / 4, rows * SHARING - 1);
            const float2* own = (const float2*)(queries + head_of(row, line) * HEAD_SIZE) + LANE % 4;
            UNROLLED(i, STORED / 8) {
                float2 two = 8 * i + LANE % 4 * 2 < HEAD_SIZE ? own[4 * i] : float2{};
                query[i / 2][i % 2 * 2 + half] = to_halves(two.x * scale, two.y * scale);
            }
            positions[half] = start.position + line / SHARING;
        }

        Softmax state;
        for (int turn = 0, page = first_page; page * PAGE <= newest; ++turn, page += stride) {
            if (EARLY && turn == 0) wait_for_copies<0>();
            wait_for_copies<DEPTH - 1>();
            __syncthreads();
            int key = WARP / ROW_WARPS * KEYS,
                ages[2] = {positions[0] - page * PAGE - key, positions[1] - page * PAGE - key};
            const u8* own = dynamic_shared() + turn % DEPTH * PAGE_BYTES;
            attend(state, query, own + key * LINE, own + PAGE * LINE + key * VALUE_LINE, ages, cap);
            __syncthreads();
            request(turn + DEPTH);
        }
        store_lines(state, out, row, rows * SHARING, sinks);
        if (TILE > 1) __syncthreads();
    }
}
